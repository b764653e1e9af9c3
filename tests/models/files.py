"""Edits a saved model: its config, its safetensors, or the GGUF that it makes."""

import json

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

from ferrule.weights import open_checkpoint
from tests.weights.builders import write_json


def change_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    write_json(folder / "config.json", {key: config[key] for key in config.keys() - set(without)})


def read_tensors(folder):
    return load_file(folder / "model.safetensors")


def write_tensors(folder, tensors):
    whole = {name: np.ascontiguousarray(values) for name, values in tensors.items()}
    save_file(whole, folder / "model.safetensors")


def write_gguf(source, change=lambda tensors: tensors, without=None, added=()):
    """In float32 and with no vocabulary. `change` takes and gives the tensors by name,
    `without` is a key to leave out, and `added` has more of them."""
    checkpoint = open_checkpoint(source)
    path = source / "model.gguf" if source.is_dir() else source.with_name("float32.gguf")
    architecture = checkpoint.metadata["general.architecture"]
    writer = gguf.GGUFWriter(path, architecture)
    more = {f"{architecture}.{key}": value for key, value in dict(added).items()}
    for key, value in {**checkpoint.metadata, **more}.items():
        if key.startswith(f"{architecture}.") and key != f"{architecture}.{without}":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    finish(writer, change({name: weight.values() for name, weight in checkpoint.tensors.items()}))
    return path


def finish(writer, tensors):
    for name, values in tensors.items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def fusing(target, *parts):
    """A `change` that joins the rows of these tensors, in each block that has them."""

    def change(tensors):
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            halves = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], target)] = np.concatenate(halves)
        return tensors

    return change
