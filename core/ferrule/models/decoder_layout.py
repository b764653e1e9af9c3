"""What the decoders' layouts share: their sizes, their usual layers, and their two ends."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ferrule.errors import ModelError
from ferrule.weights.rules import Arrange, Embeddings, Ignored, Linear, Rule, Under, norm
from ferrule.weights.settings import Settings

SILU = "silu", "swish"
SLIDING, FULL = "sliding_attention", "full_attention"

_MAX_LAYERS = 4096
_ROOTS = (
    *("model.language_model.", "language_model.model.", "language_model."),
    *("model.text_model.", "model.", ""),
)
_OTHER_MODALITIES = (
    *("visual.", "vision_tower.", "vision_embedder.", "embed_vision.", "multi_modal_projector."),
    *("audio_tower.", "embed_audio."),
)


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_dim: int
    biased: bool
    """Whether attention's projections must have biases."""

    @classmethod
    def read(cls, config: Settings) -> Sizes:
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        kv_heads = config.count("num_key_value_heads", heads)
        head_dim = config.count("head_dim", width // heads)
        if heads % kv_heads:
            raise config.invalid("num_key_value_heads", f"a divisor of the {heads} heads")
        if head_dim % 2:
            raise ModelError(f"{config.path}: rope needs an even head_dim, and it is {head_dim}.")
        layers, biased = config.count("num_hidden_layers"), config.flag("attention_bias")
        return cls(layers, width, heads, kv_heads, head_dim, biased)


def decoder_keys(config: Settings, sizes: Sizes, drafting: int = 0) -> dict[str, Any]:
    """`drafting` blocks follow the model's own, and predict further tokens."""
    keys = {
        "block_count": sizes.layers + drafting,
        "context_length": config.count("max_position_embeddings"),
        "embedding_length": sizes.width,
        "vocab_size": config.count("vocab_size"),
        "attention.head_count": sizes.heads,
        "attention.head_count_kv": sizes.kv_heads,
        "attention.key_length": sizes.head_dim,
        "attention.value_length": sizes.head_dim,
        "attention.layer_norm_rms_epsilon": config.real("rms_norm_eps", 1e-6),
    }
    if config.get("intermediate_size"):
        keys["feed_forward_length"] = config.count("intermediate_size")
    if config.get("final_logit_softcapping"):
        keys["final_logit_softcapping"] = config.real("final_logit_softcapping")
    return keys | ({"nextn_predict_layers": drafting} if drafting else {})


def expert_count(config: Settings) -> int:
    return config.count("num_local_experts" if config.get("num_local_experts") else "num_experts")


def expert_keys(config: Settings, hidden: int, used: str = "num_experts_per_tok") -> dict[str, Any]:
    if config.count(used) > expert_count(config):
        raise config.invalid(used, f"at most the {expert_count(config)} experts")
    return {
        "expert_count": expert_count(config),
        "expert_used_count": config.count(used),
        "expert_feed_forward_length": hidden,
    }


def marked_layers(
    config: Settings, kinds: tuple[str, str], usual: Callable[[int], bool], key: str = "layer_types"
) -> list[bool]:
    """Whether each layer is of the first of `kinds`. If the config lists none, it is as `usual`."""
    if (layers := config.count("num_hidden_layers")) > _MAX_LAYERS:
        raise config.invalid("num_hidden_layers", f"at most {_MAX_LAYERS}")
    if (listed := config.get(key)) is None:
        return list(map(usual, range(layers)))
    wanted = f"{' or '.join(kinds)} for each of {layers} layers"
    if not isinstance(listed, list):
        raise config.invalid(key, wanted)
    odd = [f"has {k!r:.40} for layer {at}" for at, k in enumerate(listed) if k not in kinds]
    if odd or len(listed) != layers:  # The whole list would be cut short before its fault.
        found = odd[0] if odd else f"lists {len(listed)}"
        raise ModelError(f"{config.path}: {key} must be {wanted}, but {found}.")
    return [kind == kinds[0] for kind in listed]


def attention(sizes: Sizes, arrange: Arrange | None = None, queries: int = 1) -> list[Linear]:
    """Q, K, V and the output. `arrange` is for Q and K, and a head has `queries` of its own."""
    query, key = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    width, biased = sizes.width, sizes.biased
    return [
        Linear("self_attn.q_proj", "attn_q", queries * query, width, arrange, biased),
        Linear("self_attn.k_proj", "attn_k", key, width, arrange, biased),
        Linear("self_attn.v_proj", "attn_v", key, width, None, biased),
        Linear("self_attn.o_proj", "attn_output", width, query, None, biased),
    ]


def head_norms(sizes: Sizes, shift: float = 0) -> list[Rule]:
    return [norm(f"self_attn.{x}_norm", f"attn_{x}_norm", sizes.head_dim, shift) for x in "qk"]


def block_norms(sizes: Sizes, second: str = "ffn_norm", shift: float = 0) -> list[Rule]:
    return [
        norm("input_layernorm", "attn_norm", sizes.width, shift),
        norm("post_attention_layernorm", second, sizes.width, shift),
    ]


def feed_forward(
    hidden: int, width: int, source: str = "mlp", suffix: str = "", biased: bool = False
) -> list[Rule]:
    return [
        Linear(f"{source}.gate_proj", f"ffn_gate{suffix}", hidden, width, biased=biased),
        Linear(f"{source}.up_proj", f"ffn_up{suffix}", hidden, width, biased=biased),
        Linear(f"{source}.down_proj", f"ffn_down{suffix}", width, hidden, biased=biased),
    ]


def root_of(names: Collection[str]) -> str:
    """Where the text model is, which depends on what wraps it."""
    found = (root for root in _ROOTS if any(name.startswith(f"{root}layers.") for name in names))
    return next(found, "model.")


def count_blocks(names: Collection[str], prefix: str, start: int = 0) -> int:
    """How many there are under `prefix`, from number `start` on."""
    numbers = {name.removeprefix(prefix).split(".")[0] for name in names if name.startswith(prefix)}
    return next(count for count in range(len(numbers) + 1) if str(start + count) not in numbers)


def decoder(
    config: Settings,
    names: Collection[str],
    block: Callable[[int], Sequence[Rule]],
    *,
    shift: float = 0,
) -> Iterator[Rule]:
    """The embeddings, each layer's `block`, and the last norm, whose weight has this `shift`."""
    root, width = root_of(names), config.count("hidden_size")
    output = "language_model." * root.startswith("language_model.") + "lm_head.weight"
    shape, tied = (config.count("vocab_size"), width), config.flag("tie_word_embeddings")
    yield Embeddings(f"{root}embed_tokens.weight", output, shape, tied)
    for layer in range(config.count("num_hidden_layers")):
        yield Under(f"{root}layers.{layer}.", f"blk.{layer}.", block(layer))
    yield norm(f"{root}norm", "output_norm", width, shift)
    if "language_model" in root:
        yield Ignored(*_OTHER_MODALITIES, *(f"model.{name}" for name in _OTHER_MODALITIES))
