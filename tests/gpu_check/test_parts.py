"""Whatever goes wrong in a part is recorded as its failure, and harms no other part."""

import os
import time
import tomllib

import numpy as np
import pytest

from ferrule.conformance.suite import select
from scripts.gpu_check import ROOT, CheckError, conformance, devices, pack, unpack
from scripts.gpu_check.benchmark import Benchmark
from scripts.gpu_check.devices import Gpu
from scripts.gpu_check.jobs.speed import worst_error
from scripts.gpu_check.processes import Finished, Processes
from scripts.gpu_check.report import Outcome, Part, Report, table, verbatim

CUDA, VULKAN = Gpu("cuda:0", "Big (sm_90)", 0), Gpu("vulkan:0", "Big (subgroups of 32)", 0)


def soon(seconds=60):
    return time.monotonic() + seconds


class Scripted(Processes):
    """Its jobs are a shell function, which can hang or crash at will."""

    def __init__(self, script):
        super().__init__()
        prelude = 'emit() { echo "@record $1"; }; job=${2##*.}; shift 2; '
        self.python = ["sh", "-c", prelude + script, "sh"]


CASES = """
[ $# -lt 2 ] && { emit '{"names": ["a", "b", "c"]}'; exit; }
shift
for name; do
    emit '{"name": "'$name'"}'
    outcome=passed
    [ $name = b ] && { %s; }
    emit '{"name": "'$name'", "result": ["'$outcome'", ""]}'
done
"""


@pytest.mark.parametrize(
    ("fault", "summary"),
    [
        ("kill -SEGV $$", "2 passed, 1 failed; a process died of signal 11"),
        ("exit 0", "2 passed, 1 failed."),
        ("outcome=unsupported", "2 passed, 1 unsupported."),
        ("sleep 100", "1 passed, 1 failed, 1 not reached; a process ran past its deadline"),
    ],
)
def test_a_case_that_goes_wrong_is_named(fault, summary):
    outcome = conformance.check(Scripted(CASES % fault), CUDA, "", soon(2))
    assert outcome.status == "failed"
    assert outcome.summary.startswith(summary)
    assert "| b |" in outcome.details


