import itertools
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.errors import InputError
from ferrule.text import ReplyOptions
from tests.text.families import FAMILIES, REASONERS, Speaker, family, family_metadata
from tests.text.vocabularies import seeded, trained_sentencepiece

SHORT = {"type": "string", "maxLength": 6}
TREE = {
    "type": "object",
    "properties": {"é": SHORT, "kids": {"type": "array", "items": {"$ref": "#"}, "maxItems": 2}},
    "required": ["é"],
}
PETS = {
    name: {"type": "object", "properties": {"is": {"const": name}}, "required": ["is"]}
    for name in ("cat", "dog")
}
SCHEMAS = [
    TREE,
    {},
    {"$defs": PETS, "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]},
    {"type": "integer", "minimum": -20, "exclusiveMaximum": 300, "multipleOf": 7},
    {"type": "string", "pattern": "^[a-c]{2}-\\d$", "title": "Code", "x-order": 1},
    {"type": "string", "format": "ipv4"},
    {"enum": ["a\x01", "🦙", 1.5, None, {"a": [1]}]},
    {"allOf": [PETS["cat"], {"properties": {"age": {"type": "integer"}}, "required": ["age"]}]},
    {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "array",
        "items": [{"type": "boolean"}, {"$ref": "#/definitions/a~1b"}],
        "additionalItems": False,
        "definitions": {"a/b": SHORT},
    },
    {"anyOf": [{"not": {}}, {"type": "number", "exclusiveMinimum": 0, "maximum": 0.001}]},
    {"$id": "urn:x", "$ref": "#short", "$defs": {"s": {"$anchor": "short", **SHORT}}},
]


@cache
def speaker(kind):
    if kind == "bytes":
        return family("plain")
    return Speaker(trained_sentencepiece()[1] | {"tokenizer.chat_template": FAMILIES["plain"][0]})


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("schema", SCHEMAS)
def test_random_choices_under_a_schema_are_valid(kind, schema):
    for seed in range(5):
        said = speaker(kind).babble(seed, json_schema=schema)
        jsonschema.validate(
            json.loads(said.text), schema, format_checker=jsonschema.FormatChecker()
        )


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("pattern", [r"The sky/\d{2}( is▁blue|\n)\w", r"^[α-ω]{3}$", " a+?", ""])
def test_random_choices_under_a_regex_match_it(kind, pattern):
    for seed in range(4):
        said = speaker(kind).babble(seed, regex=pattern)
        assert said.finished
        assert re.fullmatch(pattern, said.text, re.ASCII)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_json_may_be_laid_out_but_not_padded_without_end(indent):
    text = json.dumps({"é": "a", "kids": [{"é": ""}]}, indent=indent, ensure_ascii=False)
    assert family("plain").allows(text, json_schema=TREE)
    assert not family("plain").allows(text.replace("{", "{" + " " * 50), json_schema=TREE)


def test_only_a_tagged_union_keeps_its_branches_to_their_keys():
    tagged = {"$defs": PETS, "oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]}
    assert family("plain").allows('{"is":"dog"}', json_schema=tagged)
    assert not family("plain").allows('{"is":"dog","more":1}', json_schema=tagged)
    with pytest.raises(InputError, match="may overlap"):
        family("plain").start(json_schema={"oneOf": [PETS["cat"], PETS["cat"]]})


def test_a_listed_key_cannot_be_repeated_in_escapes():
    schema = {"properties": {"a": {"type": "null"}}, "additionalProperties": True}
    assert family("plain").allows('{"a":null,"b":1}', json_schema=schema)
    assert not family("plain").allows('{"a":null,"\\u0061":1}', json_schema=schema)


@pytest.mark.parametrize("name", REASONERS)
def test_a_grammar_applies_to_the_answer_after_the_reasoning(name):
    replies = [family(name).babble(seed, regex=" <t[a-c]> ") for seed in range(8)]
    assert all(re.fullmatch(" <t[a-c]> ", said.text) for said in replies)
    assert any(said.reasoning for said in replies)


def test_an_answer_may_start_like_the_reasoning_tag():
    metadata = family_metadata("plain")
    metadata["tokenizer.chat_template"] += "{# </think> #}"
    grammar = 'root ::= "<table>" root?'
    assert Speaker(metadata).allows("<table>", grammar=grammar)
    assert Speaker(metadata).allows("<think>a</think>\n\n<table>", grammar=grammar)


def test_no_token_carries_text_past_the_end_of_the_reasoning():
    wily = Speaker(family_metadata("qwen35", [">no"]))
    reply = wily.start(regex="yes")
    for token in wily.ids("</think"):
        reply.push(token)
    assert not reply.allowed()[wily.ids(">no")]


def test_raw_text_follows_the_grammar_from_its_first_token():
    said = family("hermes").babble(0, prompt="<think>", regex="[ab]{9}", reasoning_budget=2)
    assert re.fullmatch("[ab]{9}", said.text)


def test_a_complete_grammar_ends_a_reply_that_ignores_end_tokens():
    said = family("plain").babble(0, regex="ab", ignore_eos=True)
    assert (said.text, said.finished) == ("ab", True)


@pytest.mark.parametrize("padding", [-1, 0, 100])
def test_a_mask_is_as_wide_as_the_logits_and_has_only_text(padding):
    model = Speaker(family_metadata("plain"), padding)
    mask = model.start("a", regex="(?s:.+)").allowed()
    assert (mask.shape, mask.dtype) == ((model.vocabulary,), np.bool_)
    assert not mask[256:].any()


def test_threads_share_a_model():
    shared = Speaker(family_metadata("hermes"))
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: shared.babble(seed, json_schema=TREE), range(8)))
    assert together == [family("hermes").babble(seed, json_schema=TREE) for seed in range(8)]


