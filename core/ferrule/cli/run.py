"""`ferrule run`: one streamed answer, or a chat."""

import contextlib
import importlib
import json
import sys
from dataclasses import asdict, dataclass, field
from typing import Annotated

import typer

from ferrule import runtime
from ferrule.cli import flags
from ferrule.cli.loading import devices_of, load_model
from ferrule.cli.terminal import note, show, show_json
from ferrule.engine.options import GenerationOptions
from ferrule.errors import ContextError, InputError


@flags.grouped(load=flags.LOAD, generation=flags.GENERATION)
def run(
    source: flags.Source,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="By default, piped input; failing that, a chat."),
    ] = None,
    *,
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
    for flag, value in ("--system", system), ("--template-variables", template_variables):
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
    if prompt is None and not (sys.stdin and sys.stdin.isatty()):
        prompt = _piped_prompt()
    with load_model(source, load) as model:
        history = [] if system is None else [{"role": "system", "content": system}]
        conversation = Conversation(model, generation, raw, as_json, history)
        if prompt is None:
            _chat(conversation)
        else:
            conversation.answer(prompt)


@dataclass(frozen=True)
class Conversation:
    model: runtime.Model
    options: flags.Values
    raw: bool
    """Whether each prompt is continued on its own, with no template and so no history."""
    as_json: bool = False
    history: list[dict[str, str]] = field(default_factory=list)

    def answer(self, prompt: str) -> None:
        """Streams an answer. What was shown of it joins the history, even if it is interrupted."""
        question = {"role": "user", "content": prompt}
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


def _piped_prompt() -> str:
    prompt = ""
    try:
        if sys.stdin:
            with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as piped:
                prompt = piped.read().removesuffix("\n")
    except UnicodeDecodeError as error:
        raise InputError(f"Standard input is not UTF-8 text: {error}.") from None
    if not prompt.strip():
        raise InputError("There is no prompt: give one as an argument, or on standard input.")
    return prompt


def _chat(conversation: Conversation) -> None:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # Gives `input` line editing, where Python has it.
    note("Ctrl-C stops an answer, and Ctrl-D ends the chat.")
    while (prompt := _ask()) is not None:
        try:
            if prompt.strip():
                conversation.answer(prompt)
        except KeyboardInterrupt:
            note("(stopped)")
        except ContextError as error:
            note(f"error: {error} Earlier turns count towards it.")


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
