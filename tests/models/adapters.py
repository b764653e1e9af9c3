"""Adapters for the tiny models: PEFT's with its logits, and GGUF ones from the `gguf` package."""

import functools
import tempfile
import warnings
from pathlib import Path

import gguf
import numpy as np

from tests.models.files import finish

_SCRATCH = tempfile.TemporaryDirectory()


def random_pairs(model, names, rank=4, seed=0):
    """For these tensors of a GGUF file."""
    random, pairs = np.random.default_rng(seed), {}
    for tensor in gguf.GGUFReader(model).tensors:
        *stack, rows, columns = [1, *tensor.shape[::-1].tolist()][len(tensor.shape) > 1 :]
        if any(name in tensor.name for name in names) and tensor.name.endswith(".weight"):
            shapes = (*stack, rank, columns), (*stack, rows, rank)
            if tensor.name == "token_embd.weight":
                shapes = (rows, rank), (columns, rank)
            pairs[tensor.name] = tuple(random.normal(0, 0.1, x).astype(np.float32) for x in shapes)
    return pairs


def write_lora(path, pairs, alpha=8.0, architecture="llama", keys=(), tensors=()):
    """In `keys` and `tensors`, None removes an entry."""
    writer = gguf.GGUFWriter(path, architecture)
    metadata = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": alpha}
    for key, value in (metadata | dict(keys)).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    halves = {f"{n}.lora_{h}": x for n in pairs for h, x in zip("ab", pairs[n], strict=True)}
    finish(writer, {name: x for name, x in (halves | dict(tensors)).items() if x is not None})
    return path


def saved_peft(base, folder, **config):
    """Saves a random adapter of the folder `base`, and gives peft's logits for `IDS`."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    from tests.models.oracles import _CLEAR_MARGIN, IDS, _Margins

    config = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | config
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        oracle = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
        oracle = peft.get_peft_model(oracle, peft.LoraConfig(**config)).eval()
        for seed in range(20):
            torch.manual_seed(seed)
            for name, values in oracle.named_parameters():
                if ".lora_" in name:
                    values.normal_(0.0, 0.1)
            with _Margins() as margins:
                logits = oracle(torch.tensor([IDS]))[0][0].numpy()
            if margins.least > _CLEAR_MARGIN:
                oracle.save_pretrained(folder)
                return logits
    raise AssertionError("No seed gives routing that is clear of ties.")


@functools.cache
def peft_case(case):
    """A model's folder, that of an adapter on all its linear layers and stacks, and the logits."""
    from tests.models.configs import WITH_EXPERTS
    from tests.models.oracles import saved_case

    (base, plain), folder = saved_case(case), Path(_SCRATCH.name, case)
    stacks = ["experts.gate_up_proj", "experts.down_proj"] if case in WITH_EXPERTS else None
    expected = saved_peft(base, folder, target_parameters=stacks)
    assert np.abs(expected - plain).max() > 0.1 * plain.std()
    return base, folder, expected