def test_llguidance_is_imported_only_for_a_grammar():
    code = "import sys, ferrule.text; print('llguidance' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


def chained(links, link):
    steps = {str(at): link({"$ref": f"#/$defs/{at + 1}"}) for at in range(links)}
    return {"$ref": "#/$defs/0", "$defs": steps | {str(links): {}}}


def twice(reference):
    return {"properties": dict.fromkeys("ab", reference | {"type": "object"})}


def doubled(times):
    return {"anyOf": [doubled(times - 1)] * 2} if times else {}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"properties": {"a": {"uniqueItems": True}}}, "#/properties/a: .*uniqueItems"),
        ({"not": {"type": "null"}}, '"not"'),
        ({"if": {}, "then": {}}, '"if"'),
        ({"maxlength": 3}, "maxlength"),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "contains": {}}, "contains"),
        ({"prefixItems": [{}], "additionalItems": False}, "additionalItems"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "format": "unknown"}, "format"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "text"}, "text"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        ({"minProperties": 2}, "minProperties"),
        ({"const": 2**53 + 1}, "2\\^53"),
        ({"enum": ["a\x7f"]}, "007F"),
        ({"required": ["a\x7f"]}, "007F"),
        ({"pattern": "((a{1000}){1000}){1000}"}, "100,000 items"),
        ({"anyOf": [{"pattern": f"{i}" + "a?" * 100} for i in range(6)]}, "500 optional"),
        ({"anyOf": [{"pattern": f"{i}" * 8000} for i in range(5)]}, "32,768 characters"),
        ({"anyOf": [{"minimum": i} for i in range(1001)]}, "1,000 bounds"),
        ({"maxItems": 10**9}, "maxItems"),
        ({"$ref": "other.json"}, "other.json"),
        *(({"anyOf": [{}], "$ref": f"#/anyOf/{at}"}, "no schema") for at in ("1", "00", "-1", "a")),
        ({"$defs": {"k" * 4096: {}}}, "path has more than 4,096"),
        ({"$ref": "#/const", "const": {"not": {}}}, "#/const"),
        ({"$ref": "#"}, "no text matches"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"minimum": float("nan")}, "nan"),
        ({"description": "x" * 2**20}, "limit"),
        (nested(64), "64 levels"),
        (doubled(30), "limit"),
        (chained(900, lambda reference: {"items": reference}), "300 levels"),
        (chained(40, twice), "100,000 parts"),
        ({"allOf": [{"required": [str(key)]} for key in range(1001)]}, "1,000 keys"),
        ("[" * 100_000, "64 levels"),
        ('{"type": "string",}', "not valid JSON"),
        (True, "must be a dict"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_enforced_is_refused_with_the_cause(schema, cause):
    began = time.thread_time()
    with pytest.raises(InputError, match=f"json_schema .*{cause}"):
        family("plain").start(json_schema=schema)
    assert time.thread_time() - began < 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "(a"}, "regex cannot be enforced.*unclosed"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": "a" * 9_000}, "limit"),
        ({"regex": "a\\"}, "backslash"),
        ({"grammar": "root ::= " + "".join(f"r{i} r{i} ::= " for i in range(999))}, "500 levels"),
        ({"regex": "(a{1000}){100}b"}, "100,000 items"),
        ({"regex": ".*" * 501}, "500 optional"),
        ({"regex": r"\pL" * 65}, "64 Unicode"),
        ({"regex": "(?i)" + r"[\S]" * 65}, "64 Unicode"),
        ({"regex": "(?x) a # first\n b"}, "one line"),
        ({"grammar": "root ::= " + '"a"? ("b" |) ' * 251}, "500 optional"),
        ({"grammar": f"root ::= [{'a' * 2001}]"}, "2,000 ranges"),
        ({"regex": re.compile("a")}, "must be a str"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "only one of regex and grammar"),
        ({"grammar": 'start ::= "a"'}, "root"),
        ({"grammar": 'root ::= a\na ::= "a" b'}, "line 2.*'b' is not defined"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "twice"),
        ({"grammar": 'root ::= "a'}, "not closed"),
        ({"grammar": 'root ::= "a")'}, "expected a rule"),
        ({"grammar": r"root ::= [\d]"}, "escape"),
        ({"grammar": "root ::= [z-a]"}, "backwards"),
        ({"grammar": 'root ::= "a"{3,2}'}, "count"),
        ({"grammar": "root ::= <think>"}, "tokens"),
        ({"grammar": "root ::= root"}, "no text matches"),
        ({"grammar": "root ::= " + "(" * 999}, "64 levels"),
    ],
)
def test_a_bad_grammar_is_refused_with_the_cause(options, cause):
    with pytest.raises(InputError, match=cause):
        family("plain").start(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"regex": r"(a{1000}){99}\x{1000}{2}[{]{3}"},
        {"regex": "a{9}" + r"b?\?" * 500},
        {"regex": "a{9}" + r"\pL" * 64},
        {"grammar": 'root ::= (("a"{1000}){1000}){1000}'},
        {"grammar": 'root ::= "a" root'},
        {"grammar": "root ::= " + "".join(f"r{i} r{i} r{i} ::= " for i in range(28)) + '"a"'},
    ],
    ids=range(6),
)
def test_a_grammar_within_the_limits_runs_however_much_it_forces(options):
    assert family("plain").babble(0, limit=9, **options).text == "a" * 9


