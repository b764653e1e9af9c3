"""Prints the op support page: `python -m ferrule.conformance.table BACKEND...`."""

from __future__ import annotations

import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from ferrule.conformance import Report, Result, run
from ferrule.conformance.tolerances import TOLERANCES
from ferrule.ir.dtypes import WEIGHT_TYPES
from ferrule.ir.tensor import OPS

_WORDS = {"passed": "native", "failed": "FAILED", "unsupported": "declined"}

_PAGE = """\
# Ops

This page is generated from the [conformance suite](conformance.md)'s default selection:

```
python -m ferrule.conformance.table {backends} > docs/ops.md
```

A cell counts the cases that ran natively, ran decomposed, or were declined.
[Writing a backend](backends.md#ops) says what each op means. The GPU backends ran on
[an emulation](cuda.md#how-it-is-tested) and on software devices, which their pages name.

## Support by op

{ops}

## Support by weight type

The cases of the products, their fusions, `gather` and `cast` that have the type.

{types}

## Tolerances

Each bound is worked out for each element of a result, from the op's inputs. A ULP is 2^-23 of the
value, and an f16 step is 2^-10. Any float may also be off by 2^-126, so subnormals may be flushed.
An infinity or a NaN must be matched by the same. Over a sum, the f16 and int8 roundings count as
independent: they add up to at most 4 times the root of their summed squares.

{tolerances}"""


def page(reports: Mapping[str, Report]) -> str:
    """`reports` are by the heading of their column."""

    def row(title: str, pattern: str) -> list[str]:
        chosen = (
            [r for r in each.results if re.match(pattern, r.name)] for each in reports.values()
        )
        return [f"`{title}`", *map(_cell, chosen)]

    products = (name for name, op in OPS.items() if op.matrices != slice(0))
    weighted = f"op/({'|'.join(products)}|gather|cast)/(.*[/x])?"
    return _PAGE.format(
        backends=" ".join(reports),
        ops=_table(["Op", *reports], (row(name, f"op/{name}/") for name in sorted(OPS))),
        types=_table(
            ["Type", *reports], (row(t.name, rf"{weighted}{t.name}(x|-|$)") for t in WEIGHT_TYPES)
        ),
        tolerances=_table(
            ["Ops", "Bound", "Reason"],
            ([" ".join(f"`{op}`" for op in t.ops), t.bound, t.reason] for t in TOLERANCES),
        ),
    )


def _cell(results: Iterable[Result]) -> str:
    counts = Counter(_WORDS.get(result.outcome, result.outcome) for result in results)
    return ", ".join(f"{count} {word}" for word, count in counts.most_common())


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


if __name__ == "__main__":
    print(page({backend: run(backend, match="^op/") for backend in sys.argv[1:] or ["cpu"]}))
