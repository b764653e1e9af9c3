"""What each head should score, worked out from the whole sequence with no cache and no Ferrule.

Each function takes a sequence whose last token the target has not read yet, and the tokens drafted
after it. It gives a row of logits over the target's vocabulary for each of those.
"""

import numpy as np
import torch

from tests.drafters.files import MASK, VOCABULARY


class _Head:
    def __init__(self, contents, target):
        self.keys, self.tensors = contents.keys, contents.tensors
        self.borrowed = target.contents.tensors

    def __getitem__(self, name):
        return self.tensors[f"{name}.weight"].astype(np.float64)

    def __contains__(self, name):
        return f"{name}.weight" in self.tensors

    def norm(self, x, name=None):
        mean = (x * x).mean(-1, keepdims=True) + self.keys["attention.layer_norm_rms_epsilon"]
        return x / np.sqrt(mean) * (self[name] if name else 1)

    def embed(self, ids):
        return (self.borrowed | self.tensors)["token_embd.weight"][ids].astype(np.float64)

    def heads(self, x, name):
        return (x @ self[name].T).reshape(len(x), -1, self.keys["attention.key_length"])

    def rope(self, x, start, adjacent):
        half = x.shape[-1] // 2
        speeds = self.keys["rope.freq_base"] ** (-np.arange(half) / half)
        speeds /= self.tensors.get("rope_freqs.weight", 1)
        turn = np.exp(1j * np.outer(start + np.arange(len(x)), speeds))[:, None]
        real, imaginary = (np.s_[::2], np.s_[1::2]) if adjacent else (np.s_[:half], np.s_[half:])
        turned, y = (x[..., real] + 1j * x[..., imaginary]) * turn, np.empty_like(x)
        y[..., real], y[..., imaginary] = turned.real, turned.imag
        return y

    def attend(self, q, k, v, seen, block):
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        scale = self.keys.get("attention.scale", q.shape[-1] ** -0.5)
        weights = np.exp(np.einsum("qhd,khd->hqk", q, k) * scale) * seen
        total = weights.sum(-1, keepdims=True)
        if f"{block}attn_sinks" in self:
            total += np.exp(self[f"{block}attn_sinks"])[:, None, None]
        mixed = np.einsum("hqk,khd->qhd", weights / total, v).reshape(len(q), -1)
        return mixed @ self[f"{block}attn_output"].T * self.keys.get("attention.value_scale", 1)

    def feed(self, x, block):
        g = x @ self[f"{block}ffn_gate"].T
        if "hidden_activation" in self.keys:
            active = g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) / 2
        else:
            active = g / (1 + np.exp(-g))
        return (active * (x @ self[f"{block}ffn_up"].T)) @ self[f"{block}ffn_down"].T

    def score(self, normed, transform=lambda x: x):
        tied = {"output.weight": self.borrowed["token_embd.weight"]}
        scores = transform(normed @ (tied | self.borrowed | self.tensors)["output.weight"].T)
        logits = np.full((len(normed), VOCABULARY), -np.inf)
        logits[:, self.tensors.get("d2t", slice(None))] = scores
        return logits


def _features(w, target, ids):
    states = target.states(ids[:-1])
    return np.hstack([states[layer] for layer in w.keys["target_layers"]])


def mtp(contents, target, ids, drafted):
    w, rows = _Head(contents, target), []
    ends = f"blk.{contents.keys['block_count'] - 1}.nextn."
    table = w[f"{ends}embed_tokens" if f"{ends}embed_tokens" in w else "token_embd"]
    output = w[f"{ends}shared_head_head" if f"{ends}shared_head_head" in w else "output"]
    states = target.states(ids[:-1])[-1]
    for count in range(len(drafted)):
        tokens = w.norm(table[ids[1:] + drafted[:count]], f"{ends}enorm")
        x = np.hstack([tokens, w.norm(states, f"{ends}hnorm")]) @ w[f"{ends}eh_proj"].T
        with torch.no_grad():
            result = target.mtp(inputs_embeds=torch.tensor(x[None]).float(), use_cache=False)
        states = np.vstack([states, result.last_hidden_state[0, -1].numpy()])
        rows.append(output @ states[-1])
    return np.array(rows)


