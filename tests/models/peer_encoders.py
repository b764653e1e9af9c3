"""Checks the three encoders, and their text models, in files that llama.cpp's converter wrote.

python -m tests.models.peer_encoders LLAMA_CPP_CHECKOUT [OPTIONS] [BACKEND...]

The checkout must have its shared libraries built in build/bin. A backend such as cpu,cpu is a
group, and --software takes the tests' devices. Each picture's rows and the prompt's logits
are held to transformers, and DeepSeek-OCR's to llama.cpp too.
"""

import argparse
import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from ferrule import runtime
from tests.convert.folders import VOCABULARY
from tests.models.deepseek_oracle import DeepseekOcr
from tests.models.encoder_cases import AFTER, BEFORE, error, shown
from tests.models.encoder_oracles import Gemma4, Qwen35
from tests.software import software_devices

# It knows pre-tokenizers by a hash of their output, and so cannot know a tiny one.
_CONVERT = """
import sys
from pathlib import Path
import conversion.base, convert_hf_to_gguf
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
for folder in map(Path, sys.argv[1:]):
    for name, flags in ("model", ["--no-mtp"] * ("qwen" in folder.name)), ("mmproj", ["--mmproj"]):
        out = str(folder / f"{name}.gguf")
        sys.argv[1:] = [str(folder), "--outtype", "f32", "--outfile", out, *flags]
        convert_hf_to_gguf.main()
"""
_TO_TRANSFORMERS = 1e-3
_TO_LLAMA_CPP = 1e-2
"""Its SAM has the tanh form of GELU, and it looks both activations up in tables of halves."""
_OVERVIEW_ROWS = 273


def _ocr(folder, same_everywhere=False):
    """llama.cpp resizes the learned positions for a tile unlike the publisher: SAM's with no
    antialiasing, and CLIP's along the wrong axes. Tables of one value survive both."""
    oracle = DeepseekOcr(folder, 1024, 640, 14)
    if same_everywhere:
        oracle.sam.pos_embed[:] = oracle.sam.pos_embed[0, 0, 0].clone()
        oracle.clip.embeddings.position_embedding.weight[:] = 0.1
        oracle.save()
    return oracle


_CASES = {
    "gemma4": (partial(Gemma4, tokens=280), (37, 61)),
    "gemma4_moe": (partial(Gemma4, kind="gemma4_moe", tokens=280), (400, 390)),
    "gemma4_e2b": (partial(Gemma4, kind="gemma4_text", tokens=280), (150, 40)),
    "qwen35": (partial(Qwen35, tokens=(64, 4096)), (75, 131)),
    "qwen35_moe": (partial(Qwen35, kind="qwen3_5_moe_text", tokens=(64, 4096)), (45, 30)),
    "deepseek_ocr_overview": (_ocr, (300, 512)),
    "deepseek_ocr_tiles": (_ocr, (700, 1280)),
    "deepseek_ocr_flat_tiles": (partial(_ocr, same_everywhere=True), (960, 1024)),
}


def _run(*command, **options):
    done = subprocess.run([*map(str, command)], capture_output=True, **options)
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-3000:]
    return done.stdout


def build_peer(checkout, program):
    includes = (f"-I{checkout / name}" for name in ("include", "ggml/include", "tools/mtmd"))
    home, source = checkout / "build/bin", Path(__file__).with_name("peer_encoder.cpp")
    libraries = f"-L{home}", f"-Wl,-rpath,{home}", "-lmtmd", "-lllama"
    _run("c++", "-std=c++17", source, *includes, *libraries, "-o", program)


def peer_answer(program, folder, pixels):
    """The picture's rows and the last logits."""
    files, prompt = (
        (folder / "model.gguf", folder / "mmproj.gguf"),
        f"<s>{BEFORE}<__media__>{AFTER}",
    )
    output = _run(program, *files, *pixels.shape[1::-1], prompt, input=pixels.tobytes())
    rows, logits = np.split(np.frombuffer(output, np.float32), [-VOCABULARY])
    return rows.reshape(-1, 48), logits[None]


def answer(case, backend):
    """The picture's rows and the prompt's logits."""
    options = {"kv_type": "f32", "strict": True, "deterministic": True, "threads": 1}
    if "," in backend:
        options["devices"], backend = backend.split(","), "meta"
    source, mmproj = case.source / "model.gguf", case.source / "mmproj.gguf"
    with runtime.load(source, backend, mmproj=mmproj, **options) as model:
        prompt = model.chat(case.messages, max_tokens=0).prompt
        assert prompt == case.ids
        logits = model.logits(prompt)
        return prompt.stretches.each[0].encoding.rows, logits


def references(name, oracle, case, program):
    """Each with its bound, its rows and its logits, which are the last of Ferrule's."""
    pixels = case.messages[0]["content"][1]["image"]
    yield "transformers", _TO_TRANSFORMERS, oracle.rows(pixels), case.logits
    if isinstance(oracle, DeepseekOcr):
        rows, logits = peer_answer(program, oracle.folder, pixels)
        if name == "deepseek_ocr_tiles":
            yield "llama.cpp, its overview", _TO_LLAMA_CPP, rows[-_OVERVIEW_ROWS:], None
            yield "llama.cpp, which differs", np.inf, rows, logits
        else:
            yield "llama.cpp", _TO_LLAMA_CPP, rows, logits


def report(name, oracle, case, program, backends):
    answers, passed = [answer(case, backend) for backend in backends], True
    for reference, bound, *expected in references(name, oracle, case, program):
        for at, part in enumerate(["rows", "logits"]):
            if expected[at] is not None:
                row = [error(found[at][-len(expected[at]) :], expected[at]) for found in answers]
                print(f"{name:24}{part:7}{reference:25}", *(f"{x:9.1e}" for x in row), flush=True)
                passed &= all(x < bound for x in row)
    return passed


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("checkout", type=Path)
    parser.add_argument("backends", nargs="*", default=["cpu", "cpu,cpu"])
    parser.add_argument("--keep", type=Path, help="leave the files in this folder")
    parser.add_argument("--only", default="", help="the cases whose names start so")
    parser.add_argument("--software", action="store_true", help="use the tests' devices")
    options = parser.parse_intermixed_args()
    names, checkout = [x for x in _CASES if x.startswith(options.only)], options.checkout.resolve()
    if not names:
        parser.error(f"the cases are {', '.join(_CASES)}")
    devices = software_devices() if options.software else contextlib.nullcontext()
    with devices, tempfile.TemporaryDirectory() as scratch:
        (root := (options.keep or Path(scratch)).resolve()).mkdir(parents=True, exist_ok=True)
        oracles = {name: _CASES[name][0](root / name) for name in names}
        _run(sys.executable, "-c", _CONVERT, *(root / name for name in names), cwd=checkout)
        build_peer(checkout, program := root / "peer_encoder")
        print(f"{'worst error / spread':56}", *(f"{name:>9}" for name in options.backends))
        passed = [
            report(name, oracle, shown(oracle, _CASES[name][1]), program, options.backends)
            for name, oracle in oracles.items()
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
