"""The baseline kernels under Oclgrind, which logs races, bad accesses and misuse of the API."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from ferrule import kernelkit
from ferrule.conformance.suite import select
from ferrule.kernelkit import portable_kernels
from ferrule_opencl import source, stream
from ferrule_opencl.backend import OpenclBackend
from tests.conformance.worker import run_cases

AS_WRITTEN = "-cl-opt-disable -Dalways_inline=unused"
"""Oclgrind 21.10 cannot run all that its own optimizer and inliner produce."""

LONG_TAIL = (
    r"op/((exp|add/f32|where/f32|transpose/f32|concat/f32|reduce_sum/f32|rms_norm|glu).limit16$"
    r"|top_k/width288-limit1-|gather/q4_k-table|cast/q6_k|matmul/computed/limit1$|scan/limit1$"
    r"|rope/21x5x3-adjacent|rope_write/(f16-21x5x3|q8_0-2x1x0)|cache_write/f16-3x1x1)"
)
PRODUCTS = (
    r"op/(matmul/(f32-31x127|bf16-1x1|q8_0-31x127|q6_k-31x127|iq4_nl-129x65|pool/q8_0)"
    r"|matmul/(iq1_m|iq3_s)-17x769"
    r"|norm_matmul/mixed/q4_k.*limit1$|norm_glu/(q4_1-limit1-|bf16-limit300)"
    r"|matmul_add/(f16-limit16|q5_k-limit1-))"
)
ATTENTION = (
    r"op/attention/(blind/|f16-f16-7x33|group1-f32|group7-f16|window5-|page1-q8_0)"
    r"|contract/device/bad_cache_indices"
)
HYBRID = (
    r"op/(route/sigmoid-288x8|hadamard/limit1$|cache_write/extremes/q4_0"
    r"|expert_matmul/(f32-5x2|mxfp4-5x2)|expert_sum/bf16-5x2|causal_conv/33x8"
    r"|delta_net/2x80x5|sink_attention/q4_0-width64)"
)
TRAINING = (
    r"op/(matmul_transposed/(1x1-f32|both_ways/f16)|outer_sum/1x1|cross_entropy/width1-"
    r"|(span_attention(_gradient)?|delta_rule_gradient)/1x1x1)"
)
GRIDS = r"op/((im2col|col2im|pool)/special|interpolate/point)"


def with_little_staging():
    """The race detector goes over every buffer at each launch."""
    stream.STAGING_BYTES = kernelkit.stream._PART_BYTES = 1 << 14
    return OpenclBackend()


def under_oclgrind(pattern, folder, make_backend=with_little_staging):
    """Gives the results and the log. Oclgrind's exit status says nothing."""
    names, log = [case.name for case in select(match=pattern)], folder / "oclgrind.log"
    under = "oclgrind", "--data-races", "--check-api", "--log", log, "--build-options", AS_WRITTEN
    cache = {"XDG_CACHE_HOME": str(folder)}
    device, results, _ = run_cases(make_backend, names, folder, cache, under)
    assert device.endswith("Oclgrind (baseline kernels)")
    return results, log.read_text(encoding="utf-8")


@pytest.mark.slow
def test_the_log_is_empty_for_every_kernel(tmp_path):
    patterns = ATTENTION, PRODUCTS, LONG_TAIL, HYBRID, f"{TRAINING}|{GRIDS}"
    with ThreadPoolExecutor(2) as pool:
        runs = list(pool.map(under_oclgrind, patterns, (tmp_path / name for name in "abcde")))
    for results, log in runs:
        assert not log[:3000] and not [r for r in results if r.outcome != "passed"]
    built = {path.name.partition("_128")[0] for path in tmp_path.rglob("*.cl")}
    for_variants = {"halve", "quantize"}
    assert built == {"matvec", "tiled", "attention", *portable_kernels()} - for_variants


def without_barriers(folder):
    source.KERNELS = shutil.copytree(source.KERNELS, folder / "kernels")
    with (source.KERNELS / "dialect.h").open("a", encoding="utf-8") as dialect:
        dialect.write("#undef sync\n#define sync()\n")
    return with_little_staging()


def test_a_missing_barrier_would_be_seen(tmp_path):
    planted = partial(without_barriers, tmp_path)
    _, log = under_oclgrind("op/matmul/f32-1x1-limit1$", tmp_path, planted)
    assert "data race at local memory" in log
