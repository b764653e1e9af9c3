"""Writes an oracle as the two GGUF files that llama.cpp's converter would."""

import functools
import re

import gguf
import numpy as np

from tests.models.files import finish
from tests.speech.oracle import pieces

_ATTENTION = {f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"}
_FEED_FORWARD = {"mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
_BACKBONE_BLOCK = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
}
_CODEC_BLOCK = {
    "input_layernorm": "ln1",
    "post_attention_layernorm": "ln2",
    "self_attn.o_proj": "attn_out",
    "self_attn_layer_scale.scale": "ls1.weight",
    "mlp_layer_scale.scale": "ls2.weight",
}


def _blocks(old, new, names):
    names = names | _ATTENTION | _FEED_FORWARD
    return {rf"{old}\.(\d+)\.{part}": rf"{new}.\1.{name}" for part, name in names.items()}


def _seanet(old, new, units, scales):
    names = {"0": "conv_in", "11": "conv_out"}
    for stage in range(3):
        names[f"{scales + 3 * stage}"] = f"blk.{stage}.scale_conv"
        names[f"{units + 3 * stage}.block.1"] = f"blk.{stage}.res_conv1"
        names[f"{units + 3 * stage}.block.3"] = f"blk.{stage}.res_conv2"
    return {rf"{old}\.layers\.{index}\.conv": f"{new}.{name}" for index, name in names.items()}


_NAMES = {
    **_blocks("model.layers", "blk", _BACKBONE_BLOCK),
    **_blocks("encoder.encoder_transformer.layers", "a.blk", _CODEC_BLOCK),
    **_blocks("decoder.decoder_transformer.layers", "a.gen.wav.tfm.blk", _CODEC_BLOCK),
    **_seanet("encoder.encoder_seanet", "a.seanet", 1, 3),
    **_seanet("decoder.decoder_seanet", "a.gen.wav.seanet", 3, 2),
    "model.norm": "output_norm",
    "model.audio_prompt_proj": "a.speaker_proj",
    "model.audio_latent_proj": "a.gen.input_linear",
    "encoder.downsample": "a.downsample",
    "decoder.upsample.conv": "a.gen.wav.upsample",
    "latent_proj": "a.gen.wav.quant_out",
    "latent_(mean|std)": r"a.gen.emb_\1",
    "eos_head": "a.gen.out_eos",
    "flow_head.input_proj": "a.gen.flow.input_proj",
    "flow_head.cond_proj": "a.gen.flow.cond_embd",
    "flow_head.final_layer.adaln_proj": "a.gen.flow.final.ada",
    "flow_head.final_layer.proj": "a.gen.flow.final.proj",
    **{
        rf"flow_head.timestep_embeddings.(\d).{old}": rf"a.gen.flow.time.\1.{new}"
        for old, new in dict(freqs="freqs", fc1="up", fc2="down", **{"norm.weight": "norm"}).items()
    },
    **{
        rf"flow_head.layers.(\d+).{old}": rf"a.gen.flow.blk.\1.{new}"
        for old, new in {"norm": "norm", "fc1": "up", "fc2": "down", "adaln_proj": "ada"}.items()
    },
}


def arrays_of(oracle):
    """By transformers' names, but with each rope's pairs side by side, as the original has them."""
    state = oracle.model.state_dict() | oracle.codec.state_dict()
    arrays = {name: values.numpy() for name, values in state.items()}
    for name, values in arrays.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            arrays[name] = (
                values.reshape(-1, 2, 32, len(values)).swapaxes(1, 2).reshape(values.shape)
            )
    return arrays


def renamed(arrays, names):
    return {
        re.sub(f"^{old}", new, name): values
        for name, values in arrays.items()
        for old, new in names.items()
        if re.match(old, name)
    }


def vocabulary(processor, extra=()):
    ids = range(processor.vocab_size())
    tests = {2: processor.is_unknown, 3: processor.is_control, 6: processor.is_byte}
    kinds = [next((kind for kind, test in tests.items() if test(id)), 1) for id in ids]
    keys = {
        "model": "t5",
        "tokens": [*map(processor.id_to_piece, ids), *extra],
        "scores": [*map(processor.get_score, ids), *[-1000.0] * len(extra)],
        "token_type": kinds + [3] * len(extra),
        "add_space_prefix": True,
        "remove_extra_whitespaces": False,
        "add_bos_token": False,
        "add_eos_token": False,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def write_files(
    folder, oracle, *, voices=(), clones=True, voice_bos=True, keys=(), change=None, matrices=None
):
    """`voices` has recordings by name. `keys` replaces metadata in either file, `change` edits the
    tensors of both in place, and `matrices` is their type if not F32."""
    arrays, config, count = arrays_of(oracle), oracle.model.config, pieces().vocab_size()
    tensors, table = renamed(arrays, _NAMES), arrays["model.embed_tokens.weight"]
    audio_bos = tensors["a.gen.input_linear.weight"] @ arrays["model.bos_latent"]
    rows = [table[: count + 1], *[table[count + 2]] * voice_bos, audio_bos]
    tensors["token_embd.weight"] = np.vstack(rows)
    tensors["a.gen.wav.quant_out.weight"] = tensors["a.gen.wav.quant_out.weight"][..., 0]
    tensors = {name: x.astype(np.float16) if x.ndim == 3 else x for name, x in tensors.items()}
    if not clones:
        tensors = {k: v for k, v in tensors.items() if k[:2] != "a." or k.startswith("a.gen.")}
    tensors |= {f"voice.{name}": oracle.rows_of(sound) for name, sound in dict(voices).items()}
    if change:
        change(tensors)

    def sizes(prefix, config):
        return {
            f"{prefix}.block_count": config.num_hidden_layers,
            f"{prefix}.embedding_length": config.hidden_size,
            f"{prefix}.attention.head_count": config.num_attention_heads,
            f"{prefix}.attention.layer_norm_epsilon": 1e-5,
        }

    extra = ["<|pad|>", *["<|bos_before_voice|>"] * voice_bos, "<|audio_bos|>"]
    model = sizes("pockettts", config) | vocabulary(pieces(), extra)
    projector = {"clip.gen.audio.model_variant": "english"}
    for prefix, kind in [("clip.gen.audio", "gen"), *[("clip.audio", "spkenc")] * clones]:
        projector |= sizes(prefix, oracle.codec.config)
        projector[f"{prefix}.projector_type"] = f"pockettts_{kind}"
        projector[f"{prefix}.projection_dim"] = config.hidden_size
    for key, value in dict(keys).items():
        (projector if key.startswith("clip.") else model)[key] = value
    folder.mkdir(exist_ok=True)
    paths = folder / "pocket.gguf", folder / "mmproj-pocket.gguf"
    write = functools.partial(_write, matrices=matrices)
    own = {name: tensors.pop(name) for name in [*tensors] if not name.startswith(("a.", "voice."))}
    write(paths[0], "pockettts", model, own)
    write(paths[1], "clip", projector | {"general.type": "mmproj"}, tensors)
    return paths


def _write(path, architecture, keys, tensors, matrices):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in keys.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name in [*tensors] if matrices else ():
        if name.endswith(".weight") and tensors[name].ndim == 2 and not tensors[name].shape[1] % 32:
            kind = gguf.GGMLQuantizationType[matrices]
            writer.add_tensor(name, gguf.quantize(tensors.pop(name), kind), raw_dtype=kind)
    finish(writer, {name: np.ascontiguousarray(values) for name, values in tensors.items()})
