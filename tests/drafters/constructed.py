"""A target that steps round a cycle of tokens, and for it a head of each kind that is always right.

A token of the cycle is embedded as a channel of its own, beside one that every token has. No head
looks at the tokens that it is given, so each is right only if every feature is in its place.
"""

import numpy as np

from tests.drafters.files import VOCABULARY, Contents

CYCLE, STRIDE = 31, 7
REACH = 4
"""How far back a DFlash row looks. A draft must be shorter."""

_WIDTH, _HEAD, _BASE = 64, 32, 100.0
_NORMED = np.sqrt(_WIDTH / 2)
"""Either channel of an embedding, after a norm."""
_SHARED = np.eye(_WIDTH)[CYCLE]
_KEYS = {
    "block_count": 1,
    "context_length": 256,
    "embedding_length": _WIDTH,
    "attention.head_count": 1,
    "attention.key_length": _HEAD,
    "attention.layer_norm_rms_epsilon": 1e-9,
    "rope.freq_base": _BASE,
}


def cycle(start, count):
    return [(start + at * STRIDE) % CYCLE for at in range(count)]


def _onward(steps, rows=_WIDTH, columns=_WIDTH):
    """Takes a token's channel to that of the token so many steps on."""
    matrix, tokens = np.zeros((rows, columns)), np.arange(CYCLE)
    matrix[(tokens + steps * STRIDE) % CYCLE, tokens] = 1
    return matrix


def _block(layer, inputs=_WIDTH, head_norms=True, **changes):
    """It adds nothing to its input, but for `changes`."""
    block = {name: np.ones(_WIDTH) for name in ("attn_norm", "ffn_norm")}
    block |= {f"attn_{name}": np.zeros((_HEAD, inputs)) for name in "qkv"}
    block |= {f"attn_{name}_norm": np.ones(_HEAD) for name in "qk" if head_norms}
    block |= {f"ffn_{name}": np.zeros((_WIDTH, _WIDTH)) for name in ("gate", "up", "down")}
    block |= {"attn_output": np.zeros((_WIDTH, _HEAD)), **changes}
    return {f"blk.{layer}.{name}": values for name, values in block.items()}


def _contents(architecture, keys, tensors):
    named = {"output_norm": np.ones(_WIDTH), **tensors}
    weights = {f"{name}.weight": values.astype("f4") for name, values in named.items()}
    return Contents(architecture, _KEYS | keys, weights)


def target_with_mtp():
    ends = {
        "nextn.enorm": np.ones(_WIDTH),
        "nextn.hnorm": np.ones(_WIDTH),
        "nextn.eh_proj": np.hstack([np.zeros((_WIDTH, _WIDTH)), _onward(1) + np.diag(_SHARED)]),
    }
    tensors = {"token_embd": _onward(0, VOCABULARY) + _SHARED, "output": _onward(1, VOCABULARY)}
    keys = {"block_count": 3, "nextn_predict_layers": 1}
    return _contents("hy_v3", keys, tensors | _block(0) | _block(1) | _block(2, **ends))


def eagle3():
    """Its feed-forward layer swaps a token's channel for the next one's."""
    gain = _NORMED**2 / (1 + np.exp(-_NORMED))
    feed = {
        "ffn_gate": np.tile(_SHARED, (_WIDTH, 1)),
        "ffn_up": _onward(0),
        "ffn_down": (_onward(1) - _onward(0)) / gain,
    }
    block = _block(0, 2 * _WIDTH, head_norms=False, attn_norm_2=np.ones(_WIDTH), **feed)
    keys = {"target_layers": [0, 1, 2], "target_hidden_size": _WIDTH}
    return _contents("eagle3", keys, {"fc": np.tile(np.eye(_WIDTH), 3) / 3, **block})


def dflash():
    """All keys are equal before rope, and the query is that key turned `REACH` places back."""
    angles = -REACH * _BASE ** (-np.arange(0, _HEAD, 2) / _HEAD)
    block = _block(
        0,
        attn_q=np.outer(np.r_[np.cos(angles), np.sin(angles)], _SHARED),
        attn_k=np.outer(np.arange(_HEAD) < _HEAD // 2, _SHARED),
        attn_q_norm=np.full(_HEAD, 40),
        attn_v=_onward(0, _HEAD),
        attn_output=_onward(REACH - 1, _WIDTH, _HEAD),
    )
    ends = {"fc": np.eye(_WIDTH), "enc.output_norm": np.ones(_WIDTH)}
    return _contents("dflash", {"target_layers": [1], "block_size": REACH}, ends | block)


def dflash2():
    """Its logits prefer a wrong token, and the selector overrules them."""
    keys = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 32, "selector_top_k": 4}
    tensors = {
        "output.weight": _onward(1, VOCABULARY) + 1.1 * _onward(2, VOCABULARY),
        "selector_predecessor.weight": _onward(0, VOCABULARY, 32),
        "selector_successor.weight": _onward(1, VOCABULARY, 32),
        "selector_hidden.weight": np.tile(4 * _SHARED, (32, 1)),
    }
    for name in "attn", "ffn":
        tensors[f"blk.0.{name}_conv_base"] = np.ones((2, 2, _WIDTH)) * [[1], [0]]
        tensors[f"blk.0.{name}_conv_proj.weight"] = np.zeros((16, _WIDTH))
    return dflash().changed(keys, {name: values.astype("f4") for name, values in tensors.items()})
