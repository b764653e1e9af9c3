"""What `--type` offers: each mix's main type, and the tensors that it gives more bits.

The choices are llama.cpp's, so that a name means the same size and quality in both. Types are
named here, not imported, as `ferrule --help` must not wait for the `gguf` package.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ferrule.errors import InputError


@dataclass(frozen=True)
class Place:
    """Where a tensor is, and in what kind of model."""

    layer: int
    layers: int
    heads_per_kv_head: int
    experts: int

    def in_first(self, fraction: int) -> bool:
        return self.layer < self.layers // fraction

    @property
    def sensitive(self) -> bool:
        """The first and last eighths of the layers, and every third between them."""
        ends = self.in_first(8) or self.layer >= 7 * self.layers // 8
        return ends or (self.layer - self.layers // 8) % 3 == 2

    @property
    def small_values(self) -> bool:
        """With many heads to a KV head, `attn_v` is small enough to spend bits on."""
        return self.heads_per_kv_head >= 4


Rule = Callable[[Place], str | None]


def _when(test: Callable[[Place], bool], kind: str, otherwise: str | None = None) -> Rule:
    return lambda place: kind if test(place) else otherwise


@dataclass(frozen=True)
class Mix:
    name: str
    main: str
    attn_v: Rule | str | None = None
    attn_output: str | None = None
    ffn_down: Rule | str | None = None

    @property
    def quantized(self) -> bool:
        return self.main not in ("F16", "BF16")

    def choose(self, role: str, place: Place) -> str:
        if not self.quantized:
            return self.main
        if role == "output":
            return "Q8_0" if self.main == "Q8_0" else "Q6_K"
        if role == "ssm_gates":  # A row for each head, and an error in a decay compounds.
            return "Q8_0"
        if place.experts == 8:  # Beside Mixtral's experts, attention costs next to nothing.
            if role in ("attn_k", "attn_v"):
                return "Q8_0"
            if role == "attn_output":
                return "Q5_K" if self.name in _MIXTRAL_UPGRADED else self.main
        rules = {"attn_v": self.attn_v, "attn_output": self.attn_output, "ffn_down": self.ffn_down}
        rule = rules.get(role)
        kind = (rule(place) if callable(rule) else rule) or self.main
        is_70b = place.layers == 80 and place.heads_per_kv_head > 1
        return "Q5_K" if role == "attn_v" and is_70b and kind in ("Q3_K", "Q4_K") else kind


_SENSITIVE = _when(lambda place: place.sensitive, "Q6_K")
_FIRST_EIGHTH = _when(lambda place: place.in_first(8), "Q5_K")
_SMALL_VALUES = _when(lambda place: place.small_values, "Q5_K")
_MIXTRAL_UPGRADED = ("q2_k", "q3_k_s", "q3_k_m", "q4_k_s", "q4_k_m", "iq4_nl", "iq4_xs")

MIXES = {
    mix.name: mix
    for mix in (
        *(Mix(kind.lower(), kind) for kind in ("F16", "BF16", "Q8_0", "Q4_0", "Q5_0")),
        Mix(
            "q2_k",
            "Q2_K",
            attn_v=_when(lambda place: place.small_values, "Q4_K", "Q3_K"),
            attn_output="Q3_K",
            ffn_down="Q3_K",
        ),
        Mix("q3_k_s", "Q3_K"),
        Mix(
            "q3_k_m",
            "Q3_K",
            attn_v=_when(lambda place: place.layer < 2, "Q5_K", "Q4_K"),
            attn_output="Q4_K",
            ffn_down=_when(lambda place: place.in_first(16), "Q5_K", "Q4_K"),
        ),
        Mix("q3_k_l", "Q3_K", attn_v="Q5_K", attn_output="Q5_K", ffn_down="Q5_K"),
        Mix(
            "q4_k_s",
            "Q4_K",
            attn_v=_when(lambda place: place.layer < 4, "Q5_K"),
            ffn_down=_FIRST_EIGHTH,
        ),
        Mix("q4_k_m", "Q4_K", attn_v=_SENSITIVE, ffn_down=_SENSITIVE),
        Mix("q5_k_s", "Q5_K"),
        Mix("q5_k_m", "Q5_K", attn_v=_SENSITIVE, ffn_down=_SENSITIVE),
        Mix("q6_k", "Q6_K"),
        Mix("iq4_nl", "IQ4_NL", attn_v=_SMALL_VALUES, ffn_down=_FIRST_EIGHTH),
        Mix("iq4_xs", "IQ4_XS", attn_v=_SMALL_VALUES, ffn_down=_FIRST_EIGHTH),
    )
}

FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
"""For rows that are not whole blocks of 256. Rows that are not whole blocks of 32 take F16."""


def find_mix(name: str) -> Mix:
    if name.lower() not in MIXES:
        raise InputError(f"There is no type {name!r:.40}. Use one of: {', '.join(MIXES)}.")
    return MIXES[name.lower()]
