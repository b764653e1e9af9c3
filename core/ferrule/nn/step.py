"""The two sides of the line between an architecture and the engine."""

from __future__ import annotations

from typing import Protocol, runtime_checkable

from ferrule.ir import Tensor


class Step(Protocol):
    """A batch of tokens from any number of sequences, and the only way to their past."""

    @property
    def tokens(self) -> Tensor:
        """i32[tokens]."""

    @property
    def positions(self) -> Tensor:
        """i32[tokens]."""

    @property
    def coordinates(self) -> Tensor:
        """i32[tokens, 3]: time, height and width. In text, each is the position."""

    def expose(self, layer: int, x: Tensor) -> None:
        """Names a layer's input, for a drafter to read. If none does, it costs nothing."""

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        window: int = 0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attention over each token's sequence so far, or in an encoder over all of it. q, k and
        v are [tokens, heads, head_dim]. Only the last `window` keys are seen, and kept."""

    def recall(self, layer: int, q: Tensor, *, scale: float) -> Tensor:
        """The same over the keys, values and window that an earlier layer gave to `attend`."""

    def convolve(self, layer: int, x: Tensor, w: Tensor) -> Tensor:
        """`ir.causal_conv` along each sequence. A layer may have several."""

    def delta_net(self, layer: int, *inputs: Tensor, eps: float) -> Tensor:
        """`ir.delta_net` along each sequence. The inputs are the op's, from q on."""


class Encoder(Protocol):
    """An architecture, bound to one checkpoint, that gives a vector for each token."""

    @property
    def context(self) -> int:
        """The length that it was trained for."""

    @property
    def vocabulary(self) -> int: ...

    def embed(self, tokens: Tensor) -> Tensor: ...

    def hidden(self, x: Tensor, step: Step) -> Tensor:
        """From embeddings to the last layer's output."""

    def features(self, hidden: Tensor) -> Tensor:
        """What `Model.embed` pools: the last layer's output, through any final norm."""


@runtime_checkable
class Network(Encoder, Protocol):
    """One that also scores the next token, and so does not look ahead."""

    def logits(self, hidden: Tensor) -> Tensor: ...
