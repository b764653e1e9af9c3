"""Vocabularies for the tests: real ones from the hub and small trained ones, as GGUF metadata."""

import io
import json
from functools import cache
from pathlib import Path

import sentencepiece
import tokenizers
from huggingface_hub import hf_hub_download
from hypothesis import settings
from hypothesis import strategies as st

from ferrule.text import Tokenizer

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
BERT = "google-bert/bert-base-uncased"

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, BYTE = 1, 2, 3, 4, 6

CORPUS = [
    "The sky is blue because the air scatters short waves more than long ones.",
    "She said: it's 1234 metres to the harbour, and we'll be there by 10 o'clock.",
    "def mean(values):    return sum(values) / len(values)  # <b>bold</b> [INST]",
    "Où est la gare ? Der Bär läuft. Привет, мир! 天空是蓝色的。",
]
FRAGMENTS = [
    *" ".join(CORPUS).split(),
    *[" ", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\0", "\x1b", "\x1c", "\xa0", "\u2028"],
    *["'S", "'ll", "7", "2024", "٣", "e\u0301", "🦙", "👩‍🚀", "ǅ", "<", "|", ">", "<|", "\ufffd"],
]

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def texts(*extra):
    letters = st.characters(codec="utf-8", exclude_characters="▁")
    pieces = [st.sampled_from(FRAGMENTS), st.sampled_from(FRAGMENTS + list(extra) * 20), letters]
    return st.lists(st.one_of(pieces), max_size=14).map("".join)


def ggml(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def from_json(source, **fields):
    return Tokenizer({"tokenizer.huggingface.json": source} | ggml(**fields))


@cache
def hub_text(repo, name="tokenizer.json"):
    return Path(hf_hub_download(repo, name)).read_text(encoding="utf-8")


@cache
def oracle(repo):
    return tokenizers.Tokenizer.from_str(hub_text(repo))


def arrays(source):
    """The vocabulary arrays that a converter writes for a tokenizer.json."""
    config = json.loads(source)
    model, added = config["model"], config["added_tokens"]
    ids = model["vocab"] | {entry["content"]: entry["id"] for entry in added}
    kinds = {entry["content"]: CONTROL if entry["special"] else USER_DEFINED for entry in added}
    tokens = sorted(ids, key=ids.get)
    merges = [m if isinstance(m, str) else " ".join(m) for m in model.get("merges", [])]
    return ggml(tokens=tokens, token_type=[kinds.get(t, NORMAL) for t in tokens], merges=merges)


@cache
def hub_metadata(repo):
    metadata = arrays(hub_text(repo))
    if repo == SMOLLM:
        return metadata | ggml(model="gpt2", pre="smollm", bos_token_id=1, eos_token_id=2)
    if repo == GPT2:
        return metadata | ggml(model="gpt2", pre="gpt-2", bos_token_id=50256, eos_token_id=50256)
    typed = zip(*(metadata[key] for key in ggml(tokens=0, token_type=0)), strict=True)
    tokens = [t if k == CONTROL else t[2:] if t[:2] == "##" else "▁" + t for t, k in typed]
    return metadata | ggml(model="bert", tokens=tokens)


@cache
def hub_tokenizer(repo, form="gguf"):
    return Tokenizer(hub_metadata(repo)) if form == "gguf" else from_json(hub_text(repo))


@cache
def trained_sentencepiece(prefix=True):
    """A model trained with Llama 2's options, and its metadata."""
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=file,
        model_type="bpe",
        vocab_size=480,
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=prefix,
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        control_symbols=["<|user|>", "<|end|>"],
        num_threads=1,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())
    tests = {UNKNOWN: model.is_unknown, CONTROL: model.is_control, BYTE: model.is_byte}
    ids = range(model.vocab_size())
    return model, ggml(
        model="llama",
        tokens=[model.id_to_piece(i) for i in ids],
        scores=[model.get_score(i) for i in ids],
        token_type=[next((kind for kind in tests if tests[kind](i)), NORMAL) for i in ids],
        add_space_prefix=prefix,
    )


def byte_metadata(control=(), user=(), **fields):
    """A byte-level vocabulary with no merges. Its added tokens start at id 256."""
    tokens = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *control, *user]
    kinds = [NORMAL] * 256 + [CONTROL] * len(control) + [USER_DEFINED] * len(user)
    plain = ggml(model="gpt2", pre="gpt-2", tokens=tokens, token_type=kinds, merges=[])
    return plain | ggml(**fields)
