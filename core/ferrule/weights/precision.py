"""The tensors that are never rounded: they are small, and other runtimes need them in F32."""

from __future__ import annotations

import re

_EXACT = re.compile(
    r"(?:position_embd|token_types|blk\.\d+\.(?:ffn_gate_inp(?:_shexp)?|ssm_conv1d))\.weight|.*\.bias"
)


def stays_exact(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) == 1 or _EXACT.fullmatch(name) is not None
