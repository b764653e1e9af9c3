"""Tiny random heads, written by the gguf package under the names that llama.cpp gives them."""

from dataclasses import dataclass

import gguf
import numpy as np

from tests.models.files import finish
from tests.text.vocabularies import NORMAL, byte_metadata

VOCABULARY, MASK = 259, 256
WIDTH = 48
"""The tiny targets'."""


@dataclass(frozen=True)
class Contents:
    architecture: str
    keys: dict
    """Without the architecture's prefix."""
    tensors: dict

    def changed(self, keys=(), tensors=()):
        """None removes an entry."""
        merged = self.keys | dict(keys), self.tensors | dict(tensors)
        kept = ({name: x for name, x in part.items() if x is not None} for part in merged)
        return Contents(self.architecture, *kept)

    def write(self, path, text=(), quantized=False):
        """`text` changes the tokenizer's keys. If `quantized`, matrices are in Q8_0."""
        vocabulary = byte_metadata(["<mask>", "<|end|>"], merges=["ÿ ÿ"], mask_token_id=MASK)
        vocabulary["tokenizer.ggml.tokens"].append("ÿÿ")
        vocabulary["tokenizer.ggml.token_type"].append(NORMAL)
        own = {f"{self.architecture}.{key}": value for key, value in self.keys.items()}
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, value in (own | vocabulary | dict(text)).items():
            if type(value) is int:
                writer.add_uint32(key, value)
            elif value is not None:
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        q8_0, plain = gguf.GGMLQuantizationType.Q8_0, dict(self.tensors)
        for name in [name for name in plain if quantized and plain[name].ndim == 2]:
            writer.add_tensor(name, gguf.quantize(plain.pop(name), q8_0), raw_dtype=q8_0)
        finish(writer, plain)
        return path


def _drawn(shapes):
    """No norm is all ones, which would hide one that is misread or not read at all."""
    random = np.random.default_rng(1)

    def draw(shape):
        if len(shape) == 1:
            return random.uniform(0.5, 1.5, shape)
        return random.normal(0, shape[-1] ** -0.5, shape)

    return {f"{name}.weight": draw(shape).astype("f4") for name, shape in shapes.items()}


def _keys(layers, width):
    return {
        "block_count": layers,
        "context_length": 256,
        "embedding_length": width,
        "feed_forward_length": 56,
        "attention.head_count": 4,
        "attention.head_count_kv": 2,
        "attention.key_length": 16,
        "attention.value_length": 16,
        "attention.layer_norm_rms_epsilon": 0.015625,
        "rope.freq_base": 200.0,
    }


def _block(width, inputs):
    return {
        "attn_norm": (width,),
        "attn_q": (64, inputs),
        "attn_k": (32, inputs),
        "attn_v": (32, inputs),
        "attn_output": (width, 64),
        "ffn_norm": (width,),
        "ffn_gate": (56, width),
        "ffn_up": (56, width),
        "ffn_down": (width, 56),
    }


def _under(layers, block):
    return {f"blk.{layer}.{name}": block[name] for layer in range(layers) for name in block}


def _some_tokens():
    return {"d2t": np.random.default_rng(2).permutation(VOCABULARY)[:40]}


def eagle3(every_option=False):
    """With every option it has its own width, ends and vocabulary, both extra norms, and Llama
    3's scaling of rope."""
    width = 40 if every_option else WIDTH
    keys = _keys(1, width) | {"target_layers": [1, 0, 1], "target_hidden_size": WIDTH}
    shapes = {"fc": (width, 3 * WIDTH), "output_norm": (width,)}
    shapes |= _under(1, _block(width, 2 * width) | {"attn_norm_2": (width,)})
    if not every_option:
        return Contents("eagle3", keys, _drawn(shapes))
    keys |= {"norm_before_fc": True, "norm_before_residual": True}
    shapes |= {"token_embd": (VOCABULARY, width), "output": (40, width)}
    shapes |= {"enc.output_norm": (3 * WIDTH,), "rope_freqs": (8,)}
    return Contents("eagle3", keys, _drawn(shapes) | _some_tokens())


def dflash(every_option=False):
    """Only DFlash2 applies the two keys for logits."""
    keys = _keys(4, WIDTH) | {"target_layers": [0, 1], "block_size": 6}
    keys |= {"logit_scale": 1.5, "final_logit_softcapping": 3.0}
    shapes = {"fc": (WIDTH, 2 * WIDTH), "enc.output_norm": (WIDTH,), "output_norm": (WIDTH,)}
    shapes |= _under(4, _block(WIDTH, WIDTH) | {"attn_q_norm": (16,), "attn_k_norm": (16,)})
    if not every_option:
        return Contents("dflash", keys, _drawn(shapes))
    keys |= {
        "embedding_scale": 2.5,
        "attention.scale": 0.375,
        "attention.value_scale": 0.75,
        "attention.sliding_window": 7,
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.rope_pattern": [1, 1, 0, 1],
        "rope.dimension_sections": [8, 0, 0, 0],
    }
    shapes |= {"token_embd": (VOCABULARY, WIDTH), "output": (40, WIDTH)}
    shapes |= _under(2, {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)})
    shapes |= _under(3, {"attn_sinks": (4,), "layer_output_scale": (1,)})
    del shapes["blk.1.attn_v"]
    return Contents("dflash", keys, _drawn(shapes) | _some_tokens())


def dflash2(every_option=False):
    keys = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": 12, "selector_top_k": 5}
    shapes = {"selector_hidden": (12, WIDTH)}
    shapes |= _under(4, {f"{name}_conv_proj": (2 * 3 * 6, WIDTH) for name in ("attn", "ffn")})
    random = np.random.default_rng(3)
    plain = {f"selector_{end}.weight": (VOCABULARY, 12) for end in ("predecessor", "successor")}
    plain |= _under(4, {f"{name}_conv_base": (2, 3, WIDTH) for name in ("attn", "ffn")})
    tensors = {name: random.normal(0, 0.5, shape).astype("f4") for name, shape in plain.items()}
    smaller = {name: values * 0.3 for name, values in _drawn(shapes).items()}
    return dflash(every_option).changed(keys, tensors | smaller)


HEADS = {
    "eagle3": eagle3(),
    "eagle3_options": eagle3(every_option=True),
    "dflash": dflash(),
    "dflash_causal": dflash().changed({"attention.causal": True}),
    "dflash_gelu": dflash().changed({"hidden_activation": "gelu_pytorch_tanh"}),
    "dflash_options": dflash(every_option=True),
    "dflash2": dflash2(),
    "dflash2_options": dflash2(every_option=True),
}
