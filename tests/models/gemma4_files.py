"""Writes a Gemma 4 folder as a GGUF, with the gguf package's own names for its keys and tensors."""

import gguf
import numpy as np
from transformers import AutoConfig

from tests.models.files import finish, read_tensors


def write_gemma4(folder, tensors=(), **keys):
    """`tensors` are added, or with None removed. `keys` replace what the config gives."""
    config, path = AutoConfig.from_pretrained(folder), folder / "model.gguf"
    layers = [config.per_layer_config[layer] for layer in range(config.num_hidden_layers)]
    slides = [kind == "sliding_attention" for kind in config.layer_types]
    narrow, wide = layers[slides.index(True)].head_dim, layers[slides.index(False)].head_dim
    local, full = (config.rope_parameters[f"{kind}_attention"] for kind in ("sliding", "full"))
    settings = {
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "head_count": config.num_attention_heads,
        "head_count_kv": [layer.num_key_value_heads for layer in layers],
        "key_length": wide,
        "key_length_swa": narrow,
        "layer_norm_rms_eps": config.rms_norm_eps,
        "sliding_window": config.sliding_window,
        "sliding_window_pattern": slides,
        "shared_kv_layers": config.num_kv_shared_layers,
        "rope_freq_base": full["rope_theta"],
        "rope_freq_base_swa": local["rope_theta"],
        "rope_dimension_count": wide,
        "rope_dimension_count_swa": narrow,
        "final_logit_softcapping": config.final_logit_softcapping or 0,
    }
    writer = gguf.GGUFWriter(path, "gemma4")
    for key, value in (settings | keys).items():
        getattr(writer, f"add_{key}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA4, len(layers))
    stored = {
        names.get_name(name.removesuffix(".weight")) + ".weight": values
        for name, values in read_tensors(folder).items()
    }
    turning = np.arange(wide // 2) < wide // 2 * full["partial_rotary_factor"]
    stored["rope_freqs.weight"] = np.where(turning, 1, 1e30).astype(np.float32)
    finish(writer, {name: x for name, x in (stored | dict(tensors)).items() if x is not None})
    return path
