import numpy as np
import pytest

from ferrule import runtime
from tests.cli.models import TOKENS, write_model

TEXT = "The quick brown fox\njumps over <s> the lazy dog.\n" * 3


@pytest.fixture
def text(tmp_path):
    path = tmp_path / "text.txt"
    path.write_text(TEXT)
    return path


def scored(path, chunks, bos=False):
    """Log probabilities of positions 17 to 31 of each chunk of 32, and the tokens there."""
    with runtime.load(path) as model:
        ids = np.array(model.tokenize(TEXT, parse_special=False)[: 32 * chunks]).reshape(-1, 32)
        if bos:
            ids[:, 0] = 0
        logits = np.concatenate([model.logits(row)[16:31] for row in ids]).astype(float)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True), ids[:, 17:].ravel()


def estimate(cell):
    return [float(number) for number in cell.split("+/-")]


@pytest.mark.parametrize("bos", [False, True])
def test_the_second_half_of_each_chunk_is_scored(ferrule, text, tmp_path, bos):
    model = write_model(tmp_path / "model.gguf", add_bos=bos)
    outcome = ferrule("perplexity", model, text, "--context", 32, "--chunks", 3)
    predicted, targets = scored(model, 3, bos)
    losses = -predicted[np.arange(45), targets]
    value = np.exp(losses.mean())
    wanted = [value, value * np.sqrt(losses.var() / 44)]
    assert estimate(outcome.rows["perplexity"]) == pytest.approx(wanted, rel=1e-4)
    assert outcome.rows["chunks"] == "3 of 32 tokens, 45 scored"
    assert "chunk 3 of 3" in outcome.err


def test_divergence_is_from_the_base(ferrule, model, text, tmp_path):
    base = write_model(tmp_path / "base.gguf", seed=1)
    rows = ferrule("perplexity", model, text, "--context", 32, "--base", base).rows
    (q, _), (p, _) = scored(model, 4), scored(base, 4)
    wanted = (np.exp(p) * (p - q)).sum(axis=1).mean()
    assert estimate(rows["KL divergence"])[0] == pytest.approx(wanted, rel=1e-3)
    alone = ferrule("perplexity", base, text, "--context", 32).rows
    assert rows["base perplexity"] == alone["perplexity"]


def test_a_model_diverges_from_itself_only_by_a_lossy_flag(ferrule, model, text):
    command = ("perplexity", model, text, "--context", 32, "--base", model)
    assert estimate(ferrule(*command).rows["KL divergence"])[0] < 1e-9
    assert estimate(ferrule(*command, "--kv-type", "q8_0").rows["KL divergence"])[0] > 1e-7


def test_safetensors_can_be_the_model_or_the_base(ferrule, model, text):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    flags = text, "--context", 16, "--chunks", 1, "--base", name
    rows = ferrule("perplexity", name, *flags, "--quantize", "q8_0").rows
    assert 1e-5 < estimate(rows["KL divergence"])[0] < 0.05
    assert ferrule("perplexity", model, *flags).failed_with("another vocabulary")


def test_a_bom_and_crlf_change_nothing(ferrule, model, text):
    clean = ferrule("perplexity", model, text, "--context", 32)
    text.write_text(TEXT, encoding="utf-8-sig", newline="\r\n")
    assert clean.status == 0
    assert ferrule("perplexity", model, text, "--context", 32) == clean


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "too short"), (b"Hello", "has 5 tokens"), (b"a\ncaf\xe9", "line 2 has the byte 0xe9")],
)
def test_bad_text(ferrule, model, text, data, cause):
    text.write_bytes(data)
    assert ferrule("perplexity", model, text).failed_with(cause)


def test_other_errors(ferrule, model, text, tmp_path):
    assert ferrule("perplexity", model, tmp_path / "none.txt").failed_with("No such file")
    assert ferrule("perplexity", model, text, "--context", 4).failed_with("at least 5")
    other = write_model(tmp_path / "other.gguf", tokens=[*TOKENS[:-1], "other"])
    outcome = ferrule("perplexity", model, text, "--context", 32, "--base", other)
    assert outcome.failed_with("another vocabulary")
