"""Tracing a network is what checks its file. These turn what goes wrong into one message."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from ferrule.errors import GraphError, ModelError


@contextlib.contextmanager
def tracing(subject: str) -> Iterator[None]:
    """A `ModelError` inside has only a clause, such as "it has no tensor x"."""
    try:
        yield
    except GraphError as error:
        raise ModelError(f"{subject}: its tensors and metadata disagree at {error}.") from None
    except ModelError as error:
        raise ModelError(f"{subject}: {error}.") from None


def refuse_unused(unused: Sequence[str], owner: object) -> None:
    if unused:
        raise ModelError(
            f"{owner} has no place for {len(unused)} of its tensors, such as {unused[0]}, and "
            "ignoring them would give wrong answers"
        )
