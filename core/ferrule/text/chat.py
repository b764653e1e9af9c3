"""A conversation to token ids, through the model's own chat template."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ferrule.errors import InputError, ModelError
from ferrule.text.fields import Fields
from ferrule.text.formats import choose_format
from ferrule.text.history import arranged
from ferrule.text.messages import Message, plain_messages
from ferrule.text.pictures import Shown, as_parts, check_in, redeem, ticket
from ferrule.text.quoting import Quoter
from ferrule.text.tokenizer import Tokenizer
from ferrule.text.tools import plain_tools

if TYPE_CHECKING:
    from jinja2 import Template

_ADVICE = "Write the prompt yourself and use generate(), or --raw on the command line."
_GREETING = [{"role": "user", "content": "Hi"}]
_SECONDS = 0.5
_SECONDS_EACH = 0.01
"""More for each message and each tool."""


class ChatTemplate:
    """The template in a model's metadata. It is read and compiled on first use."""

    def __init__(
        self,
        metadata: Mapping[str, Any],
        tokenizer: Tokenizer,
        context: int | None = None,
        now: datetime | None = None,
    ) -> None:
        """`now` stops the clock of a template that writes the date."""
        self._clock = {"strftime_now": now.strftime} if now else {}
        self._context = context
        self._metadata = metadata
        self._tokenizer = tokenizer
        self._compiled: dict[str, Template] = {}
        self._probed: dict[tuple[str, bool], str] = {}

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> list[int]:
        """The prompt for `messages`. Only the template can write a marker; theirs stay text."""
        return self.ids(self.render(messages, add_generation_prompt, **variables))

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        /,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> str:
        """The prompt's text, with stand-ins for the markers that the messages quote."""
        return self.illustrated(messages, None, add_generation_prompt, **variables)[0]

    def illustrated(
        self,
        messages: Sequence[Mapping[str, Any]],
        placeholder: str | None,
        /,
        add_generation_prompt: bool = True,
        **variables: Any,
    ) -> tuple[str, list[Shown]]:
        """`render`, with the `placeholder` once for each picture, and the pictures in its order."""
        if "messages" in variables:
            raise InputError('A template variable cannot be named "messages".')
        tools = variables.pop("tools", None)
        tools = [] if tools is None else plain_tools(tools)
        form, plain = choose_format(self._metadata, bool(tools)), plain_messages(messages)
        if (shown := check_in(plain)) and placeholder is None:
            raise InputError(
                "The messages have a picture, and this model takes only text. If it can see, load "
                "it with its projector, as mmproj."
            )
        plain, key = arranged(plain, tools, form), form.template
        if tools and form.native:
            variables["tools"] = tools

        def rendered(messages: list[Message]) -> str:
            return self._rendered(key, add_generation_prompt, {"messages": messages, **variables})

        always = self._needs_parts(key)
        typed, numbers = as_parts(plain, always)
        if not (shown and placeholder):
            return rendered(typed), []
        spelling = self._probe(key, picture=True)
        if placeholder in spelling:
            prompt = rendered(typed)
            if len(numbers) == len(shown) == prompt.count(placeholder):
                return prompt, [shown[number] for number in numbers]
        spelling = spelling.strip() if spelling.count(placeholder) == 1 else placeholder
        # The template has no place for a picture, or none in some role, so they go in the text.
        texts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in plain]
        prompt, shown = redeem(rendered(texts if always else plain), spelling, shown)
        if prompt.count(placeholder) != len(shown):
            raise _broken(ValueError(f"it writes {placeholder} where there is no picture"))
        return prompt, shown

    def ids(self, rendered: str) -> list[int]:
        tokenizer = self._tokenizer
        parts = tokenizer.marker_pattern.split(rendered)
        ids = tokenizer.encode_parts(list(map(self._quoter.restore, parts)), self._context)
        return tokenizer.with_bos(ids)

    def quoted(self, text: str) -> str:
        """A message's text as `render` has it."""
        return str(self._quoter.hide(text, "A message"))

    @cached_property
    def _quoter(self) -> Quoter:
        return Quoter(self._tokenizer)

    @cached_property
    def _defaults(self) -> dict[str, str | None]:
        tokenizer, fields = self._tokenizer, Fields(self._metadata)
        tokens = {
            "bos_token": tokenizer.bos,
            "eos_token": tokenizer.eos,
            "unk_token": fields.token("unknown", tokenizer.size),
            "pad_token": fields.token("padding", tokenizer.size),
        }
        names = {
            name: "" if token is None else tokenizer.decode([token])
            for name, token in tokens.items()
        }
        return {"tools": None, "documents": None, **names}

    def _rendered(self, key: str, add_generation_prompt: bool, given: dict[str, Any]) -> str:
        try:
            hidden = {name: self._quoter.hide(value, name) for name, value in given.items()}
        except RecursionError:
            raise InputError("The messages contain themselves, or are nested too deeply.") from None
        defaults = {"add_generation_prompt": add_generation_prompt, **self._defaults}
        return self._prompt(key, defaults | self._clock, hidden)

    def _needs_parts(self, key: str) -> bool:
        """Whether it reads every content as a list of parts, and so writes nothing of a string."""
        source = self._metadata.get(key)
        suspect = isinstance(source, str) and "image" in source and "is string" not in source
        return suspect and not self._probe(key, picture=False) and bool(self._probe(key, True))

    def _probe(self, key: str, picture: bool) -> str:
        """What it writes around and for a picture between two texts, or else for a dash."""
        if (key, picture) not in self._probed:
            before, after = ticket(0), ticket(1)
            texts = [{"type": "text", "text": text} for text in (before, after)]
            content = [texts[0], {"type": "image"}, texts[1]] if picture else f"{before}-{after}"
            try:
                prompt = self._rendered(
                    key, True, {"messages": [{"role": "user", "content": content}]}
                )
            except (InputError, ModelError):
                prompt = ""
            self._probed[key, picture] = prompt.partition(before)[2].rpartition(after)[0]
        return self._probed[key, picture]

    def _template(self, key: str) -> "Template":
        from ferrule.text.sandbox import compile_template

        if key not in self._compiled:
            source = self._metadata.get(key)
            if not isinstance(source, str) or not source.strip():
                raise ModelError(f"The model has no chat template ({key}). {_ADVICE}")
            try:
                self._compiled[key] = compile_template(source)
            except Exception as error:
                raise _broken(error) from error
        return self._compiled[key]

    def _prompt(self, key: str, defaults: dict[str, Any], given: dict[str, Any]) -> str:
        from jinja2.exceptions import SecurityError

        from ferrule.text.sandbox import render

        template = self._template(key)
        seconds = _SECONDS + _SECONDS_EACH * (len(given["messages"]) + len(given.get("tools", ())))
        try:
            return render(template, defaults | given, seconds)
        except InputError as error:
            reason = self._quoter.restore(str(error))
            raise InputError(f"The model's chat template refuses the messages: {reason}") from None
        except (SecurityError, RecursionError, MemoryError) as error:
            raise _broken(error) from error
        except Exception as error:  # A template is a program, and can fail in any way.
            # One that manages a plain greeting is sound, and tripped over what it was given.
            try:
                render(template, defaults | {"messages": _GREETING}, _SECONDS)
            except Exception:
                raise _broken(error) from error
            raise InputError(
                f"The model's chat template cannot render the messages: {error}. "
                "Check that they have the fields that this model expects."
            ) from error


def _broken(error: Exception) -> ModelError:
    reason = str(error).rstrip(".") or type(error).__name__
    return ModelError(f"The model's chat template is broken or unsafe: {reason}. {_ADVICE}")
