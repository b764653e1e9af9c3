"""Writes an EAGLE3 or DFlash head for a target, with published proportions and random weights.

    python benchmarks/heads.py eagle3 TARGET.gguf OUT.gguf

It costs what a trained head costs, and its drafts are wrong.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import gguf
import numpy as np

from ferrule.conformance.draws import layer_weight
from ferrule.ir.dtypes import BY_NAME
from ferrule.nn import Settings
from ferrule.nn.decoder import Config
from ferrule.weights import open_checkpoint

KINDS = "eagle3", "dflash"

_EAGLE3_VOCABULARY = 32000
_DFLASH_LAYERS = 5

Shapes = dict[str, tuple[int, ...]]


def write(kind: str, target_path: Path, out_path: Path, weight_type: str = "q8_0") -> None:
    target, random = open_checkpoint(target_path), np.random.default_rng(0)
    settings = Settings(target.metadata, target.metadata["general.architecture"])
    cfg, hidden = Config.read(settings), settings.count("feed_forward_length")
    vocabulary = target.tensors["token_embd.weight"].shape[0]
    writer = gguf.GGUFWriter(out_path, kind)
    if kind == "eagle3":
        layers, read = 1, [2, cfg.layers // 2, cfg.layers - 3]
        ids = np.arange(min(vocabulary, _EAGLE3_VOCABULARY))
        writer.add_tensor("d2t", ids)
        writer.add_uint32("eagle3.target_hidden_size", cfg.width)
        shapes: Shapes = {"output": (len(ids), cfg.width)}
        block = _block(cfg, hidden, 2 * cfg.width) | {"attn_norm_2": (cfg.width,)}
    else:
        layers = _DFLASH_LAYERS
        read = np.linspace(2, cfg.layers - 2, layers).astype(int).tolist()
        writer.add_uint32("dflash.block_size", 16)
        writer.add_mask_token_id(vocabulary - 1)
        shapes = {"enc.output_norm": (cfg.width,)}
        block = _block(cfg, hidden, cfg.width) | {f"attn_{x}_norm": (cfg.head_dim,) for x in "qk"}
    shapes |= {"fc": (cfg.width, len(read) * cfg.width), "output_norm": (cfg.width,)}
    shapes |= {f"blk.{at}.{name}": block[name] for at in range(layers) for name in block}

    writer.add_array(f"{kind}.target_layers", read)
    writer.add_block_count(layers)
    writer.add_context_length(settings.count("context_length"))
    writer.add_embedding_length(cfg.width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(cfg.heads)
    writer.add_head_count_kv(cfg.kv_heads)
    writer.add_key_length(cfg.head_dim)
    writer.add_value_length(cfg.head_dim)
    writer.add_layer_norm_rms_eps(cfg.eps)
    writer.add_vocab_size(vocabulary)
    writer.add_tokenizer_model("none")
    dtype = BY_NAME[weight_type.lower()]
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        rows = layer_weight(random, dtype, shape[0], shape[1], 1).data.reshape(shape[0], -1)
        stored_as = gguf.GGMLQuantizationType(dtype.gguf_id)
        writer.add_tensor(f"{name}.weight", rows, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _block(cfg: Config, hidden: int, inputs: int) -> Shapes:
    """Attention reads `inputs` values."""
    queries, keys = cfg.heads * cfg.head_dim, cfg.kv_heads * cfg.head_dim
    return {
        "attn_norm": (cfg.width,),
        "attn_q": (queries, inputs),
        "attn_k": (keys, inputs),
        "attn_v": (keys, inputs),
        "attn_output": (cfg.width, queries),
        "ffn_norm": (cfg.width,),
        "ffn_gate": (hidden, cfg.width),
        "ffn_up": (hidden, cfg.width),
        "ffn_down": (cfg.width, hidden),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("target", type=Path)
    parser.add_argument("path", type=Path)
    parser.add_argument("--type", default="q8_0", choices=("q8_0", "q4_k", "f16"))
    args = parser.parse_args()
    if args.path.exists():
        parser.error(f"{args.path} exists. Name a new file.")
    write(args.kind, args.target, args.path, args.type)


if __name__ == "__main__":
    main()