def eagle3(contents, target, ids, drafted):
    w, block = _Head(contents, target), "blk.0."
    features = _features(w, target, ids)
    if w.keys.get("norm_before_fc"):
        features = w.norm(features, "enc.output_norm")
    states = features @ w["fc"].T
    for count in range(len(drafted)):
        normed = w.norm(states, f"{block}attn_norm_2")
        both = np.hstack([w.norm(w.embed(ids[1:] + drafted[:count]), f"{block}attn_norm"), normed])
        q, k, v = (w.heads(both, f"{block}attn_{name}") for name in "qkv")
        x = w.attend(w.rope(q, 0, True), w.rope(k, 0, True), v, np.tri(len(q)), block)
        x += normed if w.keys.get("norm_before_residual") else states
        x += w.feed(w.norm(x, f"{block}ffn_norm"), block)
        states = np.vstack([states, x[-1]])
    return w.score(w.norm(states[len(ids) - 1 :], "output_norm"))


def _block_attention(w, layer, past, x):
    block, keys, both = f"blk.{layer}.", w.keys, np.vstack([past, x])
    q = w.norm(w.heads(x, f"{block}attn_q"), f"{block}attn_q_norm")
    k = w.heads(both, f"{block}attn_k")
    v = w.heads(both, f"{block}attn_v") if f"{block}attn_v" in w else w.norm(k)
    k = w.norm(k, f"{block}attn_k_norm")
    if "attention.rope_pattern" not in keys or keys["attention.rope_pattern"][layer]:
        q, k = w.rope(q, len(past), False), w.rope(k, 0, False)
    behind = np.arange(len(past), len(both))[:, None] - np.arange(len(both))
    seen = behind >= (0 if keys.get("attention.causal") else -len(x))
    if "attention.sliding_window" in keys and keys["attention.sliding_window_pattern"][layer]:
        seen &= behind < keys["attention.sliding_window"]
    return w.attend(q, k, v, seen, block)


def _convolved(w, name, normed, x, side):
    if f"{name}_conv_proj" not in w:
        return x
    base, y = w.tensors[f"{name}_conv_base"][side], np.zeros_like(x)
    dynamic = (normed @ w[f"{name}_conv_proj"].T).reshape(len(x), 2, len(base), -1)[:, side]
    for t in range(len(x)):
        for j in range(min(t + 1, len(base))):
            y[t] += (base[j] + dynamic[t, j].repeat(w.keys["conv_group_size"])) * x[t - j]
    return y


def dflash(contents, target, ids, drafted):
    """For DFlash2 they are the selector's scores, after the token drafted before."""
    w = _Head(contents, target)
    past = w.norm(_features(w, target, ids) @ w["fc"].T, "enc.output_norm")
    x = w.embed([ids[-1]] + [MASK] * len(drafted)) * w.keys.get("embedding_scale", 1)
    for layer in range(w.keys["block_count"]):
        block = f"blk.{layer}."
        for name, after in ("attn", "post_attention_norm"), ("ffn", "post_ffw_norm"):
            normed = w.norm(x, f"{block}{name}_norm")
            y = _convolved(w, block + name, normed, normed, 0)
            y = _block_attention(w, layer, past, y) if name == "attn" else w.feed(y, block)
            y = _convolved(w, block + name, normed, y, 1)
            x = x + (w.norm(y, block + after) if block + after in w else y)
        x = x * w.tensors.get(f"{block}layer_output_scale.weight", 1)
    normed = w.norm(x[1:], "output_norm")
    if "selector_hidden" not in w:
        return w.score(normed)
    cap = w.keys["final_logit_softcapping"]
    logits = w.score(normed, lambda y: cap * np.tanh(y * w.keys["logit_scale"] / cap))
    logits[logits < np.sort(logits)[:, -w.keys["selector_top_k"], None]] = -np.inf
    before = w["selector_predecessor"][[ids[-1], *drafted[:-1]]]
    return logits + (before * (normed @ w["selector_hidden"].T)) @ w["selector_successor"].T
