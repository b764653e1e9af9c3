"""Conversations with pictures for Gemma 4, Qwen3.5 and DeepSeek-OCR, and their oracles' answers."""

import numpy as np

from ferrule import runtime
from ferrule.engine.projectors import run_graph, trace_projector
from ferrule.weights import open_checkpoint
from ferrule.weights.source import open_projector
from tests.models.deepseek_oracle import DeepseekOcr
from tests.models.encoder_oracles import Gemma4, Qwen35
from tests.models.oracles import _Margins
from tests.models.vision_oracles import Seen, noise, user

BEFORE, AFTER = "Look at", "and say what it is"

_CLEAR_MARGIN = 1e-4
"""Between the last expert chosen and the next, which is still far more than rounding."""


def shown(oracle, *sizes):
    """A message with a picture of each size, between texts."""
    for seed in range(20):
        pictures = [noise(*size, seed) for size in sizes]
        rows = [*map(oracle.rows, pictures)]
        text = oracle.bos + BEFORE + "".join(oracle.spelled(len(x)) + AFTER for x in rows)
        ids = oracle.tokenizer.encode(text, add_special_tokens=False).ids
        with _Margins() as margins:
            logits = oracle.logits(ids, pictures, rows)
        if margins.least > _CLEAR_MARGIN:
            message = user(BEFORE, *(part for x in pictures for part in (x, AFTER)))
            return Seen(oracle.folder, {}, [message], ids, logits)
    raise AssertionError("No picture gives routing that is clear of ties.")


def gemma4(folder):
    return shown(Gemma4(folder), (37, 61))


def gemma4_e2b(folder):
    return shown(Gemma4(folder, "gemma4_text"), (150, 40))


def qwen35(folder):
    return shown(Qwen35(folder), (21, 38), (90, 41))


def qwen35_moe(folder):
    return shown(Qwen35(folder, "qwen3_5_moe_text"), (45, 30))


def deepseek_ocr(folder):
    return shown(DeepseekOcr(folder), (130, 250))


def projector_of(source, mmproj=None):
    return trace_projector(open_projector(mmproj or source), open_checkpoint(source))[0]


def encoded(projector, pixels, backend="cpu", **options):
    """The rows of a picture. Nothing may fall back."""
    results = []
    for run in projector.runs(pixels):
        graph = run_graph(projector, run.key)
        with runtime.compile(graph, backend, strict=True, threads=1, **options) as compiled:
            results.append(compiled(**run.inputs)["rows"])
    return projector.arrange(*pixels.shape[:2], results)


def error(found, expected):
    """The worst, as a share of the spread."""
    assert found.shape == expected.shape
    return np.abs(found - expected).max() / expected.std()
