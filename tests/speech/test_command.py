"""`ferrule speak`."""

import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import soundfile

from tests.cli.conftest import ferrule  # noqa: F401 (a fixture)
from tests.models.tiny import write_llama

CPU = "--backend", "cpu", "--threads", "1", "--kv-type", "f32", "--deterministic"


def test_it_writes_what_python_gives(ferrule, files, model, wav, tmp_path):  # noqa: F811
    out = tmp_path / "out.wav"
    done = ferrule("speak", files[0], "Hello.", "--out", out, "--voice", wav, "--seed", 3, *CPU)
    expected = model.speak("Hello.", voice=wav, seed=3)
    assert (done.status, done.out) == (0, f"{out}: {expected.seconds:.1f} s\n")
    samples, rate = soundfile.read(out)
    assert rate == 24_000 and np.abs(samples - expected.samples).max() < 1e-4


def test_a_failure_leaves_the_old_file(ferrule, files, tmp_path):  # noqa: F811
    (out := tmp_path / "out.wav").write_bytes(b"old")
    llama = write_llama(tmp_path / "llama.gguf")
    for arguments, cause in [
        ((files[0], " "), "nothing to say"),
        ((files[0], "Hi", "--voice", out), "cannot be read as sound"),
        ((files[0], "Hi", "--temperature", -1), "temperature must be"),
        ((llama, "Hi"), "cannot speak"),
    ]:
        assert ferrule("speak", *arguments, "-o", out, *CPU).failed_with(cause)
    assert ferrule("speak", "missing", "Hi", "-o", tmp_path / "no/a.wav").failed_with("no folder")
    assert ferrule("run", files[0], "Hi", *CPU).failed_with("is a speech model")
    assert out.read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_no_file(files, tmp_path, number):
    command = [sys.executable, "-m", "ferrule", "speak", files[0], "-o", tmp_path / "a.wav", *CPU]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(b"Hello there. " * 7000)
        process.stdin.close()
        while not any(tmp_path.iterdir()):
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(number)
    assert process.returncode == 128 + number and not any(tmp_path.iterdir())
