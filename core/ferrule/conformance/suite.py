"""All the cases, in the order in which they run, and the choice among them."""

from __future__ import annotations

import functools
import re

from ferrule.conformance import ops
from ferrule.conformance.case import Case
from ferrule.errors import InputError


@functools.cache
def _cases() -> tuple[Case, ...]:
    return tuple(case for family in ops.FAMILIES for case in family.cases())


def select(*, full: bool = False, match: str | None = None) -> list[Case]:
    try:
        pattern = re.compile(match or "")
    except (re.error, TypeError) as error:
        raise InputError(f"{match!r} is not a regular expression: {error}.") from None
    named = [case for case in _cases() if pattern.search(case.name)]
    if not named:
        raise InputError(f"No case's name matches {match!r}. Names look like {_cases()[-1].name}.")
    # A case that is asked for by name runs, even if it is only in the whole matrix.
    return [case for case in named if full or case.default] or named
