import re
from pathlib import Path

import pytest
import typer

from ferrule.cli import presets, serve_flags
from ferrule.cli.app import app
from ferrule.errors import InputError
from ferrule.server.router import Entry, routes

SERVE = typer.main.get_command(app).commands["serve"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("models/a.gguf", "models/b.gguf", "etc/near.gguf", "etc/both.gguf", "both.gguf"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()


def catalog(text, *flags, folder="models"):
    Path("etc/presets.ini").write_bytes(text.encode(errors="surrogateescape"))
    invocation = SERVE.make_context("serve", [*flags])
    return presets.catalog(invocation, Path(folder), Path("etc/presets.ini"), serve_flags.FRONT)


def received(entry):
    """The values that its child reads, where they are not the defaults."""
    usual, found = (SERVE.make_context("serve", [*flags]).params for flags in ((), entry.flags))
    return {name: value for name, value in found.items() if value != usual[name]}


def test_the_command_line_beats_a_section_which_beats_all():
    text = "[a]\nctx-size = 200\ntemp = 0.2\nstop = y\n[*]\nc = 100\ntop-k = 7\nstop = x\nfit = off"
    found = catalog(text, "--temperature", "0", "--fit", "--port", "1", "--api-key", "secret")
    shared = {"top_k": 7, "temperature": 0}
    assert received(found["a"]) == shared | {"context": 200, "stop": ["y"]}
    assert received(found["b"]) == shared | {"context": 100, "stop": ["x"]}


@pytest.mark.parametrize(
    ("earlier", "later", "values"),
    [
        ("ctk = q8_0\nctv = q8_0", "--kv-type=q4_0", {"kv_type": "q4_0"}),
        ("ctk = q8_0\nctv = q8_0", "--cache-type-k=f32", {"cache_type_k": "f32"}),
        ("cpu-moe = true", "--n-cpu-moe=2", {"n_cpu_moe": 2}),
        ("cache-ram = 9", "--prefix-cache=5", {"prefix_cache": 5}),
    ],
)
def test_a_later_layer_beats_another_spelling(earlier, later, values):
    assert received(catalog(f"[*]\n{earlier}", later)["a"]) == values
    assert received(catalog(f"[*]\n{earlier}\n[a]\n{later}")["a"]) == values


def test_a_section_finds_its_adapters_beside_the_file():
    found = catalog("[a]\nlora = near.gguf\n  both.gguf\nlora-scaled = near.gguf:0.5")
    near, both = (str(Path(name).absolute()) for name in ("etc/near.gguf", "both.gguf"))
    assert received(found["a"]) == {"lora": [near, both], "lora_scaled": [f"{near}:0.5"]}
    for text in "lora = runs/gone", "lora-scaled = near.gguf":
        with pytest.raises(InputError, match=r"\[a\]: lora"):
            catalog(f"[a]\n{text}")


def test_the_command_line_reaches_a_child_unchanged():
    flags = ["--stop", "-x", "--stop", "a b", "--no-fit", "--strict", "-ngl", "-1", "-ts", "3,1"]
    flags += ["--logit-bias", "5=-inf", "--json-schema", '{"type": "null"}', "--reasoning", "off"]
    flags += ["--slot-save-path", "etc", "--chat-template-file", "both.gguf"]
    assert received(catalog("", *flags)["a"]) == received(Entry("", flags))


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("--ctx-size=64", {"context": 64}),
        ("LLAMA_ARG_CTX_SIZE = 64", {"context": 64}),
        ("LLAMA_ARG_N_PARALLEL = 2", {"sequences": 2}),
        ("top_k = 3  ; few", {"top_k": 3}),
        ("no-fit = true", {"fit": False}),
        ("no-fit = false", {}),
        ("strict = Yes", {"strict": True}),
        ("jinja = false", {}),
        ("reasoning-budget-message = 100% a=b: #1", {"reasoning_budget_message": "100% a=b:"}),
        ('reasoning-budget-message = " #1;" # why', {"reasoning_budget_message": " #1;"}),
        ('grammar = "a" | "b"', {"grammar": '"a" | "b"'}),
        ("stop =\n  one\n  '###'", {"stop": ["one", "###"]}),
    ],
)
def test_ways_to_write_a_flag(line, values):
    assert received(catalog(f"[a]\n{line}")["a"]) == values


