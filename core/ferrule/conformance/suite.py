"""All the cases, in the order in which they run, and the choice among them."""

from __future__ import annotations

import functools
import re

from ferrule.conformance import contract, gradients, graphs, models, ops
from ferrule.conformance.case import Case
from ferrule.errors import InputError


@functools.cache
def _cases() -> tuple[Case, ...]:
    families = *ops.FAMILIES, *gradients.FAMILIES, *models.FAMILIES
    generated = [case for family in families for case in family.cases()]
    return *contract.CASES, *generated, *graphs.CASES


def select(*, full: bool = False, match: str | None = None) -> list[Case]:
    try:
        pattern = re.compile("" if match is None else match)
        pattern.search("")  # A pattern of bytes compiles, and fails only here.
    except (re.error, TypeError, OverflowError, RecursionError) as error:
        raise InputError(f"{match!r} is not a regular expression: {error}.") from None
    named = [case for case in _cases() if pattern.search(case.name)]
    if not named:
        raise InputError(
            f"No case's name matches {match!r}. One name is op/matmul/sparse/f16-limit1."
        )
    # A case that is asked for by name runs, even if it is only in the whole matrix.
    return [case for case in named if full or case.default] or named
