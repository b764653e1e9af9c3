"""What the suite covers, how it counts, and that the CPU backend passes it."""

import itertools
import re
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule import conformance, ir, plugin
from ferrule.conformance import ops, table
from ferrule.conformance.case import RARE_TYPES, pairwise
from ferrule.conformance.suite import select
from ferrule.conformance.trial import Trial
from ferrule.errors import BackendError, InputError
from ferrule.ir.dtypes import WEIGHT_TYPES, WRITABLE
from ferrule.ir.tensor import OPS
from tests.conformance.interpreted import (
    Device,
    Executable,
    Interpreted,
    attributes,
    primitives_only,
)

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture(scope="module")
def cpu():
    return conformance.run("cpu")


def test_the_cpu_backend_runs_every_case_natively(cpu):
    assert cpu.passed == len(select()), str(cpu)


@pytest.mark.slow
def test_the_cpu_backend_passes_the_whole_matrix():
    report = conformance.run("cpu:0", full=True)
    assert report.passed == len(select(full=True)) > len(select()), str(report)


def test_the_support_table_is_current(cpu):
    """Other backends' columns, and their names in the command, are for their own tests."""
    head, rest = (DOCS / "ops.md").read_text().split("## Support by op")
    support, tail = rest.split("## Tolerances")
    head = re.sub(r"table cpu.* >", "table cpu >", head)
    support = re.sub(r"^((?:\|[^|]*){2}\|).*", r"\1", support, flags=re.MULTILINE)
    written = f"{head}## Support by op{support}## Tolerances{tail}"
    assert written == table.page({"cpu": cpu}) + "\n", "Regenerate it by the command at its top."


@pytest.fixture(scope="module")
def nodes():
    """For each op, its nodes in the default cases that are named for it."""
    found = defaultdict(list)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trial, "check", lambda trial, graphs: graphs.append(trial.steps[0][0]))
        for case in select(match="^op/"):
            name, graphs = case.name.split("/")[1], []
            case.check(graphs)
            found[name] += [node for node in graphs[0].nodes if node.op.name == name]
    return found


@pytest.mark.parametrize("name", sorted(OPS))
def test_each_attribute_of_each_op_has_cases_with_several_values(nodes, name):
    assert nodes[name]
    for attribute in attributes(OPS[name]):
        assert len({node.attrs[attribute] for node in nodes[name]}) > 1, attribute


@pytest.mark.parametrize("name", ["matmul", "norm_matmul", "norm_glu", "matmul_add"])
def test_each_product_has_each_type_at_each_limit(nodes, name):
    met = {(node.inputs[-1].dtype, node.inputs[0].type.bounds[0]) for node in nodes[name]}
    assert met >= set(itertools.product({*WEIGHT_TYPES} - {*RARE_TYPES}, (1, 16, 300)))


def test_each_op_with_a_gradient_has_cases_with_and_without_recomputation():
    met = {(x.name.split("/")[1], x.name.split("/")[-1]) for x in select(match="^gradient/")}
    declared = [name for name, op in OPS.items() if op.backward]
    assert met == set(itertools.product(declared, ("recomputed", "not_recomputed")))


def test_each_rare_type_is_decoded_and_meets_one_token_and_many(nodes):
    assert {node.inputs[0].dtype for node in nodes["cast"]} >= set(RARE_TYPES)
    met = {(node.inputs[1].dtype, node.inputs[0].type.bounds[0]) for node in nodes["matmul"]}
    assert met >= set(itertools.product(RARE_TYPES, (1, 300)))


def test_the_whole_matrix_has_each_type_wherever_it_has_q4_k():
    names = {case.name for case in select(full=True, match="^op/")}
    typed = [name for name in names if re.search("/q4_k(-|$)", name)]
    assert typed
    assert names >= {name.replace("q4_k", x.name) for name in typed for x in WEIGHT_TYPES}


def test_attention_has_each_pair_of_cache_types_and_each_wide_head(nodes):
    pools = [node.inputs[5:] for node in nodes["attention"]]
    assert {(k.dtype, v.dtype) for k, v in pools} == set(itertools.product(WRITABLE, WRITABLE))
    wanted = set(itertools.product(WRITABLE, (64, 128, 256, 512)))
    for side in zip(*pools, strict=True):
        assert {(pool.dtype, pool.width) for pool in side} >= wanted


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=2, max_size=4))
def test_a_pairwise_selection_has_every_pair(sizes):
    chosen = pairwise(sizes)
    for a, b in itertools.combinations(range(len(sizes)), 2):
        assert len({(choice[a], choice[b]) for choice in chosen}) == sizes[a] * sizes[b]


def test_names_are_unique_and_need_no_quoting():
    names = [case.name for case in select(full=True)]
    assert len(set(names)) == len(names) > sum(1 for _ in ops.FAMILIES)
    assert all(
        re.fullmatch(r"(contract|op|gradient|graph|model)(/[\w-]+)+", name) for name in names
    )


def test_a_case_of_the_whole_matrix_runs_when_it_is_named():
    rare = next(case for case in select(full=True, match="^op/rope/") if not case.default)
    (result,) = conformance.run("cpu", match=f"^{rare.name}$").results
    assert (result.name, result.outcome) == (rare.name, "passed")