def test_a_file_for_llama_server_that_was_saved_on_windows(capsys):
    text = """\ufeffversion = 1

; For every model
[*]
n-gpu-layers = 8
flash-attn = on
port = 9000

[owner/repo:Q8_0]
jinja = true
load-on-startup = true
stop-timeout = 3

[short]  # Not [its] own name
hf = owner/Repo-1.5B-GGUF
"""
    found = catalog(text.replace("\n", "\r\n"))
    flags = "--gpu-layers=8", "--flash-attn=on"
    assert found["owner/repo:Q8_0"] == Entry("owner/repo:Q8_0", (*flags, "--jinja"), True, 3)
    assert found["short"] == Entry("owner/Repo-1.5B-GGUF", flags)
    assert "[*]: port is skipped" in capsys.readouterr().err


def test_a_path_is_sought_in_the_working_directory_and_then_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "models"))
    found = catalog("[x]\nm = both.gguf\nmd = near.gguf\n[y]\nm = ./near.gguf\n[z]\nm = ~/a.gguf")
    sources = [Path(found[name].source).relative_to(tmp_path).as_posix() for name in "xyz"]
    assert sources == ["both.gguf", "etc/near.gguf", "models/a.gguf"]
    assert received(found["x"]) == {"draft": str(tmp_path / "etc/near.gguf")}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[a]\ncolour = red", "[a]: colour is not a flag"),
        ("[a]\nno-temp = 1", "[a]: no-temp is not a flag"),
        ("[a]\nc = many", "[a]: Invalid value for '--context'"),
        ("[*]\ntop-p = 7\n[a]\nc = 8", "[*]: top_p"),
        ("[*]\nc = 8\n[b]\nkv-type = q1", "[b]: kv_type"),
        ("[a]\nstrict = perhaps", "[a]: strict takes true or false"),
        ("[a]\nstop-timeout = -1", "[a]: Invalid value for '--stop-timeout'"),
        ("[a]\nstop = ###", "[a]: stop has no value"),
        ("[a]\nc = 8\n  temp = 1", "'temp = 1' is indented"),
        ("[a]\nc = 8\nctx-size = 9", "[a]: ctx-size sets --context a second time"),
        ("[a]\nc = 8\nc = 9", "[line 3]: option 'c' in section 'a' already exists"),
        ("[*]\napi-key = x", "[*]: api-key is the router's own flag"),
        ("[*]\nm = both.gguf", "[*]: model belongs"),
        ("[typo]\nc = 8", "[typo]: --models-dir has no model of that name"),
        ("[x]\nm = models/lost.gguf", "[x]: m names models/lost.gguf, which does not exist"),
        ("version = 1\nc = 8", "line 2: 'c = 8' is in no section"),
        ("[a]\njinja", "[line 2]: 'jinja"),
        ("[a]\nstop = \udcff", "as UTF-8 text"),
    ],
)
def test_a_fault_is_named_with_its_place(text, words):
    with pytest.raises(InputError, match=f"presets.ini.*{re.escape(words)}"):
        catalog(text)


def test_faults_that_are_not_the_files():
    Path("empty").mkdir()
    with pytest.raises(InputError, match=r"^kv_type"):
        catalog("[a]\nc = 8", "--kv-type", "q1")
    with pytest.raises(InputError, match="--alias names one model"):
        catalog("", "--alias", "x")
    with pytest.raises(InputError, match="takes a folder"):
        catalog("", folder="both.gguf")
    with pytest.raises(InputError, match="no model in empty"):
        catalog("", folder="empty")
    with pytest.raises(InputError, match="2 models have load-on-startup"):
        routes(catalog("[*]\nload-on-startup = true"), most=1, autoload=True)
