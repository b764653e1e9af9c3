import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from ferrule import runtime
from tests.cli.models import TOKENS

GREEDY = ("--temperature", "0", "--max-tokens", "12", "--ignore-eos")
ENDLESS = ("--context", "1000000", "--ignore-eos")


def expected(path, *turns, system=None):
    """The library's answer to the last of the turns, which alternate from the user's."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    with runtime.load(path) as model:
        return model.chat(messages, temperature=0, max_tokens=12, ignore_eos=True).text


@contextlib.contextmanager
def started(*arguments, stdin=subprocess.PIPE):
    command = [sys.executable, "-m", "ferrule", "run", *arguments]
    with subprocess.Popen(
        command,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A test run that was started in the background passes on an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def terminal():
    keyboard, stdin = pty.openpty()
    yield lambda keys: os.write(keyboard, keys), stdin
    os.close(keyboard)
    os.close(stdin)


def test_the_answer_is_on_stdout_and_the_timings_on_stderr(ferrule, model):
    outcome = ferrule("run", model, "Hi", "--system", "Be brief.", *GREEDY)
    assert (outcome.status, outcome.out) == (0, expected(model, "Hi", system="Be brief.") + "\n")
    assert "answer: 12 tokens" in outcome.err
    assert "--max-tokens" in outcome.err


def test_raw_skips_the_template(ferrule, model):
    with runtime.load(model) as loaded:
        text = loaded.generate("Hi", temperature=0, max_tokens=12, ignore_eos=True).text
    assert ferrule("run", model, "Hi", "--raw", *GREEDY).out == text + "\n"


def test_biases_add_up_and_markup_is_plain_text(ferrule, model):
    biases = [f"--logit-bias={TOKENS.index(t)}={b}" for t, b in [("[/b]", 99), ("a", "-inf")]]
    assert ferrule("run", model, "[/i]", *biases, *GREEDY).out == "[/b]" * 12 + "\n"


def test_every_stop_string_counts(ferrule, model):
    bias = f"--logit-bias={TOKENS.index('[/b]')}=99"
    assert ferrule("run", model, "Hi", bias, "--stop", "][", "--stop", "x", *GREEDY).out == "[/b\n"


def test_no_tokens_is_an_empty_answer(ferrule, model):
    outcome = ferrule("run", model, "Hi", "--max-tokens", 0)
    assert (outcome.status, outcome.out) == (0, "\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--top-p", "2"], "top_p must be"),
        (["--kv-type", "[/b]"], "[/b]"),
        (["--backend", "abacus"], "No backend named 'abacus'"),
        (["--logit-bias", "five"], "ID=BIAS"),
        (["--logit-bias", "9999=1"], "token id 9999"),
        (["--context", "4"], "the context holds 4"),
        (["--raw", "--system", "x"], "--raw"),
    ],
)
def test_bad_flags(ferrule, model, arguments, cause):
    outcome = ferrule("run", model, "Hi", *arguments)
    assert outcome.failed_with(cause)
    assert outcome.out == ""


def test_a_missing_model(ferrule, tmp_path):
    assert ferrule("run", tmp_path / "none.gguf", "Hi").failed_with("no such file")


def test_piped_input_is_the_prompt(model):
    with started(model, *GREEDY) as process:
        out, _ = process.communicate(b"\xef\xbb\xbfone\r\ntwo\r\n", timeout=60)
    assert (process.returncode, out.decode()) == (0, expected(model, "one\ntwo") + "\n")


@pytest.mark.parametrize(("data", "cause"), [(b"\n", "no prompt"), (b"caf\xe9", "not UTF-8")])
def test_bad_piped_input(ferrule, model, tmp_path, monkeypatch, data, cause):
    (tmp_path / "input").write_bytes(data)
    with (tmp_path / "input").open() as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        assert ferrule("run", model).failed_with(cause)


def test_a_chat_keeps_its_history_and_survives_a_prompt_that_is_too_long(model, terminal):
    press, stdin = terminal
    with started(model, *GREEDY, stdin=stdin) as process:
        press(b"one\n\n" + b"x" * 300 + b"\ntwo\n\x04")
        out, err = process.communicate(timeout=60)
    first = expected(model, "one")
    assert out.decode() == f"{first}\n{expected(model, 'one', first, 'two')}\n"
    assert b"the context holds" in err
    assert process.returncode == 0


def test_ctrl_c_stops_an_answer_but_not_the_chat(model, terminal):
    press, stdin = terminal
    with started(model, *ENDLESS, stdin=stdin) as process:
        press(b"one\n\x04")
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert process.returncode == 0
    assert b"(stopped)\n> " in err


def test_ctrl_c_exits_130(model):
    with started(model, "Hi", *ENDLESS) as process:
        process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        _, err = process.communicate(timeout=60)
    assert (process.returncode, err) == (130, b"")


def test_a_closed_pipe_is_quiet(model):
    with started(model, "Hi", *ENDLESS) as process:
        process.stdout.read(1)
        process.stdout.close()
        process.wait(timeout=60)
        assert process.stderr.read() == b""


def test_a_local_file_needs_no_slow_import(model):
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "run", model, "Hi", *GREEDY]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert "numpy" in imported
    assert not imported & {"rich", "gguf", "huggingface_hub", "safetensors", "torch"}


@pytest.mark.parametrize(
    ("rest", "cause"), [("Hi >/dev/full", "No space left"), ("<&-", "There is no prompt")]
)
def test_an_unusable_stream_is_one_message(model, rest, cause):
    command = [
        "sh",
        "-c",
        f'"$@" {rest}',
        "sh",
        sys.executable,
        "-m",
        "ferrule",
        "run",
        model,
        *GREEDY,
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode and done.stderr.startswith("error: ") and cause in done.stderr
    assert "Traceback" not in done.stderr


def test_timings_never_reach_standard_output(model):
    command = ["sh", "-c", '"$@" 2>&-', "sh", sys.executable, "-m", "ferrule", "run", model, "Hi"]
    done = subprocess.run([*command, *GREEDY], capture_output=True, timeout=60)
    assert done.stdout.decode() == expected(model, "Hi") + "\n"


def test_a_schema_from_a_file_as_an_editor_saves_it(ferrule, model, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_bytes(b'\xef\xbb\xbf{\r\n"enum": ["yes", "no"]\r\n}\r\n')
    outcome = ferrule("run", model, "Hi", "--json-schema", f"@{schema}", "--max-tokens", 20)
    assert json.loads(outcome.out) in ("yes", "no")
    assert ferrule("run", model, "Hi", "--grammar", f"@{schema}x").failed_with("Cannot read")
    assert ferrule("run", model, "Hi", "--tools", "[{").failed_with("--tools takes JSON")


def test_json_has_the_whole_result(ferrule, model):
    run = "run", model, "Hi", "--max-tokens", 3, "--ignore-eos", "--logprobs", 2
    result = json.loads(ferrule(*run, "--json").out)
    assert [entry["token"] for entry in result["logprobs"]] == result["tokens"]
    assert len(result["logprobs"][2]["top"]) == 2
    assert ferrule(*run).failed_with("only with --json")


def test_a_sampling_mode_refuses_only_the_filters_that_are_given(ferrule, model):
    run = "run", model, "Hi", "--max-tokens", 1, "--advanced-sampling-mode", "no_topk"
    assert ferrule(*run).status == 0
    assert ferrule(*run, "--top-k", 40).failed_with("top_k is 40")
