"""`ferrule bench`: prefill and decode speed, timed through `generate` with sampling included."""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated

import numpy as np
import typer

from ferrule import runtime
from ferrule.cli import ceilings, flags
from ferrule.cli.loading import load_model
from ferrule.cli.terminal import note, show_json, show_table
from ferrule.cli.work import prefill_multiply_adds
from ferrule.engine.footprint import footprint
from ferrule.engine.options import LoadOptions
from ferrule.errors import ContextError
from ferrule.weights import open_checkpoint


@dataclass(frozen=True)
class Speed:
    """Of runs of `tokens` tokens, in tokens a second."""

    tokens: int
    median: float
    min: float
    max: float

    def __str__(self) -> str:
        return f"{self.median:.1f} tokens/s ({self.min:.1f} to {self.max:.1f})"


@flags.grouped(load=flags.without(flags.LOAD, "prefix_cache", *flags.PROJECTOR))
def bench(
    source: flags.Source,
    *,
    prompt_tokens: Annotated[
        int, typer.Option("--prompt-tokens", "-p", min=1, help="Tokens to prefill.")
    ] = 512,
    decode_tokens: Annotated[
        int, typer.Option("--decode-tokens", "-n", min=1, help="Tokens to decode.")
    ] = 128,
    repetitions: Annotated[
        int, typer.Option("--repetitions", "-r", min=1, help="Timed runs, after a warm-up.")
    ] = 5,
    as_json: flags.Json = False,
    load: flags.Values,
) -> None:
    """Measure prefill and decode speed, and how near each is to the hardware's limit."""

    def measure(label: str, tokens: int, timed: Callable[[runtime.Model, int], float]) -> Speed:
        if load["progress"]:
            note(f"Timing {label} of {tokens} tokens: a warm-up, then {repetitions} more.")
        timed(model, tokens)
        rates = [tokens / timed(model, tokens) for _ in range(repetitions)]
        return Speed(tokens, statistics.median(rates), min(rates), max(rates))

    with load_model(source, load | {"mmproj": False}) as model:
        model.generate_batch([])  # An encoder is refused here, and not for its context.
        needed = max(prompt_tokens + 1, decode_tokens + 2)
        if needed > model.info.context:
            raise ContextError(
                f"These runs need a context of {needed:,} tokens and it holds "
                f"{model.info.context:,}. Lower -p or -n, or raise --context."
            )
        prefill = measure("prefill", prompt_tokens, _prefill_seconds)
        decode = measure("decode", decode_tokens, _decode_seconds)

    checkpoint = open_checkpoint(source, quantize=load["quantize"])
    weight_rate = footprint(checkpoint, LoadOptions()).weights_per_token * decode.median
    work_rate = prefill_multiply_adds(checkpoint, prompt_tokens) / prompt_tokens * prefill.median
    most = ceilings.of_devices(list(model.placement.ops), load["threads"])
    read_share = most.read_rate and weight_rate / most.read_rate
    int8_share = most.int8_rate and work_rate / most.int8_rate
    if as_json:
        show_json(
            {
                "model": source,
                "file_type": model.info.file_type,
                "devices": list(model.placement.ops),
                "repetitions": repetitions,
                "prefill": asdict(prefill),
                "decode": asdict(decode),
                "weight_gb_per_second": weight_rate / 1e9,
                "memory_gb_per_second": most.read_rate and most.read_rate / 1e9,
                "bandwidth_share": read_share,
                "bandwidth_method": most.method,
                "prefill_gmac_per_second": work_rate / 1e9,
                "int8_gmac_per_second": most.int8_rate and most.int8_rate / 1e9,
                "int8_share": int8_share,
            }
        )
        return
    memory = f"{most.read_rate / 1e9:.1f} GB/s ({most.method})" if most.read_rate else most.method
    show_table(
        [
            ("model", f"{source}, {model.info.file_type}, on {', '.join(model.placement.ops)}"),
            (f"prefill {prompt_tokens}", str(prefill)),
            (f"decode {decode_tokens}", str(decode)),
            ("weights read", _against(weight_rate, "GB/s", read_share, f"{most.memory}'s rate")),
            (most.memory, memory),
            ("prefill work", _against(work_rate, "GMAC/s", int8_share, "the int8 peak")),
            (
                "int8 peak",
                f"{most.int8_rate / 1e9:.1f} GMAC/s" if most.int8_rate else "not measured",
            ),
        ]
    )


def _against(rate: float, unit: str, share: float | None, ceiling: str) -> str:
    return f"{rate / 1e9:.1f} {unit}" + (f", {share:.0%} of {ceiling}" if share else "")


def _prefill_seconds(model: runtime.Model, tokens: int) -> float:
    return model.generate(_prompt(model, tokens), max_tokens=1).stats.prompt_seconds


def _decode_seconds(model: runtime.Model, tokens: int) -> float:
    # The first token is part of the prompt's time, so one more is asked for.
    result = model.generate(_prompt(model, 1), max_tokens=tokens + 1, ignore_eos=True)
    return result.stats.decode_seconds


def _prompt(model: runtime.Model, tokens: int) -> list[int]:
    """A new one every time, so that no run can reuse another's cache."""
    ids: list[int] = np.random.default_rng().integers(model.info.vocabulary, size=tokens).tolist()
    return ids
