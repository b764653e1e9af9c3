"""Checks files that llama.cpp's converter wrote, so that no mistake of Ferrule's own cancels out.

python -m tests.models.peer_files LLAMA_CPP_CHECKOUT [--keep FOLDER] [BACKEND...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.convert.folders import byte_level
from tests.models.oracles import ORACLES, assert_logits, saved_oracle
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
for folder in sys.argv[1:]:
    out = Path(folder, "model.gguf")
    sys.argv[1:] = [folder, "--outtype", "f32", "--outfile", str(out)]
    if "qwen3_5" in Path(folder).name and "mtp" not in Path(folder).name:
        sys.argv.append("--no-mtp")
    convert_hf_to_gguf.main()
"""

# It does not write Gemma 3's pattern, so the model must have the usual one.
_CHANGES = {"gemma3_text": {"num_hidden_layers": 7, "layer_types": None}}


def write_all(checkout, root):
    """A folder for each oracle, with llama.cpp's model.gguf and transformers' expected.npy."""
    folders = [root / kind for kind in ORACLES]
    for folder in folders:
        expected = saved_oracle(folder, folder.name, **_CHANGES.get(folder.name, {}))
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


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout")
    parser.add_argument("backends", nargs="*", default=["cpu"])
    parser.add_argument("--keep", type=Path, help="leave the files in this folder")
    options = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as scratch:
        for folder in write_all(options.checkout, (options.keep or Path(scratch)).resolve()):
            expected = np.load(folder / "expected.npy")
            for backend in options.backends:
                assert_logits(folder / "model.gguf", expected, backend, deterministic=True)
                print(f"{folder.name} matches transformers on {backend}")


if __name__ == "__main__":
    main()
