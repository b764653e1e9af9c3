"""Tiny random Gemma 4 and Qwen3.5 that see, and what transformers makes of pictures with them."""

import copy

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.convert.folders import VOCABULARY, byte_level, gemma
from tests.models.configs import ORACLES, SHARED
from tests.models.oracles import _randomise
from tests.weights.builders import write_json

LEVELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text }}"
    "{% endif %}{% endfor %}{% endif %}{% endfor %}"
)


def save_tokenizer(folder, tokenizer, bos, picture):
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"bos_token": bos, "add_bos_token": True, "tokenizer_class": "PreTrainedTokenizerFast"}
    template = {"chat_template": _TEMPLATE.replace("PICTURE", picture)} if picture else {}
    write_json(folder / "tokenizer_config.json", names | template)


class _Wrapper:
    """Saves itself in a folder. A subclass has a `tokenizer`, a `processor` and `spelled`."""

    def _build(self, folder, model_type, kind, text=(), **rest):
        text = SHARED | ORACLES[kind] | dict(text)
        text |= {"vocab_size": VOCABULARY, "max_position_embeddings": 2048, "rms_norm_eps": 1e-3}
        text["tie_word_embeddings"] = tied = model_type == "gemma4"
        text.pop("model_type", None)
        values = copy.deepcopy({"text_config": text, "tie_word_embeddings": tied, **rest})
        config = AutoConfig.for_model(model_type, **values)
        self.folder, self.model = folder, AutoModelForImageTextToText.from_config(config).eval()
        torch.manual_seed(0)
        with torch.no_grad():
            _randomise(self.model, model_type, torch.float32)
            self._adjust()
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def _adjust(self):
        """Changes the random weights before they are saved."""

    def _inputs(self, pictures):
        inputs = self.processor([*map(Image.fromarray, pictures)], return_tensors="pt")
        inputs.pop("num_soft_tokens_per_image", None)
        return inputs

    @torch.no_grad()
    def rows(self, pixels):
        return (
            self.model.model.get_image_features(**self._inputs([pixels])).pooler_output[0].numpy()
        )

    @torch.no_grad()
    def logits(self, ids, pictures, rows):
        ids = torch.tensor([ids])
        kinds = (ids == self.model.config.image_token_id).int()
        return self.model(ids, mm_token_type_ids=kinds, **self._inputs(pictures)).logits[0].numpy()


class Gemma4(_Wrapper):
    """As E2B it has bounds on its linear layers and is causal. Otherwise it standardises, and a
    picture's tokens see each other both ways."""

    bos = "<bos>"

    def __init__(self, folder, kind="gemma4_dense", tokens=70):
        small = kind == "gemma4_text"
        self.tokenizer = gemma()
        self.tokenizer.add_special_tokens(["<|image>", "<|image|>", "<image|>"])
        # llama.cpp's converter drops the rows that Gemma's tokenizer has no token for.
        spare = range(self.tokenizer.get_vocab_size(), VOCABULARY)
        self.tokenizer.add_special_tokens([f"<unused{number}>" for number in spare])
        self.processor = Gemma4ImageProcessorPil(patch_size=4, max_soft_tokens=tokens)
        tower = {
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 16,
            "patch_size": 4,
            "position_embedding_size": 900,
            "use_clipped_linears": small,
            "standardize": not small,
        }
        text = {"use_bidirectional_attention": None if small else "vision"}
        text |= {"vocab_size_per_layer_input": VOCABULARY}
        token = self.tokenizer.token_to_id("<|image|>")
        self._build(folder, "gemma4", kind, text, vision_config=tower, image_token_id=token)
        save_tokenizer(folder, self.tokenizer, self.bos, "<|image|>")

    def _adjust(self):
        for name, values in self.model.state_dict().items():
            if name.endswith(("_min", "_max")):
                values.uniform_(0.8, 1.6).mul_(1 if name.endswith("_max") else -1)
            elif name.endswith(("std_bias", "std_scale")):
                values.uniform_(0.5, 3.0)

    def spelled(self, rows):
        return f"<|image>{'<|image|>' * rows}<image|>"


class Qwen35(_Wrapper):
    bos = "<s>"

    def __init__(self, folder, kind="qwen3_5_text", tokens=(6, 40)):
        marks = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
        self.tokenizer = byte_level()
        self.tokenizer.add_special_tokens(list(marks))
        size = {"shortest_edge": tokens[0] * 64, "longest_edge": tokens[1] * 64}
        self.processor = Qwen2VLImageProcessorPil(patch_size=4, size=size, **LEVELS)
        tower = {
            "hidden_size": 32,
            "intermediate_size": 40,
            "depth": 2,
            "num_heads": 2,
            "patch_size": 4,
            "num_position_embeddings": 36,
            "out_hidden_size": SHARED["hidden_size"],
        }
        keys = "vision_start_token_id", "image_token_id", "vision_end_token_id"
        ids = dict(zip(keys, map(self.tokenizer.token_to_id, marks), strict=True))
        self._build(folder, kind.removesuffix("_text"), kind, vision_config=tower, **ids)
        save_tokenizer(folder, self.tokenizer, self.bos, "".join(marks))

    def spelled(self, rows):
        return f"<|vision_start|>{'<|image_pad|>' * rows}<|vision_end|>"
