"""`ferrule run`: one streamed answer, or a chat."""

import contextlib
import importlib
import json
import shlex
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule import runtime
from ferrule.cli import flags
from ferrule.cli.loading import devices_of, load_model
from ferrule.cli.terminal import note, read_piped, show, show_json
from ferrule.engine.options import GenerationOptions
from ferrule.errors import ContextError, InputError
from ferrule.media.pictures import Picture, open_picture

_IMAGE = "/image"


@flags.grouped(load=flags.LOAD, generation=flags.GENERATION)
def run(
    source: flags.Source,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="By default, piped input; failing that, a chat."),
    ] = None,
    *,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", metavar="<file>", help="A picture to ask about. May be repeated."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, with no chat template.")
    ] = False,
    template_variables: Annotated[
        str | None, typer.Option(help='JSON for the chat template: {"enable_thinking": false}.')
    ] = None,
    as_json: flags.Json = False,
    load: flags.Values,
    generation: flags.Values,
) -> None:
    """Stream an answer to a prompt, or chat."""
    templated = {"--image": images, "--system": system, "--template-variables": template_variables}
    for flag, value in templated.items():
        if raw and value is not None:
            raise InputError(f"{flag} needs the chat template, which --raw skips. Leave one out.")
    if not as_json and (generation["logprobs"], generation["prompt_logprobs"]) != (None, None):
        raise InputError("Log probabilities are shown only with --json.")
    GenerationOptions(**generation)  # A bad flag should not have to wait for a download.
    if template_variables is not None:
        generation["template_variables"] = flags.from_json(
            template_variables, "--template-variables"
        )
    devices_of(load)
    pictures = [*map(open_picture, images or ())]
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = read_piped().removesuffix("\n")
        if not prompt.strip():
            raise InputError("There is no prompt: give one as an argument, or on standard input.")
    with load_model(source, load) as model:
        history = [] if system is None else [{"role": "system", "content": system}]
        conversation = Conversation(model, generation, raw, as_json, history)
        if pictures and not conversation.sees:
            raise InputError(
                f"{source} takes only text, so it cannot be given an --image. If the model has a "
                "projector, name that file with --mmproj."
            )
        if prompt is None:
            _chat(conversation, pictures)
        else:
            conversation.answer(prompt, pictures)


@dataclass(frozen=True)
class Conversation:
    model: runtime.Model
    options: flags.Values
    raw: bool
    """Whether each prompt is continued on its own, with no template and so no history."""
    as_json: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)

    @property
    def sees(self) -> bool:
        return "image" in self.model.info.modalities and not self.raw

    def answer(self, prompt: str, pictures: Sequence[Picture] = ()) -> None:
        """Streams an answer. What was shown of it joins the history, even if it is interrupted."""
        shown = [{"type": "image", "image": picture} for picture in pictures]
        parts = [*shown, {"type": "text", "text": prompt}]
        question = {"role": "user", "content": parts if pictures else prompt}
        if self.raw:
            pieces = self.model.generate(prompt, stream=True, **self.options)
        else:
            pieces = self.model.chat([*self.history, question], stream=True, **self.options)
        texts = []
        try:
            for piece in pieces:
                texts.append(piece.text)
                if not self.as_json:
                    note(piece.reasoning, end="")
                    show(piece.text, end="")
        finally:
            self.history.extend([question, {"role": "assistant", "content": "".join(texts)}])
            if not self.as_json:
                show()
        assert piece.result
        if self.as_json:
            show_json(asdict(piece.result))
        for call in () if self.as_json else piece.result.tool_calls:
            show(json.dumps(asdict(call)))
        note(_summary(piece.result, self.model.info.context))


def _chat(conversation: Conversation, pictures: list[Picture]) -> None:
    """`pictures` go with the next question."""
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing, where Python has it.
    note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    if conversation.sees:
        note(f"{_IMAGE} FILE adds a picture to the next question.")
    while (prompt := _ask()) is not None:
        try:
            if prompt.split(maxsplit=1)[:1] == [_IMAGE]:
                pictures.append(_picture(conversation, prompt.strip().removeprefix(_IMAGE).strip()))
            elif prompt.strip():
                # Or one that is refused would come back with every question.
                shown, pictures = pictures, []
                conversation.answer(prompt, shown)
        except KeyboardInterrupt:
            note("(stopped)")
        except ContextError as error:
            note(f"error: {error} Earlier turns count towards it.")
        except InputError as error:
            note(f"error: {error}")


def _picture(conversation: Conversation, path: str) -> Picture:
    if not conversation.sees:
        raise InputError("Pictures need a model that can see, with its --mmproj, and no --raw.")
    if not path:
        raise InputError(f"{_IMAGE} takes a file, as in {_IMAGE} photo.jpg.")
    # A terminal quotes or escapes the name of a file that is dropped on it.
    with contextlib.suppress(ValueError, OSError):
        if not Path(path).exists() and len(words := shlex.split(path)) == 1:
            (path,) = words
    picture = open_picture(path)
    height, width, _ = picture.pixels.shape
    note(f"Added a picture of {width} x {height} pixels.")
    return picture


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        note("> ", end="")  # `input` would put it among the redirected answers.
        return input()
    except EOFError:
        note("")
        return None


def _summary(result: runtime.Result, context: int) -> str:
    stats, count = result.stats, len(result.tokens)
    summary = f"prompt: {stats.prompt_tokens} tokens"
    if stats.cached_tokens:
        summary += f" ({stats.cached_tokens} cached)"
    if stats.prompt_seconds:
        summary += f", {(stats.prompt_tokens - stats.cached_tokens) / stats.prompt_seconds:.1f}/s"
    summary += f"; answer: {count} tokens"
    if count > 1:  # The first token is part of the prompt's time.
        summary += f", {(count - 1) / stats.decode_seconds:.1f}/s"
    if stats.drafted:
        summary += f"; drafted: {stats.drafted}, accepted: {stats.accepted}"
    if result.finish_reason == "length":
        full = stats.prompt_tokens + count >= context
        summary += "; the context is full" if full else "; cut off by --max-tokens"
    return summary
