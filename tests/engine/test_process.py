"""Signals, forks, exits and leaks, each in a process of its own."""

import subprocess
import sys
import textwrap

import pytest

from tests.models.tiny import write_llama

PRELUDE = """
import gc, os, signal, sys, threading, time
from pathlib import Path
from ferrule import FerruleError, runtime

path = sys.argv[1]
LONG = [1] * 60000

def load(**options):
    return runtime.load(path, "cpu", threads=2, context=65536, **options)

def answer(model):
    return model.generate("Hi", max_tokens=4, seed=0, ignore_eos=True).tokens

def in_background(function):
    threading.Thread(target=function, daemon=True).start()
    time.sleep(0.3)
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a script, which must succeed and print nothing."""
    path = write_llama(tmp_path_factory.mktemp("process") / "m.gguf", layers=4, width=512)

    def run(script):
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script), path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60)
        assert (done.stderr, done.stdout, done.returncode) == ("", "", 0), done.stderr

    return run


def test_ctrl_c_in_a_long_prefill(run):
    run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model = load(prefill_chunk=8192)
        before, sent = answer(model), []

        def interrupt():
            sent.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)

        threading.Timer(0.5, interrupt).start()
        try:
            model.generate(LONG)
            sys.exit("not interrupted")
        except KeyboardInterrupt:
            assert time.monotonic() - sent[0] < 1
        assert answer(model) == before
        model._engine.seats.give_back()
        assert not model._engine.seats.caches[0].keys[0].held
    """)


@pytest.mark.parametrize("ending", ["model.close(); kept.append(model)", "del model"])
def test_resources_come_back_at_once(run, ending):
    run(f"""
        def usage():
            threads, files = (len(os.listdir(f"/proc/self/{{name}}")) for name in ("task", "fd"))
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            mapped = path in Path("/proc/self/maps").read_text()
            return (threads, files, mapped), pages * os.sysconf("SC_PAGESIZE")

        with load() as model:
            answer(model)
        gc.collect()
        gc.disable()
        (handles, memory), kept = usage(), []
        for _ in range(4):
            model = load()
            answer(model)
            assert usage()[1] > memory + os.path.getsize(path) * 0.8
            {ending}
            time.sleep(0.05)  # A thread is listed for a moment after it is joined.
            assert usage()[0] == handles, (usage(), handles)
            assert usage()[1] < memory + os.path.getsize(path) * 0.5, (usage(), memory)
    """)


@pytest.mark.parametrize("busy", [False, True])
def test_a_forked_child(run, busy):
    run(f"""
        import warnings
        warnings.filterwarnings("ignore", ".*multi-threaded")
        model = load()
        before = answer(model)

        def work():
            try:
                model.generate(LONG)
            except FerruleError as error:
                assert "closed" in str(error)

        worker = threading.Thread(target=work)
        if {busy}:
            worker.start()
            time.sleep(0.3)
        if not (child := os.fork()):
            signal.alarm(30)
            try:
                answer(model)
                sys.exit("the parent's model ran")
            except FerruleError as error:
                assert "fork" in str(error)
            model.close()
            del model
            gc.collect()
            assert answer(load()) == before
            sys.exit()
        if not {busy}:
            assert answer(model) == before
        model.close()
        assert os.waitpid(child, 0)[1] == 0
    """)


@pytest.mark.parametrize(
    "activity",
    [
        "answer(model)",
        "stream = model.generate('Hi', stream=True); next(stream)",
        "in_background(lambda: model.generate(LONG))",
        "in_background(lambda: model.generate('Hi', ignore_eos=True))",
    ],
)
def test_exit_with_a_model_open(run, activity):
    run(f"""
        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.3)  # Lets a daemon thread wake in a half-finalized interpreter.

        sys.modules["slow_exit"] = SlowExit()
        model = load()
        {activity}
    """)
