import itertools
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from html.parser import HTMLParser

import pytest

from ferrule import ir, runtime
from ferrule.cli.explanation.timing import Step, chrome_trace
from ferrule.cli.terminal import size
from ferrule.engine.selection import CANDIDATES
from ferrule.scheduler.trace import Span
from tests.engine.steps import use_to_the_full
from tests.models.tiny import VOCABULARY, write_llama
from tests.plugin.fakes import FakeBackend, MeteredBackend, install, metered_host, without

SPLIT = "--backend", "fake", "--gpu-layers", 16, "--threads", 1, "--prefill-chunk", 24
HOSTILE = '</title><script>alert("&")</script>{{ 7 * 7 }}'


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    path = tmp_path_factory.mktemp("explain") / "<img src=x>.gguf"
    return write_llama(path, layers=32, text=False, metadata={"general.name": HOSTILE})


def section(out, title):
    """The rows, without their header, of the first table whose title starts so."""
    block = next(block for block in out.split("\n\n") if block.startswith(title))
    return [re.split(r" {2,}", line) for line in block.splitlines()[2:]]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self._texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        if data.strip():
            self._texts.append((self.tags[-1][0], data.strip()))

    def texts(self, wanted):
        return [text for tag, text in self._texts if tag == wanted]


def test_a_split_shows_its_stages_transfers_and_fusions(ferrule, monkeypatch, deep):
    device, host = MeteredBackend(), metered_host()
    install(monkeypatch, device, host)
    outcome = ferrule("explain", deep, *SPLIT)
    assert (outcome.status, outcome.err) == (0, "")
    assert set(device.counts()) == set(host.counts()) == {"open", "close"}
    for plan in ("Decode: 1 token", "Prefill: up to 24 tokens"):
        stages = [row[:3] for row in section(outcome.out, plan)]
        assert stages == [["1", "host:0", "0 to 15"], ["2", "fake:0", "16 to 31"]]
    transfers = [row[2:] for row in section(outcome.out, "Transfers")]
    assert transfers == [
        ["host:0", "fake:0", f"f32[tokens<=1, {width}]", f"{4 * width} B"] for width in (64, 16, 16)
    ]
    fusions = {(op, side): int(count) for op, side, count, _ in section(outcome.out, "Fusions")}
    assert (fusions["norm_matmul", "host:0"], fusions["norm_matmul", "fake:0"]) == (16, 17)
    assert "Fallbacks and decompositions: none" in outcome.out


@pytest.mark.parametrize("declined", [(), ("attention", "scan"), ("cos", "rope", "rope_write")])
def test_the_memory_shown_is_what_a_load_takes(ferrule, monkeypatch, tmp_path, declined):
    sides = {"fake:0": without(*declined, kind=MeteredBackend), "host:0": metered_host()}
    install(monkeypatch, *sides.values())
    path = write_llama(tmp_path / "m.gguf", layers=3, text=False, tensors={"output.weight": None})
    out = ferrule("explain", path, "--backend", "fake", "--gpu-layers", 2, "--context", 1056).out
    shown = {row[0]: row[1:] for row in section(out, "Memory")}
    with runtime.load(path, "fake", gpu_layers=2, context=1056, threads=1) as model:
        use_to_the_full(model)
        for name, side in sides.items():
            assert shown[name][0] == size(sum(side.called("upload")))
            assert shown[name][3] == size(side.held_bytes())


def test_a_model_that_does_not_fit_is_still_explained(ferrule, monkeypatch, deep):
    install(monkeypatch, MeteredBackend(capacity=1000), metered_host())
    outcome = ferrule("explain", deep, *SPLIT)
    assert (outcome.status, outcome.err) == (0, "")
    assert "fake:0 lacks" in outcome.rows["fit"]
    assert [row[2] for row in section(outcome.out, "Decode")] == ["0 to 15", "16 to 31"]
    assert [row[-1].split()[0] for row in section(outcome.out, "Memory")][1] == "lacks"


def test_fallbacks_and_decompositions_come_with_reasons(ferrule, monkeypatch, deep):
    install(monkeypatch, without("norm_glu", "glu", "exp"), metered_host())
    out = ferrule("explain", deep, *SPLIT).out
    assert section(out, "Fallbacks") == [
        ["on the host", "exp", "16", "no kernel"],
        ["decomposed", "glu", "16", "no kernel"],
        ["not fused", "norm_glu", "16", "no kernel"],
    ]
    stages = section(out, "Decode")
    assert (len(stages), stages[-2], stages[-1][0]) == (16, ["...", "19 more"], "34")
    assert ferrule("explain", deep, *SPLIT, "--strict").failed_with("strict=True")


