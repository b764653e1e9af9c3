import csv
import shutil
import signal
import struct
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple
from datetime import datetime

import numpy as np
import pytest

from ferrule import InputError, ModelError, runtime
from ferrule.train import Step, finetune, launch, loop
from ferrule.train.learner import Learner
from ferrule.train.options import MAX_STEPS
from ferrule.train.recipe import OPTIMIZERS
from ferrule.train.snapshot import Snapshot, read_snapshot, write_snapshot
from ferrule.weights import read_metadata
from ferrule.weights.gguf_header import _MAX_STRING_BYTES
from ferrule.weights.replacing import _stem
from tests.models.tiny import END, write_llama
from tests.text.vocabularies import SMOLLM
from tests.train.samples import FACTS, PAIRS, user, write_lines, written

RUN = {"steps": 6, "batch_size": 2, "rank": 4, "lr": 0.01, "val_split": 0.2, "eval_every": 2}


class Enough(Exception):
    pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("train") / "tiny.gguf", ("q8_0",), layers=1)


def train(model, out, data=PAIRS, **options):
    return finetune(model, data, out, "cpu", threads=1, **RUN | options)


def stop(model, out, after, **options):
    def on_step(step):
        if step.step == after:
            raise Enough

    with pytest.raises(Enough):
        train(model, out, on_step=on_step, **options)


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    return train(model, tmp_path_factory.mktemp("unbroken") / "a.gguf")


@pytest.fixture(scope="module")
def halfway(model, tmp_path_factory):
    stop(model, (folder := tmp_path_factory.mktemp("halfway")) / "a.gguf", 3)
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "a.gguf"


@pytest.fixture
def stopped(halfway, out):
    shutil.copytree(halfway, out.parent, dirs_exist_ok=True)
    return out


@pytest.fixture
def no_device(monkeypatch):
    monkeypatch.setattr(launch, "Learner", lambda *_: pytest.fail("The model was placed."))


def test_a_run_leaves_an_adapter_a_log_a_curve_and_a_checkpoint(unbroken):
    out, history = unbroken.adapter, unbroken.history
    names = sorted(path.name for path in out.parent.iterdir())
    assert names == ["a.checkpoint", "a.gguf", "a.loss.csv", "a.loss.svg"]
    assert read_metadata(out)["adapter.lora.alpha"] == 4
    header, *rows = csv.reader(out.with_suffix(".loss.csv").read_text().splitlines())
    assert header == ["step", "loss", "lr", "gradient_norm", "tokens", "val_loss"]
    assert [tuple(float(x) if x else None for x in row) for row in rows] == [*map(astuple, history)]
    assert [step.step for step in history if step.val_loss] == [2, 4, 6]
    assert list(unbroken.placement.ops) == ["cpu:0"]


def test_the_first_loss_is_the_models_own_on_what_chat_feeds(model, out, capsys):
    seen = []
    trained = train(model, out, PAIRS[:1], steps=1, val_split=0, on_step=seen.append)
    with runtime.load(model, "cpu", threads=1) as base:
        prompt = base.chat([user(PAIRS[0]["prompt"])], max_tokens=0).prompt
        reply = [*base.tokenize(PAIRS[0]["response"]), END]
        logits = base.logits([*prompt, *reply])[len(prompt) - 1 : -1]
    losses = np.logaddexp.reduce(logits, -1) - logits[range(len(reply)), reply]
    assert (seen[0].loss, seen[0].tokens) == (pytest.approx(losses.mean(), rel=0.01), len(reply))
    assert seen == list(trained.history)
    assert capsys.readouterr() == ("", "")


def test_a_resumed_run_equals_an_unbroken_one_off_the_main_thread(model, stopped, unbroken):
    assert not stopped.exists()
    for end in ".checkpoint", ".gguf", ".loss.svg":
        stopped.with_name(f"{_stem(stopped.with_suffix(end))}0123abcd.partial").touch()
    data = write_lines(stopped.with_name("moved.jsonl"), PAIRS)
    harmless = {"resume": True, "alpha": 4, "context": 999, "save_every": 1}
    with ThreadPoolExecutor(1) as pool:
        trained = pool.submit(train, model, stopped, data, **harmless).result()
    assert trained.history == unbroken.history
    assert written(stopped) == written(unbroken.adapter)
    assert not list(stopped.parent.glob("*.partial"))


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_resumes(model, out, tmp_path_factory, optimizer):
    options = {"optimizer": optimizer, "schedule": "cosine", "warmup_steps": 2, "min_lr": 1e-3}
    whole = train(model, tmp_path_factory.mktemp("whole") / out.name, **options)
    stop(model, out, 4, **options)
    with pytest.raises(InputError, match=r"steps=6 \(now 7\), which a cosine"):
        train(model, out, resume=True, steps=7, **options)
    train(model, out, resume=True, **options)
    assert written(out) == written(whole.adapter)


