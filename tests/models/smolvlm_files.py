"""A tiny random SmolVLM, saved by transformers with its processor."""

import torch
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import (
    Idefics3Config,
    Idefics3ForConditionalGeneration,
    Idefics3ImageProcessorPil,
    Idefics3Processor,
    PreTrainedTokenizerFast,
)

from tests.models.vision_oracles import Seen, noise, user

TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}:"
    "{% if m.content[0].type != 'image' %} {% endif %}"
    "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
"""As in the files that were first published, it reads every content as a list of parts."""
TILE, ROWS = 16, 4
MARKERS = [
    *("<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)),
]


def byte_tokenizer(markers):
    """One token for each byte, one for two line breaks, and the markers."""
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    tokenizer = Tokenizer(models.BPE({x: id for id, x in enumerate(letters)}, [("Ċ", "Ċ")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(markers)
    return tokenizer


def tiny_processor(longest=3 * TILE):
    pictures = Idefics3ImageProcessorPil(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": TILE},
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.4, 0.2],
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer(MARKERS), eos_token="<end_of_utterance>"
    )
    return Idefics3Processor(pictures, tokenizer, image_seq_len=ROWS, chat_template=TEMPLATE)


def processed(processor, messages):
    parts = [part for message in messages for part in message["content"]]
    images = [Image.fromarray(part["image"]) for part in parts if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return processor(text=text, images=[images], return_tensors="pt")


@torch.no_grad()
def saved_smolvlm(folder, seed=0, width=32):
    processor = tiny_processor()
    heads = {"num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 64}
    text = {"model_type": "llama", "vocab_size": 288, "max_position_embeddings": 512}
    config = Idefics3Config(
        text_config=heads | text | {"hidden_size": width, "pad_token_id": None},
        vision_config=heads | {"hidden_size": 32, "image_size": TILE, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )
    oracle = Idefics3ForConditionalGeneration(config).eval()
    torch.manual_seed(seed)
    for name, values in oracle.state_dict().items():
        values.normal_(float("norm" in name and name.endswith("weight")), 0.15)
    oracle.save_pretrained(folder)
    processor.save_pretrained(folder)
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Dots."}]}
    messages = [user(noise(23, 41), "What?"), answer, user("And\0", noise(70, 19, 1), "\nthis?")]
    inputs = processed(processor, messages)
    return Seen(
        folder, {}, messages, inputs["input_ids"][0].tolist(), oracle(**inputs).logits[0].numpy()
    )
