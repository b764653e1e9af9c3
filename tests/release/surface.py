"""The public surface as the code has it: python -m tests.release.surface rewrites its page."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from unittest import mock

import typer
from pydantic import RootModel

from ferrule.cli.app import app
from ferrule.engine.options import CompileOptions, GenerationOptions, LoadOptions
from ferrule.engine.speech.model import SpeechOptions
from ferrule.ir.op import Op
from ferrule.plugin import architectures, hooks
from ferrule.server import metrics, page, routes, speech
from ferrule.server.bodies import AdapterScale, Sampling
from ferrule.server.router import endpoints
from ferrule.server.tools import api
from ferrule.train.options import TrainingOptions
from tests.release.chosen import CHOSEN, PRIVATE

PAGE = Path(__file__).parents[2] / "docs/public.md"
_BLOCK = re.compile(r"(?ms)^### ([^\n]*)\n\n```text\n(.*?)```\n")
_MODULES = "runtime", "train", "ir", "plugin", "kernelkit", "conformance", "nn", "layouts"
_GIVEN_OUT = "ferrule.engine", "ferrule.scheduler", "ferrule.text", "ferrule.train"
"""The constructors of their classes are private."""
_SPECIAL = "__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__next__"
_OPTIONS = {
    "load": LoadOptions,
    "compile": CompileOptions,
    "generate": GenerationOptions,
    "speak": SpeechOptions,
    "finetune": TrainingOptions,
}


def call(name, function):
    """Its signature without the types, and without defaults that have no plain spelling."""
    plain = [
        x.replace(annotation=x.empty)
        if x.default is x.empty or isinstance(x.default, str | int | float | tuple | None)
        else x.replace(annotation=x.empty, default=...)
        for x in inspect.signature(function).parameters.values()
        if x.name != "self" and not x.name.startswith("_") and (name, x.name) not in PRIVATE
    ]
    return f"{name}{inspect.Signature(plain)}".replace(" ", "").replace("Ellipsis", "...")


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ferrule")]
    source = "".join(map(inspect.getsource, ours))
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    for targets in re.findall(r"(?m)^ +(self\.[^=\n(]*) = ", source):
        names |= set(re.findall(r"self\.(\w+)", targets))
    return {name for name in names if not name.startswith("_") or name in _SPECIAL}


def class_entry(name, kind):
    made, found = False, members(kind)
    if (chosen := CHOSEN.get(f"{kind.__module__.split('.')[1]}.{name}")) is not None:
        special = {x for x in chosen.split() if x.startswith("__") and x in vars(kind)}
        made, found = "()" in chosen, (found | special) & set(chosen.split())
    elif not (issubclass(kind, Exception) or getattr(kind, "_is_protocol", False)):
        made = not kind.__module__.startswith(_GIVEN_OUT)
    yield call(name, kind) if made else name
    for member in sorted(found):
        value = getattr(kind, member, None)
        plain = not callable(value) or member in ("__enter__", "__exit__")
        yield f".{member}" if plain else call(f".{member}", value)


def entries(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) and value.__module__.startswith("ferrule"):
            yield [*class_entry(name, value)]
        elif isinstance(value, Op):
            yield [call(name, value.rule)]
        else:
            yield [call(name, value) if inspect.isfunction(inspect.unwrap(value)) else name]


def flags(command):
    names = {name for each in command.params for name in each.opts + each.secondary_opts}
    places = [x.metavar or x.name for x in command.params if x.param_type_name == "argument"]
    named = sorted(x for x in names if x.startswith("-") and (command.name, x) not in PRIVATE)
    return [",".join(places), *named] if places else named


def served():
    catalog = endpoints.routes({}, most=0, autoload=False)
    spoken = speech.routes(mock.Mock(voices=()), "", [])
    for router in routes.router, spoken, catalog, api.routes([], []), page.routes({}):
        pairs = ((method, x.path) for x in router.routes for method in x.methods)
        yield from (":".join(pair) for pair in pairs if pair not in PRIVATE)


def fields(kind):
    if issubclass(kind, RootModel):
        kind = AdapterScale
    return {
        alias
        for name, field in kind.model_fields.items()
        for alias in getattr(field.validation_alias, "choices", [field.alias or name])
    }


def bodies():
    """What the routes that generate have in common is listed once."""
    kinds = routes.BODIES | speech.BODIES | endpoints.BODIES | api.BODIES
    yield ["sampling", *sorted(fields(Sampling))]
    for path, kind in sorted(kinds.items()):
        if issubclass(kind, Sampling):
            yield [path, "(sampling)", *sorted(fields(kind) - fields(Sampling))]
        else:
            yield [path, *sorted(fields(kind))]


def metric_names():
    for each in metrics.Metrics(mock.MagicMock(), int), metrics.SpeechMetrics():
        for family in each.registry.collect():
            yield family.samples[0].name


def current():
    """For each heading, its entries. An entry is a name, and then what belongs to it."""
    modules = map(importlib.import_module, ["ferrule", *(f"ferrule.{x}" for x in _MODULES)])
    found = {module.__name__: [*entries(module)] for module in modules}
    found["Options"] = [
        [name, *(x.name for x in dataclasses.fields(kind) if x.init)]
        for name, kind in _OPTIONS.items()
    ]
    specs = vars(hooks) | vars(architectures)
    found["Hooks"] = [[call(name, x)] for name, x in specs.items() if name.startswith("ferrule_")]
    program = typer.main.get_command(app)
    commands = {"ferrule": program, **program.commands}
    found["Flags"] = [[name, *flags(command)] for name, command in commands.items()]
    pairs = [route.split(":") for route in sorted(set(served()))]
    found["Routes"] = [
        [method, *(path for own, path in pairs if own == method)] for method in ("GET", "POST")
    ]
    found["Request fields"] = [*bodies()]
    found["Metrics"] = [[name] for name in sorted(set(metric_names()))]
    return found


def listed():
    return {
        heading: [entry.split() for entry in re.split(r"\n(?=\S)", block)]
        for heading, block in _BLOCK.findall(PAGE.read_text(encoding="utf-8"))
    }


def facts(surface):
    return {
        (heading, entry[0], part)
        for heading in surface
        for entry in surface[heading]
        for part in entry
    }


def rewrite():
    """It takes a changed signature, which a reviewer must see to be an extension."""
    before, after = (
        {tuple(part.partition("(")[0] for part in fact) for fact in facts(surface)}
        for surface in (listed(), current())
    )
    if gone := before - after:
        raise SystemExit(f"Programs may use these, and the code no longer has them: {gone}")
    whole = {"break_long_words": False, "break_on_hyphens": False, "subsequent_indent": "    "}
    blocks = (
        (heading, "\n".join(textwrap.fill(" ".join(entry), 100, **whole) for entry in each))
        for heading, each in current().items()
    )
    start = PAGE.read_text(encoding="utf-8").partition("### ")[0]
    lists = "\n".join(f"### {heading}\n\n```text\n{block}\n```\n" for heading, block in blocks)
    PAGE.write_text(start + lists, encoding="utf-8")


if __name__ == "__main__":
    rewrite()
