"""How commands print, and read what is piped in. No text is ever read as markup."""

import json
import sys
from collections.abc import Iterable, Sequence

from ferrule.errors import InputError

_UNWRAPPED = 10_000


def read_piped(most: int = -1) -> str:
    """Up to that many characters of standard input. A terminal gives none."""
    if not sys.stdin or sys.stdin.isatty():
        return ""
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as piped:
            return piped.read(most)
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not UTF-8 text: {error}.") from None


def note(text: str, end: str = "\n") -> None:
    if sys.stderr:  # If it is closed, `print` would take standard output instead.
        print(text, end=end, file=sys.stderr, flush=True)


def show(text: str = "", end: str = "\n") -> None:
    print(text, end=end, flush=True)


def show_json(value: object) -> None:
    show(json.dumps(value, indent=2))


def show_table(rows: Iterable[Sequence[str]], header: Sequence[str] = ()) -> None:
    """Fits a terminal's width. Anywhere else a row stays on one line, for grep."""
    from rich.console import Console  # Slow to import, and `ferrule run` draws no table.
    from rich.table import Table

    table = Table(*header, box=None, show_header=bool(header), pad_edge=False)
    for row in rows:
        table.add_row(*map(_printable, row))
    for column in table.columns:
        column.overflow = "fold"
    width = None if sys.stdout.isatty() else _UNWRAPPED
    console = Console(markup=False, emoji=False, highlight=False, width=width)
    with console.capture() as captured:
        console.print(table)
    show("\n".join(line.rstrip() for line in captured.get().splitlines()))


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if nbytes >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes} B"


def _printable(text: str) -> str:
    """Names come from a stranger's file, and could hold a terminal's control codes."""
    return text if text.isprintable() else repr(text)[1:-1]
