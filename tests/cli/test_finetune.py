import contextlib
import os
import pty
import re
import signal
import subprocess
import sys
import time
from dataclasses import fields

import pytest

from ferrule import train
from ferrule.engine.options import LoadOptions
from ferrule.train.options import LOAD_OPTIONS, TrainingOptions, split_options
from tests.models.tiny import write_llama
from tests.train.samples import PAIRS, write_lines, written

STEPS = 5


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finetune")
    model = write_llama(folder / "tiny.gguf", ("q8_0",), layers=1)
    data = write_lines(folder / "data.jsonl", PAIRS)
    flags = f"--backend cpu --threads 1 --steps {STEPS} --batch-size 2 --val-split 0.2"
    return ["finetune", model, data, *flags.split(), "--optimizer", "adamw_q8_0"]


def unbroken(command, beside, steps):
    (out := beside.parent / "unbroken" / beside.name).parent.mkdir()
    options = {"steps": steps, "batch_size": 2, "val_split": 0.2, "optimizer": "adamw_q8_0"}
    train.finetune(*command[1:3], out, "cpu", threads=1, **options)
    return written(out)


def test_help_lists_every_option(ferrule):
    words = ferrule("finetune", "--help").out.split()
    for name in (*(field.name for field in fields(TrainingOptions)), *LOAD_OPTIONS):
        assert "--" + name.replace("_", "-") in words


def test_flags_reach_the_library_and_the_defaults_are_its_own(ferrule, monkeypatch):
    given = []

    def record(model, data, out, backend, **options):
        given.append(split_options(options))
        sys.exit(0)

    monkeypatch.setattr(train, "finetune", record)
    ferrule("finetune", "m", "d", "--out", "o")
    ferrule("finetune", "m", "d", "--out", "o", "--targets", "attn_q, ffn", "--betas", "0.5,0.6")
    assert given[0] == (TrainingOptions(), LoadOptions(progress=True))
    assert given[1][0] == TrainingOptions(targets=["attn_q", "ffn"], betas=(0.5, 0.6))


def test_progress_is_plain_lines_away_from_a_terminal(ferrule, command, tmp_path):
    outcome = ferrule(*command, "--out", out := tmp_path / "a.gguf")
    assert outcome.status == 0
    assert re.fullmatch(rf"{out}: loss [\d.]+ to [\d.]+ at step {STEPS}, valid.*\n", outcome.out)
    assert re.search(rf"^step 1/{STEPS}  loss [\d.]+  [\d,]+ tokens/s  .* left$", outcome.err, re.M)
    assert not {"\x1b", "\r"} & set(outcome.err)
    assert written(out) == unbroken(command, out, STEPS)


def test_errors_and_warnings_are_one_line_each(ferrule, command, tmp_path):
    data = write_lines(tmp_path / "data.jsonl", [PAIRS[0] | {"id": 1}, {"text": 4}])
    start = *command[:2], data, "--out", tmp_path / "a.gguf", "--steps", 1, "--no-progress"
    assert ferrule(*start).failed_with("data.jsonl, line 2: ")
    assert ferrule(*start, "--betas", "a").failed_with("--betas takes two numbers")
    write_lines(data, [PAIRS[0] | {"id": 1}])
    outcome = ferrule(*start, "--backend", "cpu")
    assert outcome.err == "warning: These keys of the data are not trained on: 'id'.\n"


def started(command, out, *flags, **streams):
    arguments = [sys.executable, "-m", "ferrule", *command, "--out", out, *flags]
    return subprocess.Popen(list(map(str, arguments)), **streams)


@pytest.mark.parametrize(
    ("number", "status"),
    [
        (signal.SIGKILL, -signal.SIGKILL),
        (signal.SIGINT, 130),
        pytest.param(signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_process_that_is_stopped_resumes(ferrule, command, tmp_path, number, status):
    out, log, killed = tmp_path / "a.gguf", tmp_path / "a.loss.csv", number == signal.SIGKILL
    # It is given no end in sight, so that it cannot finish before the signal comes.
    flags = "--steps", 10**6, "--save-every", 4 * killed
    with started(command, out, *flags, stderr=subprocess.PIPE, text=True) as process:
        try:
            while process.poll() is None and (not log.exists() or log.read_text().count("\n") < 8):
                time.sleep(0.002)
            process.send_signal(number)
            _, err = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, out.exists()) == (status, False)
    assert "Traceback" not in err
    assert killed or "Stopped after step" in err
    assert ferrule(*command, "--out", out).failed_with("Go on with resume")
    steps = log.read_text().count("\n") + 3
    assert "Resuming after" in ferrule(*command, "--out", out, "--steps", steps, "--resume").err
    assert written(out) == unbroken(command, out, steps)


@pytest.mark.slow
def test_a_terminal_gets_a_bar(command, tmp_path):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "80", "PYTHONUTF8": "1"}
    with started(command, tmp_path / "a.gguf", stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # That is how a terminal's other end closes.
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(rf"━.*step {STEPS}/{STEPS}  loss .* tokens/s  0:00:00 left", shown.decode())


def test_other_commands_do_not_import_the_trainer():
    code = "import sys, ferrule.cli.app; sys.exit('ferrule.train.launch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
