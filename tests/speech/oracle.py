"""A tiny random pocket-tts in transformers, and the sound that it makes."""

import functools
import io
from dataclasses import dataclass
from unittest import mock

import numpy as np
import sentencepiece
import torch
import transformers

RATE, FRAME = 24_000, 1920
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then it sleeps.",
    "Hello there! How are you today? I am very well, thank you.",
    "It costs 3.50 now: that is more than it was, but less than it will be...",
    "She sells sea shells on the shore; the shells that she sells are hers.",
    "A voice, a text and the speech so far go in. One frame comes out.",
]
TINY = {
    "backbone": {
        "hidden_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 192,
    },
    "flow": {"hidden_size": 48, "num_hidden_layers": 2, "frequency_embedding_size": 16},
    "codec": {
        "hidden_size": 128,
        "upsample_groups": 128,
        "num_filters": 4,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "intermediate_size": 96,
    },
}
REAL = {"backbone": {}, "flow": {}, "codec": {}}
"""transformers' defaults are the sizes of the 6-layer releases."""


@functools.cache
def pieces(**changes):
    options = {
        "vocab_size": 340,
        "hard_vocab_limit": False,
        "byte_fallback": True,
        "normalization_rule_name": "identity",
        "remove_extra_whitespaces": False,
    }
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS * 3),
        model_writer=file,
        num_threads=1,
        minloglevel=2,
        **options | changes,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=file.getvalue())


def recording(seconds, rate=RATE):
    """Tones that swell and fade, below 2 kHz, and the same at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    tones = sum(np.sin(2 * np.pi * pitch * time + pitch) for pitch in (170, 433, 911, 1790))
    return (0.2 * tones * np.sin(np.pi * time / seconds) ** 2).astype(np.float32)


@dataclass(frozen=True)
class Oracle:
    model: torch.nn.Module
    codec: torch.nn.Module

    @torch.no_grad()
    def latents_of(self, samples):
        given = transformers.PocketTTSFeatureExtractor()(samples, sampling_rate=RATE)
        return self.codec.encode(given["input_values"]).latents

    @torch.no_grad()
    def rows_of(self, samples):
        return self.model.model.audio_prompt_proj(self.latents_of(samples))[0].numpy()

    @torch.no_grad()
    def speak(self, lines, voice=None, temperature=0.0, seed=0, after_end=None, voice_bos=True):
        """`lines` are prepared texts. All of a line's frames are decoded at once."""
        config, random, sounds = self.model.config, np.random.default_rng(seed), []
        start, given = [], {}
        if voice is not None:
            given["audio_prompt_latents"] = latents = self.latents_of(voice)
            start = [config.audio_prompt_bos_token_id] * voice_bos
            start += [config.audio_prompt_token_id] * latents.shape[1]

        def noise(*shape, **_):
            return torch.from_numpy(random.standard_normal(shape, np.float32))

        for line in lines:
            ids = torch.tensor([[*start, *pieces().encode(line), config.audio_bos_token_id]])
            with mock.patch("torch.randn", noise):
                (latents,) = self.model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    frames_after_eos=after_end or (4 if len(line.split()) <= 4 else 2),
                    **{"do_sample": True, "temperature": temperature} if temperature else {},
                    **given,
                )
            sounds.append(self.codec.decode(latents[None]).audio_values[0, 0].numpy())
            sounds[-1][:120] *= np.linspace(0, 1, 120)  # As the processor's `decode` does.
        return np.concatenate(sounds).clip(-1, 1)


@functools.cache
def oracle(flow_type="lsd", end_bias=-4.7, real=False):
    """With the usual `end_bias` a line ends after some frames. With a far lower one it never
    does."""
    sizes, count = REAL if real else TINY, pieces().vocab_size()
    width = sizes["backbone"].get("hidden_size", 1024)
    config = transformers.PocketTTSConfig(
        **sizes["backbone"],
        flow_head_config=sizes["flow"] | {"condition_dim": width, "flow_type": flow_type},
        vocab_size=count + 4,
        audio_prompt_token_id=count,
        audio_latent_token_id=count + 1,
        audio_prompt_bos_token_id=count + 2,
        audio_bos_token_id=count + 3,
    )
    codec_config = transformers.PocketTTSAudioTokenizerConfig(**sizes["codec"])
    with torch.random.fork_rng(), torch.no_grad():
        model = transformers.PocketTTSForConditionalGeneration(config).eval()
        codec = transformers.PocketTTSAudioTokenizerModel(codec_config).eval()
        torch.manual_seed(0)
        for name, values in (model.state_dict() | codec.state_dict()).items():
            if values.is_floating_point():
                _randomise(name, values)
        model.eos_head.bias.fill_(end_bias)
        for values in codec.decoder.decoder_seanet.layers[-1].parameters():
            values /= 8  # So that next to no sample is clipped.
    return Oracle(model, codec)


def _randomise(name, values):
    """Leaves no 0 or 1, which would hide a tensor that is misread or not read at all."""
    if name.endswith(("norm.weight", ".scale", "latent_std", "freqs")):
        values.uniform_(0.5, 1.5)
    elif values.ndim == 1:
        values.normal_(0, 0.2)
    elif "embed_tokens" in name:
        values.normal_(0, 1)
    else:
        transposed = name.startswith("decoder.decoder_seanet") and values.shape[-1] in (8, 10, 12)
        inputs = 2 * len(values) if transposed else 2 if "upsample" in name else values[0].numel()
        values.normal_(0, 0.8 * inputs**-0.5)
    if values.ndim == 3:  # llama.cpp's converter writes convolutions in f16, whatever is asked.
        values.copy_(values.half())
