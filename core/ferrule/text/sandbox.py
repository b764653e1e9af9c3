"""Runs a chat template, which is a program from a stranger's file, with limits on what it can do.

Jinja2's sandbox keeps a template from Python's internals. The limits added here stop one that
loops without end or builds ever larger values.
"""

import json
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ferrule.errors import InputError
from ferrule.text.early_exits import add_early_exits

_MAX_LENGTH = 1 << 25
_MAX_BITS = 1 << 12
# Functions that allocate as much as an integer argument says.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice", "tojson"}
_deadlines: ContextVar[tuple[float, float]] = ContextVar("deadlines")
"""By the wall clock, and by the thread's processor time."""


def compile_template(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation])
    sandbox.filters.update(tojson=_tojson, _timed=_timed, _bounded=_bounded, _width=_width)
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)
    del sandbox.globals["lipsum"]
    add_early_exits(tree := sandbox.parse(source))
    return sandbox.from_string(_Meter().visit(tree).set_environment(sandbox))


def render(template: Template, variables: Mapping[str, Any], seconds: float) -> str:
    """The template's output, given `seconds` of processor time: a busy machine does not count."""
    _deadlines.set((time.monotonic() + seconds, time.thread_time() + seconds))
    pieces, length = [], 0
    for piece in template.generate(variables):
        length += len(piece)
        _check_length(length)
        piece.encode()  # A string literal can spell a lone surrogate.
        pieces.append(piece)
    return "".join(pieces)


def _tojson(
    value: object,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja2's own filter escapes HTML and sorts keys, which no model saw in training."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: object) -> NoReturn:
    raise InputError(str(message))


def _strftime_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _check_time() -> None:
    wall, own = _deadlines.get()
    # Processor time takes a system call to read, and cannot run out before the wall clock does.
    if time.monotonic() > wall and time.thread_time() > own:
        raise SecurityError("it runs for too long")


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise SecurityError("it builds a value that is too large")


# Taking the context keeps Jinja2 from evaluating these three while it compiles.
@pass_context
def _timed(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


@pass_context
def _bounded(context: Context, value: Any) -> Any:
    _check_time()
    if isinstance(value, str | list | tuple):
        _check_length(len(value))
    return value


@pass_context
def _width(context: Context, value: Any) -> Any:
    if isinstance(value, int):
        _check_length(value)
    return value


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > _MAX_BITS:
                raise SecurityError("it computes a number that is too large")
        for items, count in ((left, right), (right, left)):
            if isinstance(items, str | list | tuple) and isinstance(count, int):
                _check_length(len(items) * count)
        return super().call_binop(context, operator, left, right)


class _Meter(NodeTransformer):
    """Puts a check on every loop, and on every expression that can make a value grow."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_timed", node.iter)
        elif isinstance(node, nodes.Call | nodes.Filter):
            name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")
            if name in _PADDING:
                node.args = [_through("_width", argument) for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _through("_width", keyword.value)
        if isinstance(node, nodes.Add | nodes.Concat | nodes.Call | nodes.Filter):
            return _through("_bounded", node)
        return node

    def visit_CallBlock(self, node: nodes.CallBlock) -> nodes.CallBlock:
        # The call that takes the block must stay a bare call.
        super().generic_visit(node.call)
        node.body = [self.visit(child) for child in node.body]
        return node


def _through(name: str, node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's words for training. Here it renders its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)