@pytest.mark.parametrize(("match", "message"), [("(", "regular expression"), ("absent", "No case")])
def test_a_bad_choice_of_cases_is_an_error(match, message):
    with pytest.raises(InputError, match=message):
        conformance.run("cpu", match=match)


def test_a_bad_backend_is_an_error():
    outdated = Interpreted()
    outdated.api_version = 0
    with pytest.raises(BackendError, match="plugin API 0"):
        conformance.run(outdated)
    with pytest.raises(BackendError, match="No backend named 'absent'"):
        conformance.run("absent")
    with pytest.raises(InputError, match="not None"):
        conformance.run(None)


def test_declined_and_decomposed_cases_are_counted_apart():
    names = "^op/(exp/far|top_k/long|glu/limit1|cast/q4_1)$"
    report = conformance.run(Interpreted(declines=primitives_only), match=names)
    assert {result.name: (result.outcome, result.detail) for result in report.results} == {
        "op/exp/far": ("passed", ""),
        "op/top_k/long": ("unsupported", "top_k: no kernel"),
        "op/glu/limit1": ("decomposed", "glu: no kernel"),
        "op/cast/q4_1": ("decomposed", "cast: no q4_1; its weights are decoded to f32"),
    }
    assert (report.passed, report.failed, report.unsupported, report.decomposed) == (1, 0, 1, 2)


def test_a_decomposed_case_is_still_checked():
    backend = Interpreted({"exp": lambda call, x: call(x) * 1.001}, primitives_only)
    assert conformance.run(backend, match="^op/glu/limit1$").failed == 1


@pytest.mark.parametrize("error", [RuntimeError, SystemExit, plugin.DeviceLostError])
def test_a_case_that_raises_stops_no_other(error):
    opened = []

    class Fragile(Device):
        def __init__(self, backend):
            super().__init__(backend)
            opened.append(self)

        def compile(self, program):
            if program.graph.nodes[0].op is ir.exp:
                raise error("It broke.")
            return super().compile(program)

    report = conformance.run(Interpreted(device=Fragile), match="^op/(exp|log|sin)/far")
    assert [result.outcome for result in report.results] == ["failed", "passed", "passed"]
    assert re.fullmatch(
        rf"{error.__name__} at conformance/test_suite.py:\d+: It broke.", report.failures[0].detail
    )
    assert len(opened) == (2 if error is plugin.DeviceLostError else 1)


def test_an_error_inside_ferrule_names_the_backends_own_line():
    class Careless(Device):
        def upload(self, weight, matrix):
            return weight.dtype.decode(None, weight.shape)

    (result,) = conformance.run(Interpreted(device=Careless), match="^op/cast/q8_0$").results
    line = Careless.upload.__code__.co_firstlineno + 1
    assert f" at conformance/test_suite.py:{line}, raised in " in result.detail
    assert "weight.dtype.decode(None, weight.shape)" in result.traceback


def test_a_mismatch_gives_the_attributes_and_tells_an_unwritten_value():
    class Idle(Executable):
        def store(self, tensor, values):
            pass

    def detail(backend, match):
        (result,) = conformance.run(backend, match=match).failures
        return result.detail

    wrong = Interpreted({"rms_norm": lambda call, *x: call(*x) * float("nan")})
    assert "; eps=0.01): " in detail(wrong, "^op/rms_norm/limit1$")
    assert "never written" not in detail(wrong, "^op/rms_norm/limit1$")
    for match in ("^op/rms_norm/limit1$", "^op/top_k/long$"):
        assert "never written" in detail(Interpreted(executable=Idle), match)


def test_refusing_determinism_is_not_a_failure():
    class Refusing(Interpreted):
        def open(self, info, options):
            if options.deterministic:
                raise BackendError("It has no such kernels.")
            return super().open(info, options)

    assert conformance.run(Refusing(), match="deterministic/rows").unsupported == 1


def test_a_backend_that_would_not_load_does_not_pass():
    class Malformed(Interpreted):
        def devices(self):
            return [plugin.DeviceInfo("another", 0, "NumPy", 1)]

    class Driverless(Interpreted):
        def open(self, info, options):
            raise OSError("no driver")

    with pytest.raises(BackendError, match="its backend is 'another'"):
        conformance.run(Malformed(), match="op/exp/far")
    with pytest.raises(BackendError, match="OSError: no driver"):
        conformance.run(Driverless(), match="op/exp/far")
    with pytest.raises(InputError, match=r"Pass Interpreted\(\)"):
        conformance.run(Interpreted)


def test_a_panic_fails_one_case_and_only_ctrl_c_stops_the_rest():
    class Panic(BaseException):
        pass

    def run(error):
        def kernel(call, x):
            raise error

        return conformance.run(Interpreted({"exp": kernel}), match="^op/(exp|log)/far")

    report = run(Panic)
    assert (report.failed, report.passed) == (1, 1)
    assert report.failures[0].detail.startswith("Panic at conformance/test_suite.py:")
    with pytest.raises(KeyboardInterrupt):
        run(KeyboardInterrupt)


@pytest.mark.parametrize("match", ["a{99999999999999999999}", b"op", 0])
def test_every_bad_pattern_is_an_input_error(match):
    with pytest.raises(InputError, match="not a regular expression"):
        select(match=match)
