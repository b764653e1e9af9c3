"""The public surface as the code has it: python -m tests.release.surface rewrites its page."""

import dataclasses
import importlib
import inspect
import re
import textwrap
from pathlib import Path
from unittest import mock

import typer

from ferrule.cli.app import app
from ferrule.engine.options import CompileOptions, GenerationOptions, LoadOptions
from ferrule.engine.speech.model import SpeechOptions
from ferrule.ir.op import Op
from ferrule.plugin import architectures, hooks
from ferrule.server import page, routes, speech
from ferrule.server.router import endpoints
from ferrule.server.tools import api
from ferrule.train.options import TrainingOptions

PAGE = Path(__file__).parents[2] / "docs/public.md"
_BLOCK = re.compile(r"(?ms)^### ([^\n]*)\n\n```text\n(.*?)```\n")
_WHOLE = "", ".runtime", ".train", ".ir", ".plugin", ".kernelkit", ".conformance", ".nn"
_PARTS = {
    "nn.vision": "Projector Rows Run",
    "models.decoder": "Config Decoder Stack join",
    "models.decoder_layout": "Sizes attention decoder decoder_keys feed_forward",
    "weights.layout": "Layout Table TowerLayout",
    "weights.rules": "Either Ignored Linear Parameter Under norm",
    "weights.expert_rules": "Mxfp4 experts",
    "weights.rope_config": "convert_rope",
}
_MADE_FOR_USERS = "ferrule.engine", "ferrule.scheduler", "ferrule.text", "ferrule.train"
"""Their classes are given out, and their constructors are private."""
_FOR_THE_ROUTER = "--until-stdin-closes"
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
        if x.name != "self" and not x.name.startswith("_")
    ]
    return f"{name}{inspect.Signature(plain)}".replace(" ", "").replace("Ellipsis", "...")


def members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ferrule")]
    source = "".join(map(inspect.getsource, ours))
    names = {name for base in ours for name in [*vars(base), *inspect.get_annotations(base)]}
    names |= set(re.findall(r"(?m)^ +self\.(\w+)[^=\n(]* = ", source))
    for name in sorted(name for name in names if not name.startswith("_")):
        value = getattr(kind, name, None)
        yield call(f".{name}", value) if callable(value) else f".{name}"


def entries(module, names):
    for name in names:
        value = getattr(module, name)
        if inspect.isclass(value) and value.__module__.startswith("ferrule"):
            bare = issubclass(value, Exception) or getattr(value, "_is_protocol", False)
            bare = bare or value.__module__.startswith(_MADE_FOR_USERS)
            yield [name if bare else call(name, value), *members(value)]
        elif isinstance(value, Op):
            yield [call(name, value.rule)]
        else:
            yield [call(name, value) if inspect.isfunction(inspect.unwrap(value)) else name]


def flags(command):
    names = {name for each in command.params for name in each.opts + each.secondary_opts}
    return sorted(name for name in names - {_FOR_THE_ROUTER} if name.startswith("-"))


def served():
    catalog = endpoints.routes({}, most=0, autoload=False)
    spoken = speech.routes(mock.Mock(voices=()), "", [])
    for router in routes.router, spoken, catalog, api.routes([], []), page.routes({}):
        yield from (f"{method}:{x.path}" for x in router.routes for method in x.methods)


def current():
    """For each heading, its entries. An entry is a name, and then what belongs to it."""
    found = {}
    for name in _WHOLE:
        module = importlib.import_module(f"ferrule{name}")
        found[module.__name__] = [*entries(module, module.__all__)]
    for name, names in _PARTS.items():
        module = importlib.import_module(f"ferrule.{name}")
        found[module.__name__] = [*entries(module, names.split())]
    found["Options"] = [
        [name, *(x.name for x in dataclasses.fields(kind) if x.init)]
        for name, kind in _OPTIONS.items()
    ]
    specs = vars(hooks) | vars(architectures)
    found["Hooks"] = [[call(name, x)] for name, x in specs.items() if name.startswith("ferrule_")]
    commands = typer.main.get_command(app).commands
    found["Flags"] = [[name, *flags(command)] for name, command in commands.items()]
    pairs = [route.split(":") for route in sorted(set(served()))]
    found["Routes"] = [
        [method, *(path for own, path in pairs if own == method)] for method in ("GET", "POST")
    ]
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
