"""`ferrule perplexity`: how well a model predicts a text, alone or beside a base model."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import flags
from ferrule.cli.loading import devices_of, load_model
from ferrule.cli.terminal import note, show_table
from ferrule.engine.perplexity import Estimate, Scorer, split
from ferrule.errors import InputError

_LOSSY = ("quantize", "kv_type", "lora")
"""The base is loaded without these, so that what they cost can be measured against it."""
_UNUSED = "sequences", "speculate", "draft", "n_min", "n_max", *flags.REPLYING, *flags.PROJECTOR


@flags.grouped(load=flags.without(flags.loading(context=512), *_UNUSED))
def perplexity(
    source: flags.Source,
    path: Annotated[Path, typer.Argument(metavar="TEXTFILE", help="UTF-8 text.")],
    *,
    chunks: Annotated[
        int | None, typer.Option(min=1, help="Score at most this many chunks of --context tokens.")
    ] = None,
    base: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Also give the KL divergence from this one.")
    ] = None,
    load: flags.Values,
) -> None:
    """Measure perplexity, and KL divergence from a base model."""
    load["mmproj"] = False
    devices_of(load)
    text = _read(path)
    with contextlib.ExitStack() as stack:
        model = stack.enter_context(load_model(source, load))
        scored = split(model, text, str(path))[:chunks]
        exact = {name: value for name, value in load.items() if name not in _LOSSY}
        reference = None if base is None else stack.enter_context(load_model(base, exact))
        scorer = Scorer(model, reference)
        for number, chunk in enumerate(scored, 1):
            scorer.add(chunk)
            if load["progress"]:
                note(f"chunk {number} of {len(scored)}: {scorer.perplexity().value:.4f}")
    rows = [
        ("chunks", f"{len(scored)} of {load['context']} tokens, {scorer.tokens:,} scored"),
        ("perplexity", _format(scorer.perplexity(), ".4f")),
    ]
    if reference:
        rows.append(("base perplexity", _format(scorer.base_perplexity(), ".4f")))
        rows.append(("KL divergence", _format(scorer.divergence(), ".3e")))
    show_table(rows)


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 text: line {line} has the byte "
            f"{error.object[error.start]:#04x}. Save it as UTF-8."
        ) from None


def _format(estimate: Estimate, spec: str) -> str:
    return f"{estimate.value:{spec}} +/- {estimate.error:{spec}}"
