"""Checks speech from files that llama.cpp's converter wrote, so that no mistake cancels out.

python -m tests.speech.peer_files LLAMA_CPP_CHECKOUT [--keep FOLDER] [--software] [BACKEND...]

A backend such as cpu,cpu is a group.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.cuda.emulation.gpu import Gpu
from tests.opencl.setups import QUICK_POCL
from tests.speech.agreement import TOLERANCE, worst_error
from tests.speech.files import arrays_of, renamed
from tests.speech.oracle import oracle, pieces
from tests.vulkan.setups import SETUPS

_BLOCK = {
    "input_layernorm": "norm1",
    "post_attention_layernorm": "norm2",
    "self_attn.in_proj": "self_attn.in_proj",
    "self_attn.o_proj": "self_attn.out_proj",
    "mlp.fc1": "linear1",
    "mlp.fc2": "linear2",
    "self_attn_layer_scale": "layer_scale_1",
    "mlp_layer_scale": "layer_scale_2",
}
_TRANSFORMERS = {
    "model": "flow_lm.transformer",
    "encoder.encoder_transformer": "mimi.encoder_transformer.transformer",
    "decoder.decoder_transformer": "mimi.decoder_transformer.transformer",
}
_FLOW = {
    "input_proj": "input_proj",
    "cond_proj": "cond_embed",
    "final_layer.proj": "final_layer.linear",
    "final_layer.adaln_proj": "final_layer.adaLN_modulation.1",
    r"timestep_embeddings.(\d).freqs": r"time_embed.\1.freqs",
    r"timestep_embeddings.(\d).fc1": r"time_embed.\1.mlp.0",
    r"timestep_embeddings.(\d).fc2": r"time_embed.\1.mlp.2",
    r"timestep_embeddings.(\d).norm.weight": r"time_embed.\1.mlp.3.alpha",
    r"layers.(\d).norm": r"res_blocks.\1.in_ln",
    r"layers.(\d).fc1": r"res_blocks.\1.mlp.0",
    r"layers.(\d).fc2": r"res_blocks.\1.mlp.2",
    r"layers.(\d).adaln_proj": r"res_blocks.\1.adaLN_modulation.1",
}
_ORIGINAL = {
    **{
        rf"{stack}.layers.(\d).{old}": rf"{place}.layers.\1.{new}"
        for stack, place in _TRANSFORMERS.items()
        for old, new in _BLOCK.items()
    },
    **{f"flow_head.{old}": f"flow_lm.flow_net.{new}" for old, new in _FLOW.items()},
    r"(encoder|decoder)\.\w+_seanet.layers": r"mimi.\1.model",
    "encoder.downsample.conv": "mimi.downsample.conv.conv",
    "decoder.upsample.conv": "mimi.upsample.convtr.convtr",
    "latent_proj": "mimi.quantizer.output_proj",
    "latent_(mean|std)": r"flow_lm.emb_\1",
    "eos_head": "flow_lm.out_eos",
    "model.norm": "flow_lm.out_norm",
    "model.bos_latent": "flow_lm.bos_emb",
    "model.audio_latent_proj": "flow_lm.input_linear",
    "model.audio_prompt_proj.weight": "flow_lm.speaker_proj_weight",
}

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


def write_original(folder):
    """The oracle in the layout of Kyutai's releases, which is the one that the converter reads."""
    arrays, count = arrays_of(oracle()), pieces().vocab_size()
    for name in [name for name in arrays if "q_proj" in name]:
        parts = [arrays.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        arrays[name.replace("q_proj", "in_proj")] = np.concatenate(parts)
    tensors, table = renamed(arrays, _ORIGINAL), arrays["model.embed_tokens.weight"]
    tensors["flow_lm.conditioner.embed.weight"] = table[: count + 1]
    tensors["flow_lm.bos_before_voice"] = table[count + 2].reshape(1, 1, -1)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "tokenizer.model").write_bytes(pieces().serialized_model_proto())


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
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as devices:
        if options.software:
            os.environ.update(QUICK_POCL | SETUPS["subgroups-4"].environment())
            devices.enter_context(contextlib.closing(Gpu()))
        write_original(folder := (options.keep or Path(scratch)).resolve() / "english")
        files = convert(options.checkout, folder)
        for name in options.backends:
            group = {"devices": name.split(",")} if "," in name else {}
            errors.append(worst_error(files, "meta" if group else name, **group))
            print(f"{name:12} worst error / spread {errors[-1]:.1e}", flush=True)
    return 0 if all(error < TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