@pytest.mark.parametrize(
    ("tool", "says", "errors", "status"),
    [
        ("memcheck", "ERROR SUMMARY: 0 errors", False, "passed"),
        ("memcheck", "ERROR SUMMARY: 10 errors", False, "failed"),
        ("memcheck", "ERROR SUMMARY: 0 errors", True, "failed"),
        ("memcheck", "Error: Device not supported", False, "failed"),
        ("racecheck", "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)", 0, "passed"),
        ("racecheck", "RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", 0, "failed"),
    ],
)
def test_the_sanitizer_must_vouch_for_a_run(tmp_path, monkeypatch, tool, says, errors, status):
    """Like the real one, this exits as its program does unless it is given another code."""
    program = tmp_path / "compute-sanitizer"
    program.write_text(
        '#!/bin/sh\ncode=0\nwhile [ "${1#--}" != "$1" ]; do\n'
        '[ "$1" = --error-exitcode ] && code=$2; shift 2; done\n'
        f'"$@"; echo "========= {says}"; exit {"$code" if errors else 0}\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    outcome = conformance.sanitize(Scripted(CASES % "true"), CUDA, tool, "", soon())
    assert (outcome.status, outcome.summary[:8]) == (status, "3 passed")
    assert (says in outcome.details) == (status == "failed")


def test_a_missing_sanitizer_is_not_a_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert conformance.sanitize(Processes(), CUDA, "memcheck", "", soon()).status == "not run"


def test_the_sanitized_cases_take_each_product_and_attention_at_each_limit():
    names = [case.name for case in select(match=conformance.SANITIZED)]
    for op in ("matmul", "norm_matmul", "norm_glu", "matmul_add", "attention", "expert_glu"):
        words = {word for x in names if x.startswith(f"op/{op}/") for word in x.split("-")}
        assert words >= {"limit1", "limit16", "limit300"}
    assert {x.split("/")[1] for x in names} >= {"route", "causal_conv", "delta_net", "expert_sum"}


def test_a_driver_that_crashes_hides_no_other():
    device = '"id": "%s", "name": "N", "memory": 1, "host": false, "software": %s, "priority": 1'
    found = f"{{{device % ('b:0', 'true')}}}, {{{device % ('b:1', 'false')}}}"
    processes = Scripted(f"""case "$1" in
        "") emit '{{"backends": ["a", "b"]}}';;
        a) kill -SEGV $$;;
        b) emit '{{"devices": [{found}], "unavailable": {{}}}}';;
    esac""")
    gpus, outcome = devices.survey(processes, True, soon())
    assert ([gpu.id for gpu in gpus], outcome.status) == (["b:1"], "failed")


def test_the_report_is_written_after_each_part_whatever_it_does(tmp_path):
    report, seen = Report(tmp_path / "r.md", "Check"), []

    def hang(deadline):
        return Outcome("failed", Processes().run("sleep", 100, deadline=deadline).problem)

    def look(deadline):
        seen.append((report.path.read_text(), deadline - time.monotonic()))
        return Outcome("passed")

    report.run([Part("a", 1, lambda _: 1 / 0), Part("b", 1, hang), Part("c", 6, look)], soon(3))
    ((page, left),) = seen
    assert page.startswith("# Check: failed, and unfinished")
    for text in ("| a | failed |", "ZeroDivision", "ran past its deadline", "| c | unfinished |"):
        assert text in page
    assert 0 < left <= 2.01
    assert list(tmp_path.iterdir()) == [report.path]


def test_a_deadline_also_ends_what_the_job_started(tmp_path):
    Processes().run(
        "sh", "-c", '(sleep 0.6; touch "$0") & wait', tmp_path / "x", deadline=soon(0.2)
    )
    time.sleep(0.8)
    assert not (tmp_path / "x").exists()


def test_a_drivers_words_stay_text():
    assert table(["a"], [["x|<b>\n`y"]]).splitlines()[2] == r"| x\|\<b> \`y |"
    assert verbatim("```\nx") == "`````\n```\nx\n`````"


def measured(tmp_path, gpu, *, rehearsal=False, copy=True, error=0.01):
    """Reads weights at 1,600 GB/s, where Ferrule's kernel gets 2,000 and the copy 3,200."""
    kernel = {"name": "k", "weights": "w", "calls": 2, "seconds": 7e-6, "bytes": 7e6, "share": 0.5}
    speed = {"bytes_per_token": 16e9, "decode": [90, 100, 110], "prefill": [7, 8, 9]}
    answers = {
        ("bandwidth", CUDA.id): {"product": 2e12} | ({"copy": 3.2e12} if copy else {}),
        ("bandwidth", VULKAN.id): {"product": 1.8e12},
        ("speed", gpu.id): speed | {"error": error, "decode step": [kernel]},
    }
    processes = Processes()
    processes.job = lambda name, device, *_, deadline: Finished("", [answers[name, device]], "")
    (tmp_path / "model.gguf").touch()
    benchmark = Benchmark(processes, tmp_path, rehearsal)
    for each in (CUDA, VULKAN):
        benchmark.bandwidth(each, soon())
    return benchmark.speed(gpu, "8B", "F16", soon())


def test_slow_kernels_cannot_flatter_their_share(tmp_path):
    outcome = measured(tmp_path, CUDA)
    assert "50.0% of 3,200 GB/s, which misses" in outcome.summary
    assert "| k | w | 2 | 3.5 | 50.0% | 1,000 |" in outcome.details
    assert "50.0% of 3,200 GB/s." in measured(tmp_path, VULKAN).summary
    alone = measured(tmp_path, CUDA, copy=False).summary
    assert "at most 80.0%" in alone and "target" not in alone


def test_a_rehearsal_gives_no_speed(tmp_path):
    outcome = measured(tmp_path, CUDA, rehearsal=True)
    assert "? tokens/s (? to ?). Weights are read at ? GB/s: ? of ? GB/s." in outcome.summary
    assert "| k | w | 2 | ? | ? | ? |" in outcome.details


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 2.0])
def test_wrong_logits_fail_however_fast_they_came(tmp_path, wrong):
    logits = np.ones((50, 4))
    logits[30, 0] = wrong
    error = worst_error(logits, np.ones((50, 4)))
    assert measured(tmp_path, CUDA, error=error).status == "failed"


