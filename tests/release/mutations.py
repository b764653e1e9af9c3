"""Damages a stored file, or a reply: python -m tests.release.mutations KIND COUNT [SEED]

Each must end in a result or a FerruleError, within the caps. It is a process of its own, so that
its peak memory is theirs, and a crash names the copy.
"""

import contextlib
import functools
import io
import json
import random
import re
import struct
import sys
import tempfile
import time
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np

from ferrule import FerruleError, runtime
from ferrule.weights.checkpoint import digest_of
from ferrule.weights.gguf_file import open_gguf
from ferrule.weights.gguf_writer import write_weights
from tests.release.samples import ADAPTER, MODEL, STATES, STORED, answer, finetune, loaded
from tests.text.families import FAMILIES
from tests.text.test_parsing import CALLS, TOOLS, in_chunks, reply_text

MOST_SECONDS, MOST_GROWTH = 5, 256 << 20
_NUMBERS = 0, 1, 2, 3, 31, 33, 255, 1 << 16, (1 << 24) - 1, (1 << 31) - 1, 1 << 31, (1 << 32) - 1
_VALUES = None, True, -1, 0, 1 << 40, 10**30, 0.5, float("nan"), "", "x", [], [[]], [-1], {}
_TEXTS = "[" * 5000, '{"a":' * 2000, "9" * 5000, "1e999", "NaN", '"\\ud800"', "\\", "\0"


def changed_bytes(data, draw, places):
    """`places` are where the structure is, which a blind choice would seldom hit."""
    data = bytearray(data)
    for _ in range(draw.choice([1, 1, 2, 4])):
        at = draw.choice(places) if draw.random() < 0.9 else draw.randrange(len(data) or 1)
        match draw.randrange(8):
            case 0:
                del data[at : at + draw.choice([1, 4, len(data)])]
            case 1:
                data[at:at] = draw.randbytes(draw.choice([1, 4, 8]))
            case 2 | 3:
                data[at : at + 1] = draw.randbytes(1)
            case _:
                data[at : at + 4] = struct.pack("<I", draw.choice(_NUMBERS))
    return bytes(data)


def changed_json(value, draw):
    if not (isinstance(value, dict | list) and value) or draw.random() < 0.1:
        return draw.choice(_VALUES)
    key, value = (
        draw.choice([*value] if isinstance(value, dict) else range(len(value))),
        value.copy(),
    )
    if draw.random() < 0.15:
        del value[key]
    else:
        value[key] = changed_json(value[key], draw)
    return value


@functools.cache
def structure(path):
    """Just after each key and tensor's name, where its type, sizes and value are."""
    reader = gguf.GGUFReader(path)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors)]
    starts = [field.offset + 8 + len(field.name) for field in fields]
    return [start + 4 * word for start in [4, *starts] for word in range(-1, 8)]


def changed_gguf(path, draw):
    """Some have only their weights damaged, so that those reach the kernels."""
    data = path.read_bytes()
    if draw.random() < 0.2:
        size = draw.choice([4, len(data) // 16])
        start = draw.randrange(len(data) * 3 // 4, len(data) - size)
        return data[:start] + draw.randbytes(size) + data[start + size :]
    return changed_bytes(data, draw, structure(path))


def changed_zip(path, draw):
    """Mostly with sound checksums, or the damage would get no further than those."""
    if draw.random() < 0.3:
        data = path.read_bytes()
        return changed_bytes(data, draw, range(data.index(b"PK\1\2"), len(data)))
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    if draw.random() < 0.8:
        members["state.json"] = json.dumps(changed_json(json.loads(members["state.json"]), draw))
    else:
        name = draw.choice([*members])
        members[name] = changed_bytes(members[name], draw, range(len(members[name])))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


def write_changed_checkpoint(source, path, draw):
    """Likewise mostly with a sound digest."""
    if draw.random() < 0.3:
        return path.write_bytes(changed_gguf(source, draw))
    opened = open_gguf(source)
    run, state = opened.metadata["checkpoint.run"], dict(opened.tensors)
    if draw.random() < 0.6:
        run = json.dumps(changed_json(json.loads(run), draw))
    else:
        one, other = state.pop(draw.choice([*state])), draw.choice([*state.values()])
        noise = np.frombuffer(draw.randbytes(one.nbytes), np.uint8)
        changes = replace(other, name=one.name), replace(one, storage=noise, offset=0), other
        changed = draw.choice(changes)
        state[changed.name] = changed
    seal = {"checkpoint.run": run, "checkpoint.sha256": digest_of(run, state)}
    write_weights(path, {**opened.metadata, **seal}, state.values())


def model(path, draw):
    path.write_bytes(changed_gguf(MODEL, draw))
    with runtime.load(path, "cpu", threads=2) as opened:
        answer(opened, "Hi")


def adapter(path, draw):
    path.write_bytes(changed_gguf(ADAPTER, draw))
    with loaded(lora=path, threads=2) as opened:
        answer(opened, "Hi")


def state(path, draw):
    name = draw.choice([*STATES])
    path.write_bytes(changed_zip(STORED / f"{name}.zip", draw))
    with loaded(**STATES[name][0], threads=2) as opened:
        opened.generate(opened.restore_state(path), max_tokens=2)


def checkpoint(path, draw):
    source = STORED / "checkpoint-1-adamw_q8_0.checkpoint"
    write_changed_checkpoint(source, path.with_suffix(".checkpoint"), draw)
    finetune(path, "adamw_q8_0", 4, resume=True, threads=2)


def reply(path, draw):
    """A turn with tool calls, in each family's syntax, that arrives in pieces of any length."""
    name = draw.choice([*FAMILIES])
    text = reply_text(name, "", CALLS[:1] if name in ("llama", "harmony") else CALLS)
    for _ in range(draw.choice([1, 2, 4])):
        at, other = sorted(draw.choices(range(len(text) + 1), k=2))
        stutter = text[at : at + draw.choice([1, 2, 12])] * draw.choice([2, 3000])
        inserted = draw.choice(["", stutter, text[other:], draw.choice(_TEXTS)])
        text = text[:at] + inserted + text[draw.choice([at, other]) :]
    size = draw.choice([1, 5, 1000])
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    in_chunks(name, pieces, tools=TOOLS)(range(len(pieces)))


KINDS = {each.__name__: each for each in (model, adapter, state, checkpoint, reply)}


def peak():
    """Not ru_maxrss, which starts at the parent's peak, and would hide any growth below that."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10


def main(kind, count, first="0", slack=1):
    """`slack` multiplies the caps, for a sanitizer."""
    warnings.simplefilter("ignore")
    with loaded() as sound:
        answer(sound, "Hi")
    usual, opened = peak(), 0
    with tempfile.TemporaryDirectory() as scratch:
        for seed in range(int(first), int(first) + int(count)):
            print("seed", seed, flush=True)
            started = time.process_time()
            with contextlib.suppress(FerruleError):
                KINDS[kind](Path(scratch, f"{seed}.gguf"), random.Random(seed))
                opened += 1
            assert time.process_time() - started < slack * MOST_SECONDS
            assert peak() - usual < slack * MOST_GROWTH
    print(opened)


if __name__ == "__main__":
    main(*sys.argv[1:])
