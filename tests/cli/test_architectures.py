"""The commands on models with experts, and on an encoder."""

import json

import pytest

from benchmarks import synthetic
from ferrule.cli.work import prefill_multiply_adds
from ferrule.weights import open_checkpoint
from tests.models.oracles import saved_oracle


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    path = tmp_path_factory.mktemp("experts") / "m.gguf"
    synthetic.write(path, synthetic.SIZES["qwen3moe-tiny"], "Q4_K_M")
    return path


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    saved_oracle(folder := tmp_path_factory.mktemp("encoder"), "bert")
    return folder


def test_a_tokens_work_counts_only_its_own_experts(experts):
    """One more token passes all of the first layer, and the keys and values of the last."""
    more, fewer = (prefill_multiply_adds(open_checkpoint(experts), count) for count in (9, 8))
    keys_and_values, router, expert = 2 * 128 * 256, 16 * 256, 3 * 256 * 256
    assert more - fewer == 2 * keys_and_values + 2 * 256 * 256 + router + 4 * expert


def test_unfused_takes_ops_apart(ferrule, experts):
    usual = ferrule("explain", experts, "--backend", "cpu")
    apart = ferrule("explain", experts, "--backend", "cpu", "--unfused", "expert_glu, route")
    assert usual.rows["expert_glu"].startswith("cpu:0")
    assert "expert_glu" not in apart.rows and "route" in apart.rows["decomposed"]
    assert ferrule("explain", experts, "--unfused", "matmul").failed_with("expert_glu")


def test_an_encoder_is_inspected_and_traced(ferrule, encoder, tmp_path):
    assert ferrule("inspect", encoder, "--backend", "cpu").status == 0
    outcome = ferrule("explain", encoder, "--backend", "cpu", "--trace", tmp_path / "trace.json")
    assert "Prefill" in outcome.out and "Decode" not in outcome.out
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "step"] == ["prefill"]


@pytest.mark.parametrize("command", [["run", "a"], ["run", "a", "--raw"], ["bench"]])
def test_an_encoder_generates_nothing(ferrule, encoder, command):
    flags = "--backend", "cpu", "--no-progress"
    assert ferrule(command[0], encoder, *command[1:], *flags).failed_with("is an encoder")
