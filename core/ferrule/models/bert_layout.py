"""The safetensors of BERT, bare or under the head that it was pretrained with."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ferrule.weights.layout import Layout, Table
from ferrule.weights.rules import Either, Ignored, Linear, Parameter, Rule, Under
from ferrule.weights.settings import Settings


def _layer_norm(source: str, target: str, width: int) -> Rule:
    def named(weight: str, bias: str) -> list[Rule]:
        return [Parameter(weight, "weight", (width,)), Parameter(bias, "bias", (width,))]

    either = Either(named("gamma", "beta"), named("weight", "bias"))
    return Under(f"{source}LayerNorm.", f"{target}.", [either])


def _rules(config: Settings, root: str) -> Iterator[Rule]:
    width, hidden = config.count("hidden_size"), config.count("intermediate_size")
    tables = {
        "word": ("token_embd", "vocab_size"),
        "position": ("position_embd", "max_position_embeddings"),
        "token_type": ("token_types", "type_vocab_size"),
    }
    for kind, (target, rows) in tables.items():
        source = f"{root}embeddings.{kind}_embeddings.weight"
        yield Parameter(source, f"{target}.weight", (config.count(rows), width))
    yield _layer_norm(f"{root}embeddings.", "token_embd_norm", width)
    block = [
        Linear("attention.self.query", "attn_q", width, width, biased=True),
        Linear("attention.self.key", "attn_k", width, width, biased=True),
        Linear("attention.self.value", "attn_v", width, width, biased=True),
        Linear("attention.output.dense", "attn_output", width, width, biased=True),
        _layer_norm("attention.output.", "attn_output_norm", width),
        Linear("intermediate.dense", "ffn_up", hidden, width, biased=True),
        Linear("output.dense", "ffn_down", width, hidden, biased=True),
        _layer_norm("output.", "layer_output_norm", width),
    ]
    for layer in range(config.count("num_hidden_layers")):
        yield Under(f"{root}encoder.layer.{layer}.", f"blk.{layer}.", block)
    yield Ignored(f"{root}embeddings.position_ids", f"{root}pooler.", "cls.")


def table(config: Settings, names: Collection[str]) -> Table:
    keys = {
        "block_count": config.count("num_hidden_layers"),
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": config.count("hidden_size"),
        "feed_forward_length": config.count("intermediate_size"),
        "attention.head_count": config.count("num_attention_heads"),
        "attention.layer_norm_epsilon": config.real("layer_norm_eps"),
        "attention.causal": False,
    }
    root = "bert." if any(name.startswith("bert.") for name in names) else ""
    return Table(keys, _rules(config, root), {"token_type_count": config.count("type_vocab_size")})


_DEFAULTS = {"layer_norm_eps": 1e-12, "max_position_embeddings": 512, "type_vocab_size": 2}
_ONLY = {"hidden_act": ("gelu",), "is_decoder": (False,), "position_embedding_type": ("absolute",)}

LAYOUTS = {"bert": Layout("bert", table, _DEFAULTS, _ONLY)}
