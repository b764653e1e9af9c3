"""Reads a language's folder of pocket-tts, as Kyutai releases it, in the terms of its two GGUFs.

It needs no config: sizes come from the tensors' shapes.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ferrule.errors import ModelError
from ferrule.ir import F32, Array, Weight
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.safetensors_file import SINGLE, read_file
from ferrule.weights.sentencepiece_model import read_unigram
from ferrule.weights.settings import read_settings

_HEAD_DIM = 64
_EPS = 1e-5
_CONTROL = 3
_TYPE = "pocket_tts"
_MARK, _VOICE_BOS = "flow_lm.bos_emb", "flow_lm.bos_before_voice"
_TABLE = "flow_lm.conditioner.embed.weight"


def _blocks(old: str, new: str, own: Mapping[str, str]) -> dict[str, str]:
    names = {"self_attn.in_proj": "attn_qkv", "linear1": "ffn_up", "linear2": "ffn_down", **own}
    return {rf"{old}.layers.(\d+).{part}": rf"{new}.\1.{name}" for part, name in names.items()}


def _seanet(old: str, new: str, first_unit: int, first_scale: int) -> dict[str, str]:
    names = {"0": "conv_in", "11": "conv_out"}
    for stage in range(3):
        names[f"{first_scale + 3 * stage}"] = f"blk.{stage}.scale_conv"
        names[f"{first_unit + 3 * stage}.block.1"] = f"blk.{stage}.res_conv1"
        names[f"{first_unit + 3 * stage}.block.3"] = f"blk.{stage}.res_conv2"
    return {rf"{old}.model.{at}\.conv(?:tr)?": f"{new}.{name}" for at, name in names.items()}


_BACKBONE_BLOCK = {"norm1": "attn_norm", "norm2": "ffn_norm", "self_attn.out_proj": "attn_output"}
_CODEC_BLOCK = {
    "norm1": "ln1",
    "norm2": "ln2",
    "self_attn.out_proj": "attn_out",
    "layer_scale_1.scale": "ls1.weight",
    "layer_scale_2.scale": "ls2.weight",
}
_FLOW = {
    "input_proj": "input_proj",
    "cond_embed": "cond_embd",
    "final_layer.linear": "final.proj",
    "final_layer.adaLN_modulation.1": "final.ada",
    r"time_embed.(\d+).freqs": r"time.\1.freqs",
    r"time_embed.(\d+).mlp.0": r"time.\1.up",
    r"time_embed.(\d+).mlp.2": r"time.\1.down",
    r"time_embed.(\d+).mlp.3.alpha": r"time.\1.norm",
    r"res_blocks.(\d+).in_ln": r"blk.\1.norm",
    r"res_blocks.(\d+).mlp.0": r"blk.\1.up",
    r"res_blocks.(\d+).mlp.2": r"blk.\1.down",
    r"res_blocks.(\d+).adaLN_modulation.1": r"blk.\1.ada",
}
_BACKBONE = {
    **_blocks("flow_lm.transformer", "blk", _BACKBONE_BLOCK),
    "flow_lm.out_norm": "output_norm",
}
_GENERATOR = {
    **_blocks("mimi.decoder_transformer.transformer", "a.gen.wav.tfm.blk", _CODEC_BLOCK),
    **_seanet("mimi.decoder", "a.gen.wav.seanet", 3, 2),
    **{f"flow_lm.flow_net.{old}": f"a.gen.flow.{new}" for old, new in _FLOW.items()},
    "flow_lm.(input_linear|out_eos|emb_mean|emb_std)": r"a.gen.\1",
    "mimi.upsample.convtr.convtr": "a.gen.wav.upsample",
    "mimi.quantizer.output_proj": "a.gen.wav.quant_out",
}
_ENCODER = {
    **_blocks("mimi.encoder_transformer.transformer", "a.blk", _CODEC_BLOCK),
    **_seanet("mimi.encoder", "a.seanet", 1, 3),
    "mimi.downsample.conv.conv": "a.downsample.conv",
    "flow_lm.speaker_proj_weight": "a.speaker_proj.weight",
}


def is_pocket_folder(folder: Path) -> bool:
    """It may have a config for transformers, beside the same weights."""
    kind = read_settings(folder / "config.json").get("model_type", _TYPE)
    return kind == _TYPE and (folder / SINGLE).exists() and _MARK in _Stored(folder).weights


def open_backbone(folder: Path) -> Checkpoint:
    stored = _Stored(folder)
    known = "|".join([*_BACKBONE, *_GENERATOR, *_ENCODER, _MARK, _VOICE_BOS, _TABLE])
    for name in stored.weights:
        if not re.match(rf"({known})(\.|$)", name):
            raise ModelError(f"Cannot run {folder}: pocket-tts has no place for its {name:.80}.")
    tensors, vocabulary = stored.renamed(_BACKBONE), read_unigram(folder / "tokenizer.model")
    table, start = stored.values(_TABLE, 2), stored.values(_MARK, 1)
    count, width = len(vocabulary["tokens"]), table.shape[1]
    rows = {}
    if _VOICE_BOS in stored.weights:
        rows["<|bos_before_voice|>"] = stored.weights[_VOICE_BOS].values().reshape(-1)
    linear = stored.values("flow_lm.input_linear.weight", 2)
    if (
        len(table) < count
        or linear.shape != (width, len(start))
        or any(len(row) != width for row in rows.values())
    ):
        raise ModelError(f"The embeddings in {folder} fit neither each other nor its tokenizer.")
    rows["<|audio_bos|>"] = linear @ start
    table = np.vstack([table[:count], *rows.values()])
    tensors["token_embd.weight"] = Weight("token_embd.weight", F32, table.shape, F32.encode(table))
    vocabulary["tokens"] += rows
    vocabulary["scores"] += [0.0] * len(rows)
    vocabulary["token_type"] += [_CONTROL] * len(rows)
    metadata = {"general.architecture": "pockettts", **_sizes("pockettts", "blk", tensors, width)}
    return Checkpoint(
        folder, metadata | {f"tokenizer.ggml.{k}": v for k, v in vocabulary.items()}, tensors
    )


def open_codec(folder: Path) -> Checkpoint:
    stored = _Stored(folder)
    tensors, encoder = stored.renamed(_GENERATOR), stored.renamed(_ENCODER)
    projection = stored.values("mimi.quantizer.output_proj.weight", 3)
    name = "a.gen.wav.quant_out.weight"
    tensors[name] = replace(tensors[name], shape=(len(projection), projection[0].size))
    metadata: dict[str, Any] = {
        "general.architecture": "clip",
        "clip.gen.audio.projector_type": "pockettts_gen",
        "clip.gen.audio.model_variant": folder.resolve().name,
        "clip.gen.audio.projection_dim": stored.values(_TABLE, 2).shape[1],
        **_sizes("clip.gen.audio", "a.gen.wav.tfm.blk", tensors, len(projection)),
    }
    # The release without voice cloning has an encoder of zeros.
    if any(w.values().any() for name, w in encoder.items() if name.startswith("a.seanet.")):
        tensors |= encoder
        metadata["clip.audio.projector_type"] = "pockettts_spkenc"
        metadata |= _sizes("clip.audio", "a.blk", tensors, len(projection))
    return Checkpoint(folder, metadata, tensors)


def voice_files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.glob("embeddings/[!.]*.safetensors"))}


def read_voice(path: Path, layers: int, width: int, most: int) -> Array:
    """[frames, 2 * layers, width]: the keys and values that each layer has after the voice."""
    weights = {weight.name: weight for weight in read_file(path)}
    states: list[Array] = []
    for layer in range(layers):
        cache, offset, end, pad = (
            weights.get(f"transformer.layers.{layer}.self_attn/{name}")
            for name in ("cache", "offset", "current_end", "pad")
        )
        count = int.from_bytes(offset.data[:8].tobytes(), "little") if offset else 0
        if end and not offset:  # Older files have the length as this one's.
            count = math.prod(end.shape)
        if (
            cache is None
            or cache.dtype.gguf_id < 0
            or cache.shape[:2] != (2, 1)
            or math.prod(cache.shape[3:]) != width
            or not 0 < count <= min(cache.shape[2], most)
            or (states and count != states[0].shape[1])
            or (pad and pad.data.any())
        ):
            raise ModelError(
                f"{path} is no voice of up to {most} frames for this model, with {layers} layers "
                f"that are {width} wide. Use a voice from the model's own release."
            )
        states.append(cache.values()[:, 0, :count].reshape(2, count, width))
    return np.ascontiguousarray(np.concatenate(states).swapaxes(0, 1))


def _sizes(prefix: str, blocks: str, tensors: Mapping[str, Weight], width: int) -> dict[str, Any]:
    count = sum(
        name.startswith(f"{blocks}.") and name.endswith("ffn_up.weight") for name in tensors
    )
    return {
        f"{prefix}.block_count": count,
        f"{prefix}.embedding_length": width,
        f"{prefix}.attention.head_count": width // _HEAD_DIM,
        f"{prefix}.attention.layer_norm_epsilon": _EPS,
    }


class _Stored:
    def __init__(self, folder: Path) -> None:
        self._path = folder / SINGLE
        # Integers count the steps of training.
        self.weights = {w.name: w for w in read_file(self._path) if w.dtype.gguf_id >= 0}

    def values(self, name: str, axes: int) -> Array:
        weight = self.weights.get(name)
        if weight is None or len(weight.shape) != axes or not weight.nbytes:
            raise ModelError(f"{self._path} has no tensor {name} with {axes} axes. Fetch it again.")
        return weight.values()

    def renamed(self, names: Mapping[str, str]) -> dict[str, Weight]:
        tensors: dict[str, Weight] = {}
        for old, weight in self.weights.items():
            for pattern, new in names.items():
                if found := re.match(rf"{pattern}(?=\.|$)", old):
                    name = found.expand(new) + old[found.end() :]
                    tensors |= {w.name: w for w in _unfused(replace(weight, name=name))}
        return tensors


def _unfused(weight: Weight) -> Iterator[Weight]:
    if "attn_qkv" not in weight.name or len(weight.shape) != 2 or weight.shape[0] % 3:
        yield weight
        return
    shape = weight.shape[0] // 3, weight.shape[1]
    for index, part in enumerate("qkv"):
        offset = weight.offset + index * weight.dtype.nbytes(shape)
        yield replace(weight, name=weight.name.replace("qkv", part), shape=shape, offset=offset)
