"""Checks speech from files that llama.cpp's converter wrote, so that no mistake cancels out.

python -m tests.speech.peer_files LLAMA_CPP_CHECKOUT [--keep FOLDER] [--software] [BACKEND...]

A backend such as cpu,cpu is a group.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.software import software_devices
from tests.speech.agreement import TOLERANCE, worst_error
from tests.speech.release import write_original

# It needs protobuf only for these settings of the tokenizer, and the tests do not install that.
_CONVERT = """
import sentencepiece
from types import SimpleNamespace as Fields
proto = Fields(
    ParseFromString=len,
    trainer_spec=Fields(model_type=1),
    normalizer_spec=Fields(
        add_dummy_prefix=True, remove_extra_whitespaces=False, precompiled_charsmap=b""
    ),
)
sentencepiece.sentencepiece_model_pb2 = Fields(ModelProto=lambda: proto)
import convert_hf_to_gguf
convert_hf_to_gguf.main()
"""


def convert(checkout, folder):
    paths = folder / "pocket.gguf", folder / "mmproj-pocket.gguf"
    for path, flags in zip(paths, ([], ["--mmproj"]), strict=True):
        command = [sys.executable, "-c", _CONVERT, folder, "--outtype", "f32", *flags]
        command += ["--outfile", path]
        done = subprocess.run(command, cwd=checkout, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
    return paths


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout")
    parser.add_argument("backends", nargs="*", default=["cpu", "cpu,cpu"])
    parser.add_argument("--keep", type=Path, help="leave the files in this folder")
    parser.add_argument("--software", action="store_true", help="use the tests' devices")
    options = parser.parse_intermixed_args()
    errors = []
    devices = software_devices() if options.software else contextlib.nullcontext()
    with devices, tempfile.TemporaryDirectory() as scratch:
        write_original(folder := (options.keep or Path(scratch)).resolve() / "english")
        files = convert(options.checkout, folder)
        for name in options.backends:
            group = {"devices": name.split(",")} if "," in name else {}
            errors.append(worst_error(files, "meta" if group else name, **group))
            print(f"{name:12} worst error / spread {errors[-1]:.1e}", flush=True)
    return 0 if all(error < TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
