"""Writes the oracle in the layout of Kyutai's releases, which llama.cpp's converter reads."""

import re

import numpy as np
import torch
from safetensors.numpy import save_file

from tests.speech.files import arrays_of, renamed
from tests.speech.oracle import oracle, pieces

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


def write_original(folder, change=None):
    """`change` edits the tensors in place."""
    arrays, count = arrays_of(oracle()), pieces().vocab_size()
    for name in [name for name in arrays if "q_proj" in name]:
        parts = [arrays.pop(name.replace("q_proj", f"{x}_proj")) for x in "qkv"]
        arrays[name.replace("q_proj", "in_proj")] = np.concatenate(parts)
    tensors, table = renamed(arrays, _ORIGINAL), arrays["model.embed_tokens.weight"]
    tensors["flow_lm.conditioner.embed.weight"] = table[: count + 1]
    tensors["flow_lm.bos_before_voice"] = table[count + 2].reshape(1, 1, -1)
    for name in [name for name in tensors if re.match(r"mimi.decoder.model.[258]\.", name)]:
        tensors[name.replace(".conv.", ".convtr.")] = tensors.pop(name)
    if change:
        change(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {k: np.ascontiguousarray(v) for k, v in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "tokenizer.model").write_bytes(pieces().serialized_model_proto())
    return folder


@torch.no_grad()
def write_voice(path, samples):
    """The backbone's cache after a recording, with room to spare."""
    model, latents = oracle().model, oracle().latents_of(samples)
    ids = [model.config.audio_prompt_bos_token_id]
    ids += [model.config.audio_prompt_token_id] * latents.shape[1]
    cache, tensors = model(torch.tensor([ids]), latents, use_cache=True).cache, {}
    for index, layer in enumerate(cache.layers):
        keys = layer.keys.unflatten(-1, (2, -1)).transpose(-1, -2).flatten(-2)
        both = torch.stack([keys, layer.values]).transpose(2, 3).numpy()
        prefix = f"transformer.layers.{index}.self_attn/"
        tensors[prefix + "cache"] = np.concatenate([both, both[:, :, :3] * np.nan], axis=2).copy()
        tensors[prefix + "offset"] = np.array([len(ids)])
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path)
