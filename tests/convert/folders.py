"""A small Llama as a Hugging Face folder, wide enough for blocks of 256, and its tokenizers."""

import json
from functools import cache

import gguf
import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.text.vocabularies import CORPUS
from tests.weights import builders

VOCABULARY = 448
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"


@cache
def _trained(bytewise):
    tokenizer = tokenizers.Tokenizer(models.BPE())
    special, alphabet = ["<unk>", "<s>", "</s>"], []
    if bytewise:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        special += [f"<0x{byte:02X}>" for byte in range(256)]
    trainer = trainers.BpeTrainer(
        vocab_size=420, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    config = json.loads(tokenizer.to_str())
    del config["added_tokens"][3:]
    config["model"] |= {"byte_fallback": not bytewise, "unk_token": None if bytewise else "<unk>"}
    return json.dumps(config)


def byte_level():
    tokenizer = tokenizers.Tokenizer.from_str(_trained(True))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(["<think>"])
    return tokenizer


def sentencepiece():
    """Laid out as Llama 2's."""
    tokenizer = tokenizers.Tokenizer.from_str(_trained(False))
    tokenizer.pre_tokenizer = None
    escape = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(escape)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return tokenizer


def _vocabulary(bytewise):
    model = json.loads(_trained(bytewise))["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def gemma():
    """With the pipeline that transformers gives Gemma, and tokens for runs of blanks."""
    from transformers import GemmaTokenizer

    vocabulary, merges = _vocabulary(False)
    runs = [("\n", "\n"), ("▁", "▁"), ("\n\n", "\n"), ("▁▁", "▁▁")]
    for text in ("\n", *map("".join, runs)):
        vocabulary.setdefault(text, len(vocabulary))
    tokenizer = GemmaTokenizer(vocabulary, list(dict.fromkeys(merges + runs))).backend_tokenizer
    tokenizer.add_special_tokens(["<|channel>", "<turn|>"])
    tokenizer.add_tokens([tokenizers.AddedToken("<table>", normalized=False)])
    return tokenizer


def qwen35():
    from transformers import Qwen3_5Tokenizer

    return Qwen3_5Tokenizer(*_vocabulary(True)).backend_tokenizer


def tensors(width=256, hidden=256):
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (64, width),
        "self_attn.k_proj": (32, width),
        "self_attn.v_proj": (32, width),
        "self_attn.o_proj": (width, 64),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "mlp.down_proj": (width, hidden),
    }
    shapes = {"embed_tokens": (VOCABULARY, width), "norm": (width,)}
    shapes |= {f"layers.0.{name}": shape for name, shape in block.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.normal(len(shape) == 1, 0.05, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def write_folder(folder, weights=None, **config):
    weights = weights or tensors()
    width, hidden = weights["model.layers.0.mlp.down_proj.weight"].shape
    sizes = {"vocab_size": VOCABULARY, "hidden_size": width, "intermediate_size": hidden}
    builders.write_folder(
        folder, weights, **sizes, num_hidden_layers=1, tie_word_embeddings=True, **config
    )
    byte_level().save(str(folder / "tokenizer.json"))
    builders.write_json(folder / "tokenizer_config.json", {"chat_template": TEMPLATE})
    return folder


def read_tensors(path):
    """By the `gguf` package's reader and decoders: each tensor's type and values."""
    return {
        tensor.name: (tensor.tensor_type.name, gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(path).tensors
    }
