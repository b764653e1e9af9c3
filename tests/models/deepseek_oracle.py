"""A tiny random DeepSeek-OCR, saved as its publisher saves it.

transformers has only the second version, which has the same SAM, tiles and text model. So the
oracle is composed of those and its CLIP.
"""

import re

import torch
from PIL import Image, ImageOps
from torch.nn import functional
from transformers import CLIPVisionConfig, CLIPVisionModel
from transformers.models.deepseek_ocr2 import configuration_deepseek_ocr2 as configs
from transformers.models.deepseek_ocr2 import modeling_deepseek_ocr2 as modules
from transformers.models.deepseek_ocr2.image_processing_pil_deepseek_ocr2 import (
    DeepseekOcr2ImageProcessorPil,
    get_optimal_tiled_canvas,
)

from tests.convert.folders import VOCABULARY, byte_level
from tests.models.encoder_oracles import save_tokenizer
from tests.models.files import write_tensors
from tests.models.oracles import _randomise
from tests.weights.builders import write_json

_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "max_position_embeddings": 2048,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 1.5,
    "topk_method": "greedy",
}
_NO_MLA = {"use_mla": False, "kv_lora_rank": None, "qk_rope_head_dim": 0, "v_head_dim": 0}
_SAM, _NECK, _BETWEEN, _CLIP = 16, 8, 12, 24
_RENAMED = {
    r"^sam\.layers": "sam.blocks",
    r"^(sam\.blocks.*)layer_norm": r"\1norm",
    r"patch_embed\.projection": "patch_embed.proj",
    r"neck\.conv1": "neck.0",
    r"neck\.layer_norm1": "neck.1",
    r"neck\.conv2": "neck.2",
    r"neck\.layer_norm2": "neck.3",
    r"proj\.conv1": "net_2",
    r"proj\.conv2": "net_3",
    r"^sam": "model.sam_model",
    r"^clip\.encoder": "clip.transformer",
    r"^clip": "model.vision_model",
    r"^projector": "model.projector.layers",
    r"^text": "model",
    r"^(image_newline|view_seperator)": r"model.\1",
}