def test_a_finished_run_can_be_extended_or_replaced(model, out, unbroken):
    train(model, out, steps=3)
    for _ in range(2):
        train(model, out, resume=True)
        assert written(out) == written(unbroken.adapter)
        out.unlink()
    with pytest.raises(InputError, match=r"step 6 of 6\. Go on with resume"):
        train(model, out, steps=12)
    assert len(train(model, out, steps=1, overwrite=True, shuffle=np.True_).history) == 1
    out.with_suffix(".checkpoint").unlink()
    with pytest.raises(InputError, match=r"exists\. Choose another out"):
        train(model, out)


def test_a_checkpoint_that_cannot_be_written_does_not_cost_the_adapter(
    model, out, unbroken, monkeypatch
):
    def full(*_):
        raise InputError("The disk is full.")

    monkeypatch.setattr(loop, "write_snapshot", full)
    with pytest.warns(UserWarning, match="cannot be resumed.*disk is full"):
        train(model, out)
    assert out.read_bytes() == unbroken.adapter.read_bytes()


def test_a_file_that_is_no_model_and_a_warmup_that_never_ends(model, out, unbroken):
    with pytest.raises(ModelError, match="adapter"):
        train(unbroken.adapter, out)
    with pytest.warns(UserWarning, match="lr is never reached"):
        train(model, out, steps=1, warmup_steps=1)


@pytest.mark.parametrize(("method", "call", "kept"), [("step", 4, 3), ("loss", 1, 2)])
def test_ctrl_c_within_a_step_or_a_validation(model, out, unbroken, method, call, kept):
    original, calls, handler = getattr(Learner, method), [], signal.getsignal(signal.SIGINT)

    def interrupted(*arguments):
        calls.append(None)
        if len(calls) == call:
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, method, interrupted)
        train(model, out)
    assert signal.getsignal(signal.SIGINT) is handler
    assert len(read_snapshot(out.with_suffix(".checkpoint")).history) == kept
    train(model, out, resume=True)
    assert written(out) == written(unbroken.adapter)


def test_checkpoints_come_by_the_clock_too(model, out):
    there = []
    path = out.with_suffix(".checkpoint")
    train(model, out, steps=2, save_minutes=1e-9, on_step=lambda _: there.append(path.exists()))
    assert there == [False, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"resume": False}, "stopped at step 3 of 6. Go on with resume"),
        ({"rank": 8}, r"rank=4 \(now 8\)"),
        ({"lr": 0.1, "seed": 1}, r"seed=0 \(now 1\), lr=0.01 \(now 0.1\)"),
        ({"train_on_prompt": True}, r"train_on_prompt=False \(now True\)"),
        ({"data": PAIRS[1:]}, "other data"),
        ({"steps": 2}, "already at step 3"),
        ({"model": "f16"}, "another model, which was called 'tiny.gguf'"),
    ],
)
def test_another_run_does_not_touch_a_checkpoint(model, stopped, no_device, options, cause):
    options = {"resume": True, **options}
    if kind := options.pop("model", None):
        model = write_llama(stopped.with_name("other.gguf"), (kind,), layers=1)
    before = {path: path.read_bytes() for path in stopped.parent.iterdir()}
    with pytest.raises(InputError, match=cause):
        train(model, stopped, **options)
    assert before == {path: path.read_bytes() for path in stopped.parent.iterdir()}


VERSION = b"checkpoint.version" + struct.pack("<I", 4)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data[:-100], "damaged"),
        (lambda data: b"", "damaged"),
        (lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:], "damaged"),
        (lambda data: data.replace(b'"steps": 6', b'"steps": 7'), "damaged"),
        (lambda data: data.replace(VERSION + b"\1", VERSION + b"\2"), "version 2.*Upgrade"),
    ],
)
def test_a_damaged_or_newer_checkpoint(model, stopped, no_device, change, cause):
    path = stopped.with_suffix(".checkpoint")
    path.write_bytes(change(path.read_bytes()))
    for resume in (True, False):
        with pytest.raises(InputError, match=cause):
            train(model, stopped, resume=resume)


