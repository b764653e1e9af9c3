"""The little of SPIR-V's binary form that the host reads and rewrites."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence

_HEADER_WORDS = 5
_ENTRY_POINT, _EXECUTION_MODE, _SPEC_CONSTANT, _FUNCTION, _DECORATE = 15, 16, 50, 54, 71
_SPEC_ID, _LOCAL_SIZE = 1, 17


def entry_points(module: bytes) -> list[str]:
    return [
        module[4 * (at + 3) : module.index(0, 4 * (at + 3))].decode()
        for opcode, at in _declarations(array("I", module))
        if opcode == _ENTRY_POINT
    ]


def specialized(module: bytes, constants: Sequence[int]) -> bytes:
    """With `constants[i]` as the default of the specialization constants whose id is i. The first
    also becomes the required size of a work group."""
    words, ids = array("I", module), {}
    for opcode, at in _declarations(words):
        if opcode == _DECORATE and words[at + 2] == _SPEC_ID:
            ids[words[at + 1]] = words[at + 3]
        elif opcode == _SPEC_CONSTANT:
            words[at + 3] = constants[ids[words[at + 2]]]
        elif opcode == _EXECUTION_MODE and words[at + 2] == _LOCAL_SIZE:
            words[at + 3] = constants[0]
    return words.tobytes()


def _declarations(words: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The opcode and the place of each instruction before the first function."""
    at = _HEADER_WORDS
    while at < len(words) and (opcode := words[at] & 0xFFFF) != _FUNCTION:
        yield opcode, at
        at += words[at] >> 16
