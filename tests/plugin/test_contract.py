import dataclasses
import inspect
import re
from pathlib import Path

from ferrule import plugin
from ferrule.ir.dtypes import BY_NAME
from ferrule.ir.tensor import OPS
from ferrule.plugin.contract import API_VERSION
from ferrule.plugin.loading import required_methods

PROTOCOLS = (plugin.Backend, plugin.Device, plugin.Buffer, plugin.Executable)
GUIDE = (Path(__file__).parents[2] / "docs" / "backends.md").read_text(encoding="utf-8")


def test_a_backend_needs_at_most_ten_methods():
    methods = [name for protocol in PROTOCOLS for name in required_methods(protocol)]
    assert len(methods) <= 10
    # Asking for another would break every backend, so it takes a new version.
    assert (API_VERSION, " ".join(methods)) == (
        1,
        "devices open declines allocate upload compile close write read run",
    )


def test_every_method_is_typed_and_documented():
    for protocol in PROTOCOLS:
        for name in required_methods(protocol):
            method = getattr(protocol, name)
            _, *parameters = inspect.signature(method).parameters
            assert method.__doc__, name
            assert list(method.__annotations__) == [*parameters, "return"]


def test_the_guide_names_all_that_is_public():
    records = (plugin.DeviceInfo, plugin.DeviceOptions, plugin.Program, plugin.Slot)
    names = [
        *plugin.__all__,
        *(name for protocol in PROTOCOLS for name in required_methods(protocol)),
        *(field.name for record in records for field in dataclasses.fields(record)),
        *(name.upper() for name in BY_NAME),
    ]
    assert [name for name in names if not re.search(rf"[`.]{name}\b", GUIDE)] == []


def test_the_guide_gives_every_ops_signature():
    for name, op in OPS.items():
        inputs, attributes = [], []
        for parameter in inspect.signature(op.rule).parameters.values():
            star = "*" if parameter.kind is parameter.VAR_POSITIONAL else ""
            side = attributes if parameter.kind is parameter.KEYWORD_ONLY else inputs
            side.append(star + parameter.name)
        arguments = "; ".join(", ".join(side) for side in (inputs, attributes) if side)
        assert f"`{name}({arguments})`" in GUIDE
