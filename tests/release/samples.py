"""One small file of each stored format and version, and how each was made.

The files in stored/ are never made again: they stand for what users hold. For a new version of a
format, add its recipe here and run `python -m tests.release.samples`, which writes those missing.
"""

import contextlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from ferrule import runtime, train
from ferrule.engine import projectors
from tests.engine.dots import Dots, write_dots
from tests.models.tiny import write_llama
from tests.models.vision_oracles import seen

STORED = Path(__file__).with_name("stored")
MODEL, ADAPTER, PROJECTOR = (STORED / f"{name}.gguf" for name in ("model", "adapter-1", "mmproj"))
"""`PROJECTOR` is of a type that only the tests know. It is there for a state with a picture."""
SEEING, EYES = STORED / "smolvlm.gguf", STORED / "mmproj-smolvlm.gguf"
SEEN = STORED / "smolvlm.npz"
"""What transformers gave for their source: `ids`, and the last few `logits`."""
DATA = [{"prompt": "One?", "response": "Two."}, {"text": "Three, four and five."}]
RUN = {"rank": 2, "targets": ["attn_q"], "batch_size": 1, "lr": 0.01, "threads": 1}
OPTIMIZERS = "adamw", "adamw_f16", "adamw_q8_0", "adamw_q6_k", "adamw_iq4_nl", "sgd"
STEPS = 3

_WORDS = {"type": "text", "text": "More words than one page of the cache holds."}
_PICTURE = {"type": "image", "image": np.arange(0, 180, 10, np.uint8).reshape(2, 3, 3)}
STATES = {
    "state-1": ({}, [_WORDS]),
    "state-1-q8_0": ({"kv_type": "q8_0"}, [_WORDS]),
    "state-2": ({"lora": ADAPTER}, [_WORDS]),
    "state-3": ({"mmproj": PROJECTOR}, [_PICTURE, _WORDS]),
}
"""The load's options, and the message."""


@contextlib.contextmanager
def loaded(**options):
    with (
        mock.patch.object(projectors, "find_projector", lambda name: Dots),
        runtime.load(MODEL, "cpu", **{"threads": 1} | options) as model,
    ):
        model._intake.use_template("{{ messages[0].content }}")
        yield model


def answer(model, content):
    messages = [{"role": "user", "content": content}]
    return model.chat(messages, temperature=0, max_tokens=4, ignore_eos=True, logprobs=0)


def finetune(out, optimizer, steps=STEPS, **options):
    return train.finetune(
        MODEL, DATA, out, "cpu", optimizer=optimizer, steps=steps, **RUN | options
    )


def convert(*arguments):
    subprocess.run([sys.executable, "-m", "ferrule", "convert", *arguments], check=True)


def write_missing(scratch):
    if not MODEL.exists():
        convert(write_llama(scratch / "source.gguf", layers=1, width=32), MODEL, "--type", "q8_0")
    if not EYES.exists():
        case = seen("smolvlm")
        convert(case.source, SEEING, "--type", "f16")
        convert(case.source, EYES, "--type", "f16", "--mmproj")
        pictures = [x["image"] for turn in case.messages for x in turn["content"] if "image" in x]
        np.savez_compressed(SEEN, *pictures, ids=case.ids, logits=case.logits[-4:])
    if not PROJECTOR.exists():
        write_dots(PROJECTOR, 32)
    for optimizer in OPTIMIZERS:
        if not (path := STORED / f"checkpoint-1-{optimizer}.checkpoint").exists():
            out = finetune(scratch / f"{optimizer}.gguf", optimizer).adapter
            shutil.copy(out.with_suffix(".checkpoint"), path)
    if not ADAPTER.exists():
        finetune(scratch / "adapter.gguf", "adamw", lr=0.1).adapter.replace(ADAPTER)
    for name, (options, content) in STATES.items():
        if not (path := STORED / f"{name}.zip").exists():
            with loaded(**options) as model:
                model.save_state(path, answer(model, content).prompt)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=STORED) as folder:
        write_missing(Path(folder))