def test_a_limit_of_llguidance_is_named():
    schema = {"type": "string", "pattern": "^[ab]" + ".*" * 499}
    with pytest.raises(InputError, match="too many"):
        family("plain").allows('"aaaaaaaa"', json_schema=schema)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.001 0.5", "0 0.0"),
        ({"minimum": -0.5, "exclusiveMaximum": 0}, "-0.001", "0 -0 -0.0"),
        ({"minimum": 0, "exclusiveMaximum": 1}, "0 0.9", "1 1.0"),
        ({"minimum": 0, "exclusiveMinimum": True, "maximum": 0.5}, "0.25", "0"),
        ({"exclusiveMinimum": 0, "multipleOf": 0.5}, "0.5 7", "0 0.25"),
        ({"type": ["integer", "null"], "exclusiveMinimum": 0}, "1 null", "0"),
        ({"type": "integer", "format": "uint8", "minimum": 1}, "1 255", "0 256"),
        ({"type": ["integer", "null"], "format": "int32"}, "-2147483648 null", "2147483648"),
        ({"type": "integer", "format": "uint64", "maximum": 2**64 - 1}, "0 4294967296", "-1"),
        ({"format": "double"}, "1.5", "null"),
    ],
)
def test_a_number_keeps_to_its_bounds(schema, good, bad):
    options = {"json_schema": {"type": "number", **schema}}
    texts = [*good.split(), *bad.split()]
    assert [text for text in texts if family("plain").allows(text, **options)] == good.split()


