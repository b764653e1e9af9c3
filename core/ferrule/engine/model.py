"""A loaded model: text and options in, results out."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, Unpack, overload

import numpy as np

from ferrule.engine.info import ModelInfo, describe
from ferrule.engine.intake import Intake, Messages, Prompt
from ferrule.engine.keywords import ChatKeywords, GenerationKeywords, SpeechKeywords
from ferrule.engine.loop import Engine
from ferrule.engine.options import Scales
from ferrule.engine.pictured import stretches_of
from ferrule.engine.pooling import pooling, unit
from ferrule.engine.request import Request
from ferrule.engine.results import Piece, Result
from ferrule.engine.stream import Stream
from ferrule.errors import ContextError, InputError, ModelError, located
from ferrule.ir import Array
from ferrule.media.sound import Sound, SoundSource
from ferrule.scheduler import Placement
from ferrule.weights import Checkpoint

if TYPE_CHECKING:
    from ferrule.engine.saved import SavedStates


class Model:
    """Made by `runtime.load`. Threads may share one: their requests run as one batch."""

    info: ModelInfo
    fitted: Mapping[str, Any]
    """The load options that were chosen to fit the free memory. Empty if none had to be."""
    voices: tuple[str, ...] = ()
    """The names of those that a speech model comes with. The first is the default."""

    def __init__(self, checkpoint: Checkpoint, engine: Engine, fitted: Mapping[str, Any]) -> None:
        self._engine = engine
        self._checkpoint: Checkpoint | None = checkpoint
        self.fitted = fitted
        self._saved: SavedStates | None = None
        self._intake = Intake(checkpoint, engine)
        self.info = replace(
            describe(checkpoint, engine.context, engine.vocabulary),
            adapters=tuple((adapter.path, adapter.scale) for adapter in engine.roster.adapters),
            modalities=("text", "image") if self._intake.sees else ("text",),
        )

    @property
    def placement(self) -> Placement:
        """Where the ops of a decode step and of any projector run, and what any plan decomposes
        or runs on the host."""
        placement, gallery = self._engine.scheduler.placement, self._engine.gallery
        ops = Counter(placement.ops)
        for each in gallery.placements if gallery else ():
            ops.update(each.ops)
        return replace(placement, ops=dict(ops))

    @overload
    def generate(
        self,
        prompt: Prompt,
        *,
        stream: Literal[False] = False,
        **options: Unpack[GenerationKeywords],
    ) -> Result: ...
    @overload
    def generate(
        self, prompt: Prompt, *, stream: Literal[True], **options: Unpack[GenerationKeywords]
    ) -> Stream[Piece]: ...
    @overload
    def generate(
        self, prompt: Prompt, *, stream: bool, **options: Unpack[GenerationKeywords]
    ) -> Result | Stream[Piece]: ...
    def generate(
        self, prompt: Prompt, *, stream: bool = False, **options: Any
    ) -> Result | Stream[Piece]:
        """Continues a text or a list of token ids, with no chat template.

        The usual options are `max_tokens`, `temperature`, `seed`, `stop` and `json_schema`.
        """
        return self._answer(self._intake.request(prompt, self._intake.options(options)), stream)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[False] = False, **options: Unpack[ChatKeywords]
    ) -> Result: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Unpack[ChatKeywords]
    ) -> Stream[Piece]: ...
    @overload
    def chat(
        self, messages: Messages, *, stream: bool, **options: Unpack[ChatKeywords]
    ) -> Result | Stream[Piece]: ...
    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Result | Stream[Piece]:
        """Answers a conversation, laid out by the model's own chat template.

        It takes the options of `generate`, with `tools` among them.
        """
        parsed = self._intake.options(options)
        prompt = self._intake.chat_prompt(messages, template_variables, parsed.tools)
        return self._answer(self._intake.request(prompt, parsed, chat=True), stream)

    def generate_batch(
        self, prompts: Sequence[Prompt], **options: Unpack[GenerationKeywords]
    ) -> list[Result]:
        """Continues several prompts together, which is faster than one by one."""
        if isinstance(prompts, str) or not np.iterable(prompts):
            raise InputError("generate_batch takes a list of prompts; for one, use generate.")
        parsed, requests = self._intake.options(options), []
        for index, prompt in enumerate(prompts):
            with located(f"prompts[{index}]"):  # Not the request: its faults are the options'.
                ids = self._intake.encoded(prompt)
            requests.append(self._intake.request(ids, parsed))
        return self._engine.complete(requests)

    @overload
    def speak(
        self, text: str, *, stream: Literal[False] = False, **options: Unpack[SpeechKeywords]
    ) -> Sound: ...
    @overload
    def speak(
        self, text: str, *, stream: Literal[True], **options: Unpack[SpeechKeywords]
    ) -> Stream[Sound]: ...
    @overload
    def speak(
        self, text: str, *, stream: bool, **options: Unpack[SpeechKeywords]
    ) -> Sound | Stream[Sound]: ...
    def speak(
        self, text: str, *, voice: SoundSource | None = None, stream: bool = False, **options: Any
    ) -> Sound | Stream[Sound]:
        """Says a text, if it is a speech model. `voice` is one of `voices`, or a recording."""
        said = self._speak(text, voice, stream, options)
        return said if isinstance(said, Sound) else Stream(said)

    def tokenize(
        self, text: str, add_special: bool = True, parse_special: bool = True
    ) -> list[int]:
        """`add_special` adds any start token, and `parse_special` reads markers as their tokens."""
        return self._intake.tokenizer.encode(text, add_special, parse_special)

    def detokenize(self, ids: Sequence[int]) -> str:
        """The text of these ids, markers included. Ids that are scored but no token give none."""
        padding = range(self._intake.tokenizer.size, self.info.vocabulary)
        if padding and np.iterable(ids):
            ids = [t for t in ids if not (isinstance(t, int | np.integer) and int(t) in padding)]
        return self._intake.tokenizer.decode(ids)

    def logits(self, ids: Sequence[int], *, lora: Scales | None = None) -> Array:
        """float32[len(ids), vocabulary]: row i scores the token after `ids[i]`."""
        self._intake.require_decoder()
        checked = self._intake.checked(ids)
        return self._engine.logits(checked, self._intake.conditions(checked, lora))

    def embed(self, texts: Sequence[Prompt], *, lora: Scales | None = None) -> Array:
        """float32[len(texts), width]: a vector of length 1 for each text or list of token ids."""
        return self._embed(texts, lambda: None, lora)

    def _embed(
        self, texts: Sequence[Prompt], check: Callable[[], None], lora: Scales | None = None
    ) -> Array:
        """`check` may end it between steps, by raising."""
        if isinstance(texts, str) or not np.iterable(texts):
            raise InputError("embed takes a list of texts; for one, use embed([text])[0].")
        engine, metadata = self._engine, self.info.metadata
        engine.check()
        encoded: list[list[int]] = []
        for index, text in enumerate(texts):
            if stretches_of(text):
                raise InputError(f"texts[{index}] carries a picture, and embed takes only text.")
            try:
                with located(f"texts[{index}]"):
                    encoded.append(self._intake.encoded(text))
            except ContextError as error:
                raise ContextError(
                    f"texts[{index}] is longer than the context of {engine.context:,} tokens. "
                    "Split it into shorter ones.",
                    error.tokens,
                    error.context,
                ) from None
        pool = pooling(metadata, engine.causal)

        def checked(rows: Array) -> Array:
            check()
            return pool(rows)

        vectors = [*map(unit, engine.pooled(encoded, checked, engine.roster.conditions(lora)))]
        width = metadata.get(f"{self.info.architecture}.embedding_length", 0)
        return np.stack(vectors) if vectors else np.empty((0, width), np.float32)

    def save_state(
        self, path: str | os.PathLike[str], prompt: Prompt, *, lora: Scales | None = None
    ) -> None:
        """Writes what the model computes for a text or a list of token ids."""
        saved, ids = self._saved_states(), self._intake.encoded(prompt)
        saved.save(path, ids, self._intake.conditions(ids, lora))

    def restore_state(
        self, path: str | os.PathLike[str], *, lora: Scales | None = None
    ) -> list[int]:
        """Puts a saved state in the prefix cache, and gives its token ids."""
        return self._saved_states().restore(path, self._engine.roster.conditions(lora))

    def close(self) -> None:
        """Frees the weights, the cache and the threads."""
        self._checkpoint = self._saved = None
        self._engine.guard.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self.info.path} ({self.info.architecture}, {self.info.file_type})>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model cannot be pickled or copied. Load it in each process.")

    def _saved_states(self) -> SavedStates:
        from ferrule.engine.saved import SavedStates  # Most programs need none.

        checkpoint = self._checkpoint
        self._engine.check()
        self._intake.require_decoder()
        assert checkpoint
        saved = self._saved = self._saved or SavedStates(self._engine, checkpoint)
        return saved

    def _speak(
        self, text: str, voice: SoundSource | None, stream: bool, given: Mapping[str, Any]
    ) -> Sound | Generator[Sound, None, None]:
        raise ModelError(
            f"{self.info.path} is a text model ({self.info.architecture}), and cannot speak. Use a "
            "speech model, such as pocket-tts."
        )

    def _answer(self, request: Request, stream: bool) -> Result | Stream[Piece]:
        if stream:
            return Stream(self._engine.stream(request), request.cancel)
        return self._engine.complete([request])[0]