class DeepseekOcr(torch.nn.Module):
    bos = "<s>"

    def __init__(self, folder, overview=256, tile=192, window=5):
        """The publisher's sizes are 1024, 640 and 14."""
        super().__init__()
        self.folder, self.overview, self.tile, self.window = folder, overview, tile, window
        self.tokenizer = byte_level()
        self.tokenizer.add_special_tokens(["<image>"])
        self.processor = DeepseekOcr2ImageProcessorPil(tile_size=tile, max_patches=9)
        sam = configs.DeepseekOcr2SamVisionConfig(
            hidden_size=_SAM,
            output_channels=_NECK,
            downsample_channels=[_BETWEEN, _CLIP],
            num_hidden_layers=3,
            num_attention_heads=2,
            image_size=overview,
            window_size=window,
        )
        clip = CLIPVisionConfig(
            hidden_size=_CLIP,
            intermediate_size=4 * _CLIP,
            num_hidden_layers=4,  # llama.cpp's converter numbers SAM's neck by these too.
            num_attention_heads=2,
            image_size=overview // 64 * 14,
            patch_size=14,
        )
        text = configs.DeepseekOcr2TextConfig(**_TEXT, mlp_layer_types=["dense", "sparse"])
        width = text.hidden_size
        self.sam, self.clip = modules.DeepseekOcr2SamVisionEncoder(sam), CLIPVisionModel(clip)
        self.text = modules.DeepseekOcr2TextModel(text)
        self.projector = torch.nn.Linear(2 * _CLIP, width)
        self.lm_head = torch.nn.Linear(width, VOCABULARY, bias=False)
        self.image_newline, self.view_seperator = map(torch.nn.Parameter, torch.zeros(2, width))
        self.eval().requires_grad_(False)
        torch.manual_seed(0)
        _randomise(self, "deepseek", torch.bfloat16)
        self.sam.patch_embed.projection.weight /= 4  # Or it would drown the positions.
        self.save()

    def save(self):
        self.folder.mkdir(exist_ok=True)
        clip = {"heads": 2, "layers": 4, "width": _CLIP, "patch_size": 14}
        sam = {"heads": 2, "layers": 3, "width": _SAM, "global_attn_indexes": [2]}
        towers = {
            "clip-l-14-224": clip | {"image_size": self.clip.config.image_size},
            "sam_vit_b": sam | {"output_channels": _NECK, "downsample_channels": [_BETWEEN, _CLIP]},
        }
        names = {"architectures": ["DeepseekOCRForCausalLM"]}
        config = {
            **names,
            "model_type": "deepseek_vl_v2",
            "language_config": names | _TEXT | _NO_MLA | {"first_k_dense_replace": 1},
            "vision_config": {
                "image_size": self.overview,
                "window_size": self.window,
                "width": towers,
            },
        }
        write_json(self.folder / "config.json", config)
        levels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "normalize": True}
        write_json(self.folder / "processor_config.json", levels | {"tile_size": self.tile})
        write_tensors(self.folder, dict(self._published()))
        save_tokenizer(self.folder, self.tokenizer, self.bos, None)

    def _published(self):
        tensors = self.state_dict()
        for name, values in tensors.items():
            if re.match(r"clip.*([kv]_proj|post_layernorm)", name):
                continue
            if re.match(r"clip.*q_proj", name):
                values = torch.cat([tensors[name.replace("q_proj", f"{x}_proj")] for x in "qkv"])
                name = name.replace("q_proj", "qkv_proj")
            for pattern, replacement in _RENAMED.items():
                name = re.sub(pattern, replacement, name)
            home, stacked, role = name.partition(".experts.")
            if not stacked:
                yield name, values.numpy()
                continue
            roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
            for number, expert in enumerate(values):
                for role, matrix in zip(roles, expert.chunk(len(roles)), strict=True):
                    yield f"{home}.experts.{number}.{role}.weight", matrix.numpy()

    def view(self, pixels):
        """From one view, [3, side, side], to [side / 64, side / 64, width]."""
        grid = self.sam(pixels[None]).last_hidden_state
        side, patches = grid.shape[-1], grid[0].flatten(1).T
        table = self.clip.embeddings.position_embedding.weight
        learned = table[1:].T.unflatten(1, (int(len(table) ** 0.5), -1))[None]
        places = functional.interpolate(learned, side, mode="bicubic", antialias=True)
        first = self.clip.embeddings.class_embedding + table[:1]
        x = torch.cat([first, patches + places[0].flatten(1).T])
        x = self.clip.encoder(self.clip.pre_layrnorm(x[None])).last_hidden_state[0, 1:]
        return self.projector(torch.cat([x, patches], dim=1)).unflatten(0, (side, side))

    def rows(self, pixels):
        """Tiles are encoded one by one. The overview is padded as the publisher pads it."""
        image = Image.fromarray(pixels)
        square = ImageOps.pad(image, (self.overview, self.overview), color=(127, 127, 127))
        whole = torch.frombuffer(bytearray(square.tobytes()), dtype=torch.uint8) / 127.5 - 1
        lines = [*self.view(whole.view(self.overview, self.overview, 3).permute(2, 0, 1))]
        tiles = self.processor([image], return_tensors="pt").get("pixel_values_local")
        if tiles is not None:
            across, _ = get_optimal_tiled_canvas(pixels.shape[:2], (self.tile,) * 2, 2, 9)
            bands = [torch.cat([*map(self.view, band)], dim=1) for band in tiles.split(across)]
            lines = [*torch.cat(bands), *lines]
        ended = [row for line in lines for row in (*line, self.image_newline)]
        return torch.stack([*ended, self.view_seperator]).numpy()

    def spelled(self, rows):
        return "<image>" * rows + "\n"

    def logits(self, ids, pictures, rows):
        ids = torch.tensor(ids)
        x = self.text.embed_tokens(ids)
        x[ids == self.tokenizer.token_to_id("<image>")] = torch.cat([*map(torch.tensor, rows)])
        return self.lm_head(self.text(inputs_embeds=x[None]).last_hidden_state[0]).numpy()
