from dataclasses import asdict, fields

import pytest

from ferrule import runtime
from ferrule.cli import flags
from ferrule.engine.options import GenerationOptions, LoadOptions


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("run", LoadOptions),
        ("run", GenerationOptions),
        ("bench", LoadOptions),
        ("perplexity", LoadOptions),
    ],
)
def test_help_lists_and_explains_every_option(ferrule, command, options):
    words = ferrule(command, "--help").out.split()
    for field in fields(options):
        assert "--" + field.name.replace("_", "-") in words
        assert flags.HELP[field.name]


def test_the_defaults_are_the_librarys(ferrule, model, monkeypatch):
    given = {}
    load, chat = runtime.load, runtime.Model.chat
    monkeypatch.setattr(runtime, "load", lambda s, **o: given.update(load=o) or load(s, **o))
    monkeypatch.setattr(
        runtime.Model, "chat", lambda m, c, **o: given.update(chat=o) or chat(m, c, **o)
    )
    assert ferrule("run", model, "Hi").status == 0
    assert given["load"] == {"backend": "auto", **asdict(LoadOptions(progress=True))}
    assert given["chat"] == {
        "stream": True,
        **{f.name: f.default for f in fields(GenerationOptions)},
    }


def test_an_unknown_flag_is_a_usage_error(ferrule, model):
    outcome = ferrule("run", model, "Hi", "--[/b]")
    assert (outcome.status, outcome.out) == (2, "")
    assert "--[/b]" in outcome.err
