"""pocket-tts: a transformer over a voice, a text and the speech so far. It scores no tokens: its
last state conditions a flow head, which gives the codec's next latent."""

from __future__ import annotations

from ferrule import ir, nn
from ferrule.ir import Tensor
from ferrule.models import pocket_codec, pocket_flow
from ferrule.nn import Rope, Rotation, Settings, Step, Weights
from ferrule.nn.decoder import Config, join, project
from ferrule.nn.streaming import Stream
from ferrule.nn.vision import mlp

VOICE_BOS, AUDIO_BOS = "<|bos_before_voice|>", "<|audio_bos|>"
END_THRESHOLD = -4.0
LEAST_FRAMES = 6
"""The end of speech is not looked for in so many first frames."""


def block(x: Tensor, w: Weights, cfg: Config, step: Step, layer: int, rotate: Rotation) -> Tensor:
    q, k, v = project(nn.layer_norm(x, w.attn_norm, cfg.eps), w, cfg)
    x = x + join(step.attend(layer, rotate(q), rotate(k), v, scale=cfg.head_dim**-0.5), w, cfg)
    return x + mlp(nn.layer_norm(x, w.ffn_norm, cfg.eps), w.ffn_up, w.ffn_down, "gelu_tanh")


class Backbone:
    def __init__(self, settings: Settings, w: Weights) -> None:
        self.w = w
        self.cfg = cfg = Config.read(settings, eps="attention.layer_norm_epsilon")
        self.embeddings = w.token_embd.weight(None, cfg.width)
        self.vocabulary = self.embeddings.type.bounds[0]
        self.rope = Rope.load(settings, w, cfg.head_dim, adjacent=True)

    def embed(self, tokens: Tensor) -> Tensor:
        return ir.gather(self.embeddings, tokens)

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        rotate = self.rope.at(step)
        for layer in range(self.cfg.layers):
            x = block(x, self.w.blk[layer], self.cfg, step, layer, rotate)
        return nn.layer_norm(x, self.w.output_norm, self.cfg.eps)


class Generator:
    """The projector `pockettts_gen`, for a backbone that is `width` wide."""

    def __init__(self, settings: Settings, w: Weights, width: int) -> None:
        self.w = w.a.gen
        self.cfg = pocket_codec.Config.read(settings, w)
        self.latent = self.w.input_linear.weight(width, None).width

    def embed(self, latents: Tensor) -> Tensor:
        return nn.linear(latents, self.w.input_linear)

    def end_score(self, hidden: Tensor) -> Tensor:
        return nn.linear(hidden, self.w.out_eos, 1)

    def sample(self, hidden: Tensor, noise: Tensor) -> Tensor:
        return pocket_flow.sample(hidden, noise, self.w.flow)

    def decode(self, latents: Tensor, stream: Stream) -> Tensor:
        deviation, mean = (self.w.tensor(name, self.latent) for name in ("emb_std", "emb_mean"))
        return pocket_codec.decode(latents * deviation + mean, self.w.wav, self.cfg, stream)


class VoiceEncoder:
    """The projector `pockettts_spkenc`: from sound to a row of the backbone's for each frame."""

    def __init__(self, settings: Settings, w: Weights, width: int) -> None:
        self.w = w.a
        self.cfg = pocket_codec.Config.read(settings, w)
        self.width = width

    def encode(self, samples: Tensor, stream: Stream) -> Tensor:
        latents = pocket_codec.encode(samples, self.w, self.cfg, stream)
        return nn.linear(latents, self.w.speaker_proj, self.width)
