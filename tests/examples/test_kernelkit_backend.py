"""The example of kernelkit, on PoCL, and the page that quotes it."""

import ast
import importlib
import re
import textwrap
import tomllib
from pathlib import Path

import numpy as np
import pytest

from ferrule import conformance, ir, kernelkit, plugin
from ferrule.conformance.draws import random_weight
from ferrule.ir.dtypes import WEIGHT_TYPES
from ferrule.scheduler import CompiledGraph
from tests.opencl.setups import QUICK_POCL
from tests.plugin.fakes import schedule

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/kernelkit-backend"
FILES = {x.name: x.read_text() for x in (EXAMPLE / "ferrule_tinycl").glob("*.*")}

DECODE = """KERNEL decode_groups(Values w, Out y, Size count) {
  uint at = item_id(), i = at % 32u;
  if (at >= count) return;
  Group group = load_group(w, at / 32u);
  float code = signed_byte(signed_codes(group, w.format, i / 4u), i % 4u);
  float scale = group_scale(group, w.format, i / 16u);
  store_float(y, at, scale * code + group_minimum(group, w.format, i / 16u));
}"""


@pytest.fixture
def tinycl(monkeypatch):
    for name, value in QUICK_POCL.items():
        monkeypatch.setenv(name, value)
    monkeypatch.syspath_prepend(EXAMPLE)
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    return importlib.import_module(project["entry-points"]["ferrule.backends"]["tinycl"])


@pytest.mark.parametrize(
    ("cases", "kernels"),
    [
        ("op/matmul/q8_0-.*limit(1|16)$", {"q8_matmul"}),
        ("op/matmul/(q4_0-.*limit16$|pool/q8_0)", {"product"}),
        ("op/rms_norm/limit16$", {"rms_norm"}),
        ("contract/run/bad_indices", {"gather"}),
    ],
    ids=["tuned", "declined", "portable", "faults"],
)
def test_it_conforms_with_its_own_kernel_only_where_that_fits(tinycl, monkeypatch, cases, kernels):
    used, source = set(), tinycl.source
    monkeypatch.setattr(tinycl, "source", lambda x, n: used.add(x.name) or source(x, n))
    report = conformance.run(tinycl.ferrule_backend(), match=cases)
    assert report.passed == len(report.results) > 0, str(report)
    assert kernels <= used and not used & {"q8_matmul", "product"} - kernels


def test_groups_decode_as_the_page_says(tinycl, monkeypatch, tmp_path):
    (tmp_path / "decode.c").write_text(DECODE)
    (kernel,) = kernelkit.read_kernels(str(tmp_path / "decode.c")).values()

    def lower(kit, node):
        (w,), (y,) = node.inputs, node.outputs
        kit.each(kernel, 3 * 256, w=w, y=y, threads=16)

    monkeypatch.setitem(tinycl.RULES, "cast", kernelkit.Rule(lower, ("dtype",)))
    rng, types = np.random.default_rng(0), [x for x in WEIGHT_TYPES if x.quantized]
    weights = {x.name: random_weight(rng, x, 3, 256) for x in types}
    graph = ir.Graph({name: ir.cast(ir.constant(w), dtype=ir.F32) for name, w in weights.items()})
    with CompiledGraph(graph, schedule(tinycl.Backend(), strict=True)) as run:
        for name, actual in run().items():
            np.testing.assert_array_equal(actual, weights[name].values(), name)


@pytest.mark.slow
def test_every_case_that_it_takes_passes(tinycl):
    report = conformance.run(tinycl.Backend())
    assert report.passed and not report.failed and not report.unsupported, str(report)


def test_it_uses_only_public_names():
    source = FILES["__init__.py"]
    assert re.findall(r"(?m)^.*import.*ferrule.*|^from ferrule.*", source) == [
        "from ferrule import ir, kernelkit, plugin"
    ]
    attributes = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Attribute)]
    for name, module in (("ir", ir), ("kernelkit", kernelkit), ("plugin", plugin)):
        used = {node.attr for node in attributes if ast.unparse(node.value) == name}
        assert used and used <= set(module.__all__)


def test_the_page_quotes_it_and_has_every_public_name():
    page = (ROOT / "docs/kernelkit.md").read_text()
    blocks = re.findall(r"(?ms)^```(?:python|c)\n(.*?)^```", page)
    assert blocks
    for block in blocks:
        forms = block, textwrap.indent(block, "    ")
        assert any(form in text for form in forms for text in FILES.values()), block
    public = page.partition("## Inside the kit")[0]
    assert not [name for name in kernelkit.__all__ if f"`{name}" not in public]