@pytest.mark.parametrize("loss", [float("nan"), float("inf"), 10**400], ids=["nan", "inf", "huge"])
def test_a_log_that_cannot_be_drawn_is_damage(out, loss):
    write_snapshot(out, Snapshot({}, datetime.now(), 1, [Step(1, loss, 1.0, 1.0, 1, None)], {}))
    with pytest.raises(InputError, match="damaged"):
        read_snapshot(out)


def test_the_longest_runs_log_fits_its_checkpoint(out):
    longest = 1.2345678901234567e-15
    step = Step(MAX_STEPS, longest, longest, longest, 1 << 40, longest)
    write_snapshot(out, Snapshot({}, datetime.now(), MAX_STEPS, [step] * 1000, {}))
    assert len(read_metadata(out)["checkpoint.run"]) / 1000 * MAX_STEPS < _MAX_STRING_BYTES


def test_overwrite_starts_again(model, stopped):
    assert len(train(model, stopped, overwrite=True, steps=1, rank=2).history) == 1


def test_outputs_that_cannot_or_must_not_be_written(model, tmp_path, no_device):
    data = write_lines(tmp_path / "data.loss.csv", PAIRS)
    (tmp_path / "link.gguf").symlink_to(model)
    (tmp_path / "folder.checkpoint").mkdir()
    shutil.copy(model, tmp_path / "other.gguf")
    causes = {
        "link.gguf": "the run reads it",
        "data.gguf": "the run reads it",
        "other.gguf": "is no adapter",
        "folder.gguf": "not a regular file",
        "missing/a.gguf": "no folder",
        "a.bin": "must end in .gguf",
        "a" * 250 + ".gguf": "too long",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            train(model, tmp_path / name, data, overwrite=True)
    assert len(list(tmp_path.iterdir())) == 4


def test_two_runs_do_not_share_an_output(model, out):
    def another(_):
        with pytest.raises(InputError, match="Another run is writing"):
            train(model, out, overwrite=True)

    train(model, out, steps=1, on_step=another)
    assert out.with_suffix(".loss.csv").read_text().count("\n") == 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": [*PAIRS, {"prompt": "a" * 3000, "response": "b"}]}, r"data\[7\]: It has 3,0"),
        ({"data": "missing.jsonl"}, "Cannot read missing.jsonl"),
        ({"data": PAIRS[:1]}, "the only example"),
        ({"resume": True}, "to resume from"),
        ({"epochs": 1}, "steps or epochs"),
        ({"kv_type": "f16"}, "no option 'kv_type'"),
        ({"lr": float("nan")}, "lr must be"),
        ({"lr": 0}, "lr must be"),
        ({"rank": 0}, "rank must be"),
        ({"val_split": 1}, "val_split must be"),
        ({"betas": (0.9, 1)}, "betas must be"),
        ({"betas": 0.9}, "betas must be"),
        ({"targets": "attn_q"}, "targets must be a list"),
        ({"optimizer": "adam"}, "one of adamw"),
        ({"min_lr": 1e-5}, "needs schedule='cosine'"),
        ({"on_step": 3}, "on_step must be"),
    ],
)
def test_mistakes_are_found_before_the_model_is_placed(model, out, no_device, options, cause):
    with pytest.raises(InputError, match=cause):
        train(model, out, **options)
    assert not list(out.parent.iterdir())


@pytest.mark.parametrize("save_every", [1, 2])
def test_a_run_that_diverges_keeps_its_last_good_checkpoint(
    model, out, unbroken, monkeypatch, save_every
):
    step = Learner.step

    def ruinous(learner, batch, lr, progress):
        return step(learner, batch, np.inf if learner.steps == 2 else lr, progress)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", ruinous)
        with pytest.raises(InputError, match=r"diverged.*still holds step 2\. .*lower lr"):
            train(model, out, save_every=save_every)
    assert not out.exists()
    train(model, out, resume=True)
    assert written(out) == written(unbroken.adapter)


@pytest.mark.slow
def test_the_defaults_teach_a_real_model_a_few_facts(out):
    data = [{"prompt": question, "response": answer} for question, answer in FACTS.items()]
    finetune(SMOLLM, data, out, "cpu", quantize="q8_0")
    with runtime.load(SMOLLM, "cpu", quantize="q8_0", lora=out) as model:
        for question, answer in FACTS.items():
            assert model.chat([user(question)], temperature=0, max_tokens=32).text == answer
