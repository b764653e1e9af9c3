"""Reads tool calls, and passes their arguments on as fragments of JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ferrule.text.documents import dumps
from ferrule.text.formats import Calls, Tags
from ferrule.text.parsing import values
from ferrule.text.parsing.parts import Parts, parse_json
from ferrule.text.parsing.scanner import Malformed, Reading, Scanner
from ferrule.text.tools import NAME

_ARGUMENTS = ("arguments", "parameters")


@dataclass
class CallReader:
    scanner: Scanner
    parts: Parts
    form: Calls
    tools: Mapping[str, Mapping[str, Any]]
    """The schema of each tool's arguments."""
    quoted: frozenset[tuple[str, str]] | None = None
    """Under a grammar, the tool and key of each tagged argument that is written as JSON."""
    active: bool = False
    """Within a call, from its trigger on."""
    refused: bool = False
    """Set from outside when the call has strayed from a grammar that it had to follow."""

    def read(self) -> Reading[bool]:
        """Reads what starts at a trigger. What proves to be no call becomes text."""
        scanner, form = self.scanner, self.form
        scanner.record()
        self.active = True
        try:
            yield from scanner.accept(form.trigger)
            yield from scanner.expect(form.begin)
            while True:
                yield from scanner.expect(form.open)
                yield from self._body()
                self._end()
                yield from scanner.finish(form.close)
                if not form.end or (yield from scanner.finish(form.end)):
                    break
                yield from scanner.skip(form.between)
        except Malformed:
            return self._leave(False)
        return self._leave(True)

    def read_message(self, name: str) -> Reading[bool]:
        """Reads the JSON of a call whose header has been read, and is on the scanner's record."""
        self.active = True
        try:
            self._begin(name)
            yield from self._json()
            self._end()
        except Malformed:
            return self._leave(False)
        return self._leave(True)

    def _begin(self, name: object) -> None:
        # With no trigger, only the name tells a call from an answer in JSON.
        marked = self.form.trigger or self.form.body == "harmony"
        if not isinstance(name, str) or not (
            NAME.fullmatch(name) if marked else name in self.tools
        ):
            raise Malformed
        self.parts.begin_call(name)

    def _end(self) -> None:
        if self.refused:
            raise Malformed
        self.parts.end_call()
        self.scanner.record()

    def _leave(self, whole: bool) -> bool:
        if not whole:
            if self.parts.calls:
                self.parts.resume_text()
            self.parts.text(self.scanner.recorded())
        self.scanner.record(False)
        self.parts.call, self.active, self.refused = None, False, False
        return whole

    def _body(self) -> Reading[None]:
        scanner, form = self.scanner, self.form
        if form.body == "envelope":
            return (yield from self._envelope())
        name: list[str] = []
        yield from scanner.until((form.name_end.strip() or "{",), name.append)
        yield from scanner.expect(form.name_end)
        self._begin("".join(name).partition("[CALL_ID]")[0].strip())
        if isinstance(form.body, Tags):
            yield from self._tagged(form.body)
        elif form.body == "gemma":
            yield from values.gemma_object(scanner, self.parts.arguments)
        else:
            yield from self._json()

    def _json(self) -> Reading[None]:
        yield from self.scanner.blanks()
        if not (yield from self.scanner.sees("{")):
            raise Malformed
        yield from values.json_value(self.scanner, self.parts.arguments)

    def _envelope(self) -> Reading[None]:
        scanner, parts = self.scanner, self.parts
        waiting: object = {}
        streamed = False
        yield from scanner.expect("{")
        while True:
            key = yield from values.whole_json(scanner)
            yield from scanner.expect(":")
            yield from scanner.blanks()
            if key == "name" and not parts.call:
                self._begin((yield from values.whole_json(scanner)))
            elif key in ("id", "type"):
                yield from values.whole_json(scanner)
            elif key not in _ARGUMENTS or streamed:
                raise Malformed
            elif parts.call and (yield from scanner.sees("{")):
                yield from self._json()
                streamed = True
            else:
                waiting = yield from values.whole_json(scanner)
            if not (yield from scanner.skip(",")):
                break
        yield from scanner.expect("}")
        if not parts.call:
            raise Malformed
        if not streamed:
            # Some models quote the arguments, as OpenAI's API does.
            parts.arguments(dumps(parse_json(waiting) if isinstance(waiting, str) else waiting))

    def _tagged(self, tags: Tags) -> Reading[None]:
        scanner, emit = self.scanner, self.parts.arguments
        emit("{")
        comma = ""
        while not (yield from scanner.skip(tags.end)):
            yield from scanner.expect(tags.key_open)
            key: list[str] = []
            yield from scanner.through((tags.key_close.strip(),), key.append)
            emit(f"{comma}{dumps(''.join(key))}: ")
            if tags.value_open.strip():
                yield from scanner.expect(tags.value_open)
            else:
                yield from scanner.accept(tags.value_open)
            yield from self._tagged_value(tags, "".join(key))
            comma = ", "
        emit("}")

    def _tagged_value(self, tags: Tags, key: str) -> Reading[None]:
        assert self.parts.call
        scanner, emit, name = self.scanner, self.parts.arguments, self.parts.call.name
        ends = (tags.value_close.rstrip(), tags.value_close.strip())
        types = values.argument_types(self.tools.get(name, {}), key)
        if self.quoted is not None and (name, key) in self.quoted:
            yield from values.json_value(scanner, emit)
            yield from scanner.expect(tags.value_close)
        elif self.quoted is not None or types == {"string"}:
            yield from values.raw_string(scanner, ends, emit)
        else:
            text: list[str] = []
            yield from scanner.through(ends, text.append)
            emit(values.typed("".join(text), types))
