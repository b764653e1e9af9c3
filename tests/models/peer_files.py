"""Checks files that llama.cpp's converter wrote, so that no mistake of Ferrule's own cancels out.

python -m tests.models.peer_files LLAMA_CPP_CHECKOUT [--keep FOLDER] [BACKEND...]

A backend such as cpu,cpu is a group, which runs a model with and without its experts on the host.
"""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from ferrule.weights import open_checkpoint
from tests.convert.folders import byte_level
from tests.models.configs import ORACLES
from tests.models.files import write_gguf
from tests.models.oracles import saved_oracle, worst_error
from tests.models.published import saved_mxfp4, saved_with_drafter, saved_wrapper
from tests.weights.builders import write_json

# It knows pre-tokenizers by a hash of their output, and so cannot know a tiny one. Logits need
# no vocabulary, so only BERT's is written.
_CONVERT = """
import sys
from pathlib import Path
import conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "default"
write = conversion.base.ModelBase.write
def write_without_vocabulary(model):
    if model.hparams["model_type"] != "bert":
        model.set_vocab = lambda: None
    write(model)
conversion.base.ModelBase.write = write_without_vocabulary
# --no-mtp holds for the rest of the process.
for folder in sorted(sys.argv[1:], key=lambda folder: "mtp" not in Path(folder).name):
    out = Path(folder, "model.gguf")
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", str(out)]
    if "qwen3_5" in Path(folder).name and "mtp" not in Path(folder).name:
        sys.argv.append("--no-mtp")
    convert_hf_to_gguf.main()
"""

# It does not write Gemma 3's pattern, so the model must have the usual one.
_CHANGES = {"gemma3_text": {"num_hidden_layers": 7, "layer_types": None}}
_SAVERS = {
    **{kind: partial(saved_oracle, kind=kind, **_CHANGES.get(kind, {})) for kind in ORACLES},
    "gpt_oss_mxfp4": saved_mxfp4,
    "gemma4_wrapped": partial(saved_wrapper, model_type="gemma4"),
    "hy_v3_mtp": partial(saved_with_drafter, kind="hy_v3"),
    "qwen3_5_mtp": partial(saved_with_drafter, kind="qwen3_5_text"),
    "qwen3_5_moe_mtp": partial(saved_with_drafter, kind="qwen3_5_moe_text"),
    "qwen3_5_wrapped": partial(saved_wrapper, model_type="qwen3_5"),
}


def write_all(checkout, root):
    """A folder for each oracle, with llama.cpp's model.gguf and transformers' expected.npy."""
    folders = [root / name for name in _SAVERS]
    for folder in folders:
        expected = _SAVERS[folder.name](folder)
        np.save(folder / "expected.npy", expected)
        names = {"tokenizer_class": "BertTokenizer"}
        if folder.name != "bert":
            # Gemma's converter drops the rows that the tokenizer has no token for.
            byte_level().save(str(folder / "tokenizer.json"))
            names = {}
        write_json(folder / "tokenizer_config.json", names)
    command = [sys.executable, "-c", _CONVERT, *folders]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return folders


def error_on(folder, backend):
    file, expected = folder / "model.gguf", np.load(folder / "expected.npy")
    if "mxfp4" in folder.name:  # Kernels round a quantized product's input.
        file = write_gguf(file)
    runs = [{}]
    if "," in backend:
        group, backend = {"devices": backend.split(",")}, "meta"
        has_experts = any("_exps" in name for name in open_checkpoint(file).tensors)
        runs = [group, *[group | {"n_cpu_moe": 2}] * has_experts]
    return np.max([worst_error(file, expected, backend, deterministic=True, **x) for x in runs])


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout")
    parser.add_argument("backends", nargs="*", default=["cpu", "cpu,cpu", "cpu,cpu,cpu"])
    parser.add_argument("--keep", type=Path, help="leave the files in this folder")
    options = parser.parse_intermixed_args()
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        folders = write_all(options.checkout, (options.keep or Path(scratch)).resolve())
        print(f"{'worst error / spread':20}", *(f"{name:>11}" for name in options.backends))
        for folder in folders:
            row = [error_on(folder, backend) for backend in options.backends]
            print(f"{folder.name:20}", *(f"{error:11.1e}" for error in row), flush=True)
            errors += row
    return 0 if all(error < 1e-3 for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
