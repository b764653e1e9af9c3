import re
from dataclasses import fields

import pytest

from ferrule import runtime
from ferrule.cli import flags
from ferrule.engine.options import GenerationOptions, LoadOptions
from tests.plugin.fakes import FakeBackend, install, metered_host


@pytest.mark.parametrize("options", [LoadOptions, GenerationOptions])
def test_help_lists_and_explains_every_option(ferrule, options):
    words = ferrule("run", "--help").out.split()
    for field in fields(options):
        assert "--" + field.name.replace("_", "-") in words
        assert flags.HELP[field.name]


REPLYING = "prefix_cache p_min verify back_off advanced_sampling_mode"


@pytest.mark.parametrize(
    ("command", "idle"),
    [
        ("inspect", REPLYING),
        ("explain", REPLYING),
        ("bench", "prefix_cache mmproj mmproj_device"),
        ("perplexity", f"{REPLYING} speculate draft n_min n_max sequences mmproj mmproj_device"),
    ],
)
def test_a_command_lacks_only_the_load_flags_that_would_do_nothing(ferrule, command, idle):
    listed = re.findall(r"(?m)^  (?:-\w+, )?--([\w-]+)", ferrule(command, "--help").out)
    names = {field.name for field in fields(LoadOptions)}
    assert names - {flag.replace("-", "_") for flag in listed} == set(idle.split())


def test_the_defaults_are_the_librarys(ferrule, model, monkeypatch):
    given = {}
    load, chat = runtime.load, runtime.Model.chat
    monkeypatch.setattr(runtime, "load", lambda s, **o: given.update(load=o) or load(s, **o))
    monkeypatch.setattr(
        runtime.Model, "chat", lambda m, c, **o: given.update(chat=o) or chat(m, c, **o)
    )
    assert ferrule("run", model, "Hi").status == 0
    assert (given["load"].pop("backend"), given["chat"].pop("stream")) == ("auto", True)
    assert LoadOptions(**given["load"]) == LoadOptions(progress=True)
    assert GenerationOptions(**given["chat"]) == GenerationOptions()


def test_an_unknown_flag_is_a_usage_error(ferrule, model):
    outcome = ferrule("run", model, "Hi", "--[/b]")
    assert (outcome.status, outcome.out) == (2, "")
    assert "--[/b]" in outcome.err


def test_lists_and_overrides_reach_the_library(ferrule, model, monkeypatch):
    install(monkeypatch, FakeBackend(kinds=({}, {})), metered_host())
    given, load = {}, runtime.load
    monkeypatch.setattr(runtime, "load", lambda s, **o: given.update(o) or load(s, **o))
    split = "--devices", "fake:1, fake:0", "--tensor-split", "1,1.5"
    overrides = ["ffn_(?=up)=host", "attn_q{1,2}=fake:0", "ffn_(?=up)=fake:1"]
    flags = [word for override in overrides for word in ("--override", override)]
    outcome = ferrule("run", model, "Hi", "--max-tokens", 1, *split, *flags)
    assert (outcome.status, outcome.err.count("\n")) == (0, 1)
    assert (given["devices"], given["tensor_split"]) == (["fake:1", "fake:0"], [1, 1.5])
    assert list(given["override"].items()) == [("ffn_(?=up)", "host"), ("attn_q{1,2}", "fake:0")]


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("--devices", "cpu,,cpu", "devices must be a list"),
        ("--devices", "", "devices must be a list"),
        ("--tensor-split", "1;2", "takes numbers"),
        ("--tensor-split", "nan", "tensor_split must be"),
        ("--override", "ffn", "REGEX=DEVICE"),
        ("--override", "=host", "REGEX=DEVICE"),
        ("--override", "ffn_up=host,ffn_down=host", "Repeat the flag"),
        ("--override", "ffn=", "REGEX=DEVICE"),
        ("--override", "(=host", "no regular expression"),
    ],
)
def test_a_malformed_list_or_override(ferrule, model, flag, value, cause):
    assert ferrule("run", model, "Hi", flag, value).failed_with(cause)


def test_lists_may_be_typed_loosely(ferrule, model):
    run = "run", model, "Hi", "--temperature", 0, "--max-tokens", 4
    loose = "--devices", " cpu + cpu , host, ", "--tensor-split", "3 / 1", "--override", "up = host"
    tidy = "--devices", "cpu+cpu,host", "--tensor-split", "3,1", "--override", "up=host"
    first, second = ferrule(*run, *loose), ferrule(*run, *tidy)
    assert (first.status, first.out) == (0, second.out)


@pytest.mark.parametrize("command", [("run", "absent"), ("perplexity", "absent", "absent.txt")])
def test_devices_are_chosen_before_anything_is_read(ferrule, monkeypatch, command):
    monkeypatch.setattr("sys.stdin", None)
    assert ferrule(*command, "--backend", "abacus").failed_with("No backend named 'abacus'")
