"""Compiles the grammar of each part of a reply, and puts the parts in their order."""

import re
from collections.abc import Mapping
from typing import Any

from ferrule.errors import InputError
from ferrule.text.formats import Calls, Thinking
from ferrule.text.grammar.calls import CallGrammar
from ferrule.text.grammar.gbnf import read_gbnf
from ferrule.text.grammar.gbnf_rules import gbnf_lark
from ferrule.text.grammar.guide import Stage
from ferrule.text.grammar.json_rules import json_rule
from ferrule.text.grammar.lark import literal, up_to
from ferrule.text.grammar.matcher import Compiler, regex_lark
from ferrule.text.grammar.schema import enforceable, is_pattern
from ferrule.text.grammar.tally import Tally
from ferrule.text.options import ReplyOptions
from ferrule.text.parsing.parser import Opening

_VERBOSE = re.compile(r"\(\?[a-zA-Z]*x")
"""llguidance escapes line breaks, which then neither end a comment nor count as layout."""


def answer_stage(compiler: Compiler, options: ReplyOptions) -> Stage | None:
    if isinstance(options.json_schema, dict):
        schema = enforceable(options.json_schema, "json_schema", Tally("json_schema"))
        matcher = compiler.compile(f"start: {json_rule(schema, spaced=True)}", "json_schema")
    elif options.regex is not None:
        if not is_pattern(options.regex):
            raise InputError("regex ends in a backslash that escapes nothing.")
        if _VERBOSE.search(options.regex) and "\n" in options.regex:
            raise InputError("regex has the flag x and a line break. Write it on one line.")
        Tally("regex").add_pattern(options.regex)
        matcher = compiler.compile(regex_lark(options.regex), "regex")
    elif options.grammar is not None:
        lark, by_character = gbnf_lark(read_gbnf(options.grammar))
        matcher = compiler.compile(lark, "grammar", by_character)
    else:
        return None
    return Stage("answer", matcher)


def calls_stage(
    compiler: Compiler, form: Calls, tools: Mapping[str, dict[str, Any]], parallel: bool
) -> tuple[Stage, frozenset[tuple[str, str]]]:
    """With it come the tagged arguments that it writes as JSON."""
    grammar = CallGrammar(form, tools, parallel)
    name = f"The schema of the tool {next(iter(tools))!r}" if len(tools) == 1 else "A tool's schema"
    return Stage("calls", compiler.compile(grammar.lark, name)), frozenset(grammar.quoted)


def reply_stages(
    compiler: Compiler,
    thinking: Thinking | None,
    opening: Opening,
    answer: Stage | None,
    calls: Stage | None,
) -> list[Stage]:
    """The stages with which a reply can start."""
    if answer and thinking and thinking.answer:
        header = compiler.compile(f"start: {literal(thinking.answer)}", answer.matcher.name)
        answer = Stage("answer", header, [answer])
    stages = [stage for stage in (calls, answer) if stage]
    if not stages or thinking is None or opening == "closed":
        return stages
    lead = "" if opening == "open" else literal(thinking.open)
    lark = f"start: {lead} THOUGHT {literal(thinking.gap)}\nTHOUGHT: {up_to(thinking.close)}"
    thought = Stage("reasoning", compiler.compile(lark, stages[-1].matcher.name), stages)
    return [thought] if opening == "open" else [thought, *stages]
