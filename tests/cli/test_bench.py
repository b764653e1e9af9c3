import dataclasses
import json
import math
import re
from pathlib import Path

import pytest

from ferrule import runtime
from ferrule.cli import ceilings
from ferrule.cli.ceilings import Ceilings
from ferrule.plugin import Peaks
from ferrule_cpu import peaks
from tests.plugin.fakes import FakeBackend, install, metered_host


def test_rates_leave_the_warm_up_out(ferrule, model, monkeypatch):
    seconds, runs, generate = iter([100, 1, 4, 2] * 2), [], runtime.Model.generate

    def with_a_set_clock(self, prompt, **options):
        result, taken = generate(self, prompt, **options), next(seconds)
        runs.append((len(prompt), len(result.tokens)))
        return dataclasses.replace(result, stats=runtime.Stats(len(prompt), taken, taken))

    monkeypatch.setattr(runtime.Model, "generate", with_a_set_clock)
    monkeypatch.setattr(ceilings, "of_device", lambda *_: Ceilings(1e7, 1e8, "set"))
    report = json.loads(ferrule("bench", model, "-p", 40, "-n", 8, "-r", 3, "--json").out)
    assert [prompt for prompt, _ in runs[:4]] == [40] * 4
    assert runs[4:] == [(1, 9)] * 4
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")
    listed = re.findall(r"`([a-z][\w]+)`", page.split("## bench")[1].split("\n## ")[0])
    assert {*report, *report["decode"]} == {*listed} - {"null"}
    assert report["prefill"] == {"tokens": 40, "median": 20, "min": 10, "max": 40}
    assert report["decode"] == {"tokens": 8, "median": 4, "min": 2, "max": 8}
    with runtime.load(model) as loaded:
        tensors = loaded.info.tensors
    read = sum(tensor.nbytes for name, tensor in tensors.items() if name != "token_embd.weight")
    assert report["weight_gb_per_second"] == pytest.approx(4 * read / 1e9, rel=1e-3)
    assert report["bandwidth_share"] == pytest.approx(4 * read / 1e7, rel=1e-3)
    # The last layer needs every token's key and value, but only the last token's result.
    every = ("blk.0.", "blk.1.attn_k", "blk.1.attn_v")
    work = sum(
        math.prod(tensor.shape) * (40 if name.startswith(every) else 1)
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and name != "token_embd.weight"
    )
    assert report["prefill_gmac_per_second"] == pytest.approx(work / 2 / 1e9)
    assert report["int8_gmac_per_second"] == 0.1
    assert report["int8_share"] == pytest.approx(work / 2 / 1e8)


def test_the_table_states_its_method(ferrule, model):
    rows = ferrule("bench", model, "-p", 16, "-n", 4, "-r", 1).rows
    for name in ("prefill 16", "decode 4", "host memory", "int8 peak"):
        assert float(rows[name].split()[0]) > 0
    assert "measured by cpu:0" in rows["host memory"]
    assert "% of the int8 peak" in rows["prefill work"]


def rated(measure):
    """A backend whose devices answer `peaks` by calling `measure` with their options."""

    class RatedBackend(FakeBackend):
        def open(self, info, options):
            device = super().open(info, options)
            device.peaks = lambda: measure(options)
            return device

    return RatedBackend()


def test_a_rated_device_measures_itself_with_the_runs_threads(ferrule, model, monkeypatch):
    install(monkeypatch, backend := rated(lambda options: Peaks(options.threads * 1e9, 7e9)))
    flags = "--backend", "fake", "--threads", 3
    rows = ferrule("bench", model, "-p", 4, "-n", 4, "-r", 1, *flags).rows
    assert rows["device memory"] == "3.0 GB/s (measured by fake:0)"
    assert rows["int8 peak"] == "7.0 GMAC/s"
    assert len(backend.called("close")) == 2


def test_a_failed_measurement_names_its_device(ferrule, model, monkeypatch):
    install(monkeypatch, rated(lambda options: 1 / 0))
    outcome = ferrule("bench", model, "-p", 4, "-n", 4, "-r", 1, "--backend", "fake")
    assert outcome.status == 1 and "fake:0 while measuring its peaks" in outcome.err


def test_speeds_are_reported_without_the_memory_to_measure_limits(ferrule, model, monkeypatch):
    monkeypatch.setattr(peaks, "_BYTES", 1 << 60)
    rows = ferrule("bench", model, "-p", 4, "-n", 4, "-r", 1).rows
    assert float(rows["decode 4"].split()[0]) > 0
    assert rows["memory"] == "not measured, since there is too little free"


def test_a_device_is_held_to_its_own_memory(ferrule, model, monkeypatch):
    install(monkeypatch, backend := FakeBackend())
    rows = ferrule("bench", model, "-p", 4, "-n", 4, "-r", 1, "--backend", "fake").rows
    assert "on fake:0" in rows["device memory"] and "host memory" not in rows
    assert rows["int8 peak"] == "not measured" and "%" not in rows["prefill work"]
    assert max(weight.nbytes for weight, _ in backend.called("upload")) == 512 << 20


@pytest.mark.parametrize(
    ("flags", "rate", "int8"),
    [
        (("--devices", "fake:0,fake:1"), 6, None),
        (("--backend", "fake:1", "--gpu-layers", 1), 5, 50),
        (("--backend", "fake", "--gpu-layers", 0), 1, 10),
        (("--devices", "fake:0,fake:1", "--tensor-split", "0,1"), 4, 40),
    ],
)
def test_the_devices_that_ran_it_are_counted_together(
    ferrule, model, monkeypatch, flags, rate, int8
):
    install(monkeypatch, FakeBackend(kinds=({}, {})), metered_host())
    rates = {"host:0": (1e9, 1e10), "fake:0": (2e9, None), "fake:1": (4e9, 4e10)}
    monkeypatch.setattr(ceilings, "of_device", lambda name, _: Ceilings(*rates[name], "set"))
    report = json.loads(ferrule("bench", model, "-p", 4, "-n", 4, "-r", 1, "--json", *flags).out)
    assert (report["memory_gb_per_second"], report["int8_gmac_per_second"]) == (rate, int8)
    assert report["bandwidth_share"] == pytest.approx(report["weight_gb_per_second"] / rate)


@pytest.mark.parametrize("lengths", [("-p", 256, "-n", 1), ("-p", 1, "-n", 255)])
def test_runs_must_fit_the_context(ferrule, model, lengths):
    assert ferrule("bench", model, *lengths).failed_with("need a context of 257")
