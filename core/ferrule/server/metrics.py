"""What /metrics reports, and the timings of one answer."""

from __future__ import annotations

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge

from ferrule.engine.loop import Engine
from ferrule.engine.results import Result

# Dashboards for llama-server know the names that start with its own.
_COUNTERS = {
    "llamacpp:prompt_tokens": "Prompt tokens computed for finished requests.",
    "llamacpp:prompt_seconds": "Their time, summed over requests.",
    "llamacpp:tokens_predicted": "Tokens generated for finished requests.",
    "llamacpp:tokens_predicted_seconds": "Their time, summed over requests.",
}


class Metrics:
    def __init__(self, engine: Engine, requests: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        self._counters = [Counter(*named, registry=registry) for named in _COUNTERS.items()]
        active, seats = engine.batcher.active, engine.seats
        pools = [pages for cache in seats.caches for pages in cache.pages]

        def held() -> int:
            return sum(pages.held * pages.nbytes for pages in pools)

        def waiting() -> int:
            return max(requests() - len(active), 0)

        for name, text, value in (
            ("llamacpp:requests_processing", "Requests that run.", lambda: len(active)),
            ("llamacpp:requests_deferred", "Requests that wait.", waiting),
            ("ferrule:cache_held_bytes", "Cache pages that are not free.", held),
            ("ferrule:cache_kept_bytes", "Those kept as prefixes.", lambda: seats.prefixes.nbytes),
        ):
            Gauge(name, text, registry=registry).set_function(value)

    def count(self, result: Result) -> None:
        stats = result.stats
        computed = stats.prompt_tokens - stats.cached_tokens
        amounts = computed, stats.prompt_seconds, len(result.tokens), stats.decode_seconds
        for counter, amount in zip(self._counters, amounts, strict=True):
            counter.inc(amount)


class SpeechMetrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        self.running = Gauge(
            "llamacpp:requests_processing", "Requests that run.", registry=registry
        )
        self.spoken = Counter("ferrule:speech_seconds", "The sound made.", registry=registry)


def timings(result: Result) -> dict[str, float]:
    """As llama-server gives them. The first token's time is part of the prompt's."""
    stats, count = result.stats, len(result.tokens)
    computed = stats.prompt_tokens - stats.cached_tokens
    return {
        "cache_n": stats.cached_tokens,
        "prompt_n": computed,
        "prompt_ms": 1e3 * stats.prompt_seconds,
        "prompt_per_second": stats.prompt_seconds and computed / stats.prompt_seconds,
        "predicted_n": count,
        "predicted_ms": 1e3 * stats.decode_seconds,
        "predicted_per_second": stats.decode_seconds and (count - 1) / stats.decode_seconds,
        "draft_n": stats.drafted,
        "draft_n_accepted": stats.accepted,
    }