def test_a_dead_end_is_an_error():
    reply = family("plain").start(grammar='root ::= "a" stuck | "b"\nstuck ::= stuck')
    with pytest.raises(InputError, match="grammar cannot be enforced"):
        for token in family("plain").ids("aa"):
            reply.push(token)
            reply.allowed()


@pytest.mark.parametrize(
    ("grammar", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', "sass", "sat"),
        ('root ::= "(" root ")" | [a-z]+ "s"', "((sass))", "((s))"),
        ('root ::= [あ-ん]+ "。" root?', "あい。う。", "あ"),
        (r'root ::= . [^\x00-`] "\u00e9\"" [\]a-]{2}', '\n🦙é"]-', '\nAé"]-'),
        ('root ::= A a # b\nA ::= "x"\n  | "y"\na ::= ("z"\n)', "yz", "zz"),
        ('\ufeff# Saved on Windows\r\nroot ::=\r\n  "a" b\r\nb ::= "b"\r\n', "ab", "a"),
    ],
)
def test_gbnf_means_what_it_says(grammar, good, bad):
    assert family("plain").allows(good, grammar=grammar)
    assert not family("plain").allows(bad, grammar=grammar)


def expressions():
    """GBNF, and the regular expression that means the same."""
    atoms = st.sampled_from(
        [('"a"', "a"), ('"b"', "b"), ('"ab"', "ab"), ("[ab]", "[ab]"), ('""', "")]
    )

    def grow(parts):
        counts = st.sampled_from(["*", "+", "?", "{2}", "{0,2}", "{2,}"])
        return st.one_of(
            st.builds(lambda x, n: (f"({x[0]}){n}", f"(?:{x[1]}){n}"), parts, counts),
            st.builds(lambda x, y: (f"{x[0]} {y[0]}", x[1] + y[1]), parts, parts),
            st.builds(lambda x, y: (f"({x[0]} | {y[0]})", f"(?:{x[1]}|{y[1]})"), parts, parts),
        )

    return st.recursive(atoms, grow, max_leaves=6)


@settings(seeded, max_examples=30)
@given(first=expressions(), second=expressions())
def test_a_recursive_grammar_loses_no_text_to_the_lexer(first, second):
    grammar = f'root ::= "(" root ")" | x {second[0]}\nx ::= {first[0]}'
    for size in range(4):
        for text in map("".join, itertools.product("ab", repeat=size)):
            matches = bool(re.fullmatch(first[1] + second[1], text))
            assert family("plain").allows(f"({text})", grammar=grammar) == matches, text


def test_a_schema_may_be_the_text_of_a_saved_file():
    saved = "\ufeff" + json.dumps(TREE, indent=1).replace("\n", "\r\n")
    assert ReplyOptions(json_schema=saved) == ReplyOptions(json_schema=TREE)