def test_the_page_is_short_inert_and_whole(ferrule, monkeypatch, deep, tmp_path):
    device = FakeBackend(lambda node: HOSTILE if node.op.name == "rope_write" else None)
    install(monkeypatch, device, metered_host())
    assert ferrule("explain", deep, *SPLIT, "--html", tmp_path / "plan.html").status == 0
    page = Page(tmp_path / "plan.html")
    assert page.texts("h1") == [HOSTILE]
    assert {str(deep), HOSTILE} <= set(page.texts("td"))
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert all("src" not in attrs and attrs.get("href", "#")[0] == "#" for _, attrs in page.tags)
    assert not re.search(r"url\(|@import", page.texts("style")[0])
    decode = ["Embedding", "Layers 0 to 15", "Layers 16 to 31", "Head"]
    prefill = ["Embedding", "Layers 0 to 15", "Layers 16 to 30", "Layer 31", "Head"]
    assert page.texts("b") == decode + prefill
    blocks = [attrs for tag, attrs in page.tags if tag == "rect"]
    assert len(blocks) > 2 * 32 * 8
    assert all(float(b["x"][:-1]) + float(b["width"][:-1]) <= 100.01 for b in blocks)
    assert any(f"f32[outputs<=1, {VOCABULARY}]" in text for text in page.texts("title"))


def test_the_trace_has_each_kernel_and_transfer(ferrule, monkeypatch, deep, tmp_path):
    device = MeteredBackend()  # It has no `profile`, and the host has.
    install(monkeypatch, device, FakeBackend(name="host", kinds=({"host": True},)))
    outcome = ferrule("explain", deep, *SPLIT, "--trace", tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    tracks = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = {name: [] for name in tracks.values()}
    for event in (event for event in events if event["ph"] == "X"):
        slices[tracks[event["tid"]]].append(event)
    assert sorted(tracks.values()) == ["fake:0", "host:0", "host:0 kernels", "steps"]
    assert [step["args"]["tokens"] for step in slices["steps"]] == [24] + [1] * 8
    for a, b in (pair for track in slices.values() for pair in itertools.pairwise(track)):
        assert a["ts"] + a["dur"] <= b["ts"] + 1e-6
    for step in slices["steps"]:
        kernels, on_device = (
            [e for e in slices[track] if step["ts"] <= e["ts"] < step["ts"] + step["dur"]]
            for track in ("host:0 kernels", "fake:0")
        )
        assert [kernel["name"] for kernel in kernels].count("attention") == 16
        assert [e["cat"] for e in on_device] == ["transfer"] * 9 + ["stage"] + ["transfer"] * 2
        assert [e["args"] for e in on_device[-2:]] == [{"bytes": 4 * CANDIDATES}] * 2
    written = [e["args"]["bytes"] for e in slices["fake:0"] if e["name"].startswith("write")]
    assert written == device.called("write")[-len(written) :]
    calls = {tuple(row[:3]): row[3] for row in section(outcome.out, "Kernel times")}
    assert calls["decode, 1 token", "host:0", "matmul_add"] == "32"
    assert calls["decode, 1 token", "fake:0", "(stages)"] == "1"


def test_kernels_that_overlap_get_lanes_of_their_own():
    node = ir.sin(ir.input("x", [1])).origin
    spans = [Span("kernel", "sin", "gpu:0", start, 2, node=node) for start in (0, 1, 2)]
    events = json.loads(chrome_trace([Step("decode", 1, 0, 4, spans)]))["traceEvents"]
    first, second, third = (event["tid"] for event in events if event["name"] == "sin")
    assert first == third != second


@pytest.mark.parametrize("context", [1, 2, 9])
def test_a_trace_fits_any_context(ferrule, model, tmp_path, context):
    path = tmp_path / "trace.json"
    assert ferrule("explain", model, "--context", context, "--trace", path).status == 0
    steps = [e for e in json.loads(path.read_text())["traceEvents"] if e.get("cat") == "step"]
    assert sum(step["args"]["tokens"] for step in steps) == context


@pytest.mark.parametrize("flag", ["--html", "--trace"])
def test_a_bad_destination_is_refused_before_any_work(ferrule, model, tmp_path, flag):
    for path, cause in [
        (tmp_path, "not a regular file"),
        (tmp_path / "absent" / "file", "there is no folder"),
        (model, "is a model"),
    ]:
        outcome = ferrule("explain", model, flag, path)
        assert (outcome.failed_with(cause), outcome.out) == (True, "")
    same = tmp_path / "same"
    assert ferrule("explain", model, "--html", same, "--trace", same).failed_with("both name")
    assert not list(tmp_path.iterdir())


def test_a_link_is_written_through_and_a_pipe_is_not_replaced(ferrule, model, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "page.html")
    assert ferrule("explain", model, "--html", link).status == 0
    assert link.is_symlink() and link.read_text().startswith("<!doctype html>")
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor(1) as reader:
        text = reader.submit(pipe.read_text)
        assert ferrule("explain", model, "--html", pipe).status == 0
    assert pipe.is_fifo() and text.result().endswith("</html>")


def test_a_failed_trace_leaves_the_old_file(ferrule, monkeypatch, deep, tmp_path):
    install(monkeypatch, MeteredBackend(capacity=1000), metered_host())
    path = tmp_path / "trace.json"
    path.write_text("old")
    assert ferrule("explain", deep, *SPLIT, "--trace", path).failed_with("gpu_layers below 16")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
