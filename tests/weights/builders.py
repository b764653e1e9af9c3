"""Small model files for the tests: GGUFs byte by byte, and Hugging Face folders."""

import json
import struct

import numpy as np
from safetensors.numpy import save_file

U16, U32, I32, STRING, ARRAY = 2, 4, 5, 8, 9


def string(text):
    data = text.encode()
    return struct.pack("<Q", len(data)) + data


def entry(key, kind, payload):
    return string(key) + struct.pack("<I", kind) + payload


def number(key, value):
    return entry(key, U32, struct.pack("<I", value))


def array(kind, count, payload=b""):
    return struct.pack("<IQ", kind, count) + payload


def tensor(name, dims=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, kind, offset)


def gguf_bytes(entries=(), tensors=(), data=b"", version=3, counts=None):
    counts = counts or (len(tensors), len(entries))
    header = b"GGUF" + struct.pack("<IQQ", version, *counts) + b"".join([*entries, *tensors])
    return header + bytes(-len(header) % 32) + data


def shard_bytes(index, count, name=None, total=None):
    entries = [
        entry("split.no", U16, struct.pack("<H", index)),
        entry("split.count", U16, struct.pack("<H", count)),
        entry("split.tensors.count", I32, struct.pack("<i", total or count)),
    ]
    if index == 0:
        entries.append(entry("general.name", STRING, string("sharded")))
    return gguf_bytes(entries, [tensor(name or f"t{index}")], np.full(8, index, "f4").tobytes())


CONFIG = {
    "model_type": "llama",
    "vocab_size": 40,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TOKENIZER = {
    "added_tokens": [{"id": 3, "content": "<end>"}],
    "model": {"vocab": {"<unk>": 0, "<s>": 1, "</s>": 2, "é": 4}},
}


def llama_tensors(dtype=np.float32, *, bias=False, seed=0):
    shapes = {"model.embed_tokens.weight": (40, 32), "lm_head.weight": (40, 32)}
    shapes["model.norm.weight"] = (32,)
    for layer in range(2):
        for name, shape in {
            "input_layernorm": (32,),
            "post_attention_layernorm": (32,),
            "self_attn.q_proj": (64, 32),
            "self_attn.k_proj": (32, 32),
            "self_attn.v_proj": (32, 32),
            "self_attn.o_proj": (32, 64),
            "mlp.gate_proj": (48, 32),
            "mlp.up_proj": (48, 32),
            "mlp.down_proj": (32, 48),
        }.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = shape
            if bias and len(shape) == 2:
                shapes[f"model.layers.{layer}.{name}.bias"] = shape[:1]
    random = np.random.default_rng(seed)
    return {name: random.standard_normal(shape).astype(dtype) for name, shape in shapes.items()}


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1, ensure_ascii=False), encoding="utf-8")


def write_folder(folder, tensors=None, *, shards=1, **config):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = llama_tensors() if tensors is None else tensors
    write_json(folder / "config.json", CONFIG | config)
    write_json(folder / "tokenizer.json", TOKENIZER)
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder
    homes = {name: f"model-{at % shards}.safetensors" for at, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file)
    write_json(folder / "model.safetensors.index.json", {"weight_map": homes})
    return folder


def contents(checkpoint):
    return {
        name: (weight.dtype, weight.shape, weight.data.tobytes())
        for name, weight in checkpoint.tensors.items()
    }