def test_the_checkout_replaces_packed_sources_and_their_kernels_are_built_again(tmp_path):
    source, installed = tmp_path / "source", tmp_path / "site/ferrule_cuda"
    files = {source: "same.py new.py edited.cu", installed: "same.py old.py edited.cu ptx/k.ptx"}
    for folder, names in files.items():
        (folder / "ptx").mkdir(parents=True)
        for name in names.split():
            (folder / name).write_text(folder.name if name == "edited.cu" else "")
    assert unpack.overlay(source, installed) == {"new.py", "old.py", "edited.cu"}
    assert (installed / "edited.cu").read_text() == "source"
    assert not (installed / "old.py").exists() and (installed / "ptx/k.ptx").exists()
    assert not unpack.stale_builds(tmp_path, {"ferrule/engine/loop.py"})
    assert len(unpack.stale_builds(tmp_path, {"ferrule/kernelkit/kernels/heads.c"})) == 2
    ((backend, arguments),) = unpack.stale_builds(tmp_path, {"ferrule_cuda/edited.cu"}).items()
    assert unpack.build(Scripted("exit 1"), backend, arguments, soon()).status == "failed"
    assert not (installed / "ptx/k.ptx").exists()


def test_only_the_loaders_that_are_missing_are_lent(tmp_path):
    (tmp_path / "loaders").mkdir()
    for name in ("libm.so.6", "libabsent.so.1"):
        (tmp_path / "loaders" / name).touch()
    processes = Processes()
    assert unpack.lend_loaders(tmp_path, processes, soon()) == ["libabsent.so.1"]
    assert processes.environment["LD_LIBRARY_PATH"].startswith(str(tmp_path / "loaders"))


@pytest.mark.parametrize("present", ["libpocl.so.2", "libnvidia-opencl.so.1"])
def test_nvidias_opencl_driver_is_named_once(tmp_path, monkeypatch, present):
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    (tmp_path / "own.icd").write_text(f"{present}\n")
    processes = Processes()
    unpack.register_opencl(tmp_path, processes, vendors=tmp_path)
    folder = tmp_path / processes.environment.get("OCL_ICD_VENDORS", "")
    named = [file.read_text().strip() for file in folder.glob("*.icd")]
    assert sorted(named) == sorted({present, "libnvidia-opencl.so.1"})


def test_the_checkout_counts_towards_the_limit(tmp_path):
    (tmp_path / "a.whl").write_bytes(bytes(100))
    assert "64.0 MiB of 64" in pack.check_size(tmp_path, (64 << 20) - 100)
    with pytest.raises(CheckError, match="The largest are the checkout"):
        pack.check_size(tmp_path, (64 << 20) - 99)


def test_the_pack_has_nvrtc_and_the_bindings_that_fit():
    resolved, _ = pack.requirements(tomllib.loads((ROOT / "pyproject.toml").read_text()))
    for name in ("cuda-bindings", "nvidia-cuda-nvrtc", "vulkan", "pyopencl", "numpy"):
        assert any(line.startswith(name) for line in resolved)
    assert not [line for line in resolved if "dpctl" in line or "intel" in line]


def test_a_missing_pack_names_the_cure(tmp_path):
    with pytest.raises(CheckError, match="--pack"):
        unpack.unpack(ROOT, tmp_path, tmp_path, Processes())
