import json
from dataclasses import replace

import jsonschema
import pytest

from ferrule.errors import InputError
from ferrule.text import ChatTemplate, ReplyOptions, ToolCall
from tests.text.families import END, FAMILIES, QUESTION, family, tool
from tests.text.test_parsing import NOW, reply_text

WORD = {"type": "string", "minLength": 1, "maxLength": 5}
FIND = tool(
    "find",
    ["query", "unit", "near"],
    query=WORD,
    unit={"enum": ["km", "km2", "7"]},
    limit={"type": "integer", "minimum": 1, "maximum": 99},
    code={"type": "string", "pattern": "^[A-C]{2}$"},
    note={"anyOf": [WORD, {"type": "null"}]},
    near={"$ref": "#/$defs/place"},
    **{"odd key": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2}},
)
FIND["function"]["parameters"]["$defs"] = {
    "place": {
        "type": "object",
        "properties": {"tags": {"type": "array", "items": WORD}, "in": {"$ref": "#/$defs/place"}},
    }
}
TOOLS = [FIND, tool("find_all", ["deep"], deep={"type": "boolean"}), {"name": "now"}]
SCHEMAS = {
    t["function"]["name"]: t["function"]["parameters"] for t in ReplyOptions(tools=TOOLS).tools
}


def check(said):
    assert said.finished
    assert said.calls
    assert said.text == ""
    assert [(name, json.loads(text)) for _, _, name, text in said.streamed] == said.calls
    for name, arguments in said.calls:
        jsonschema.validate(arguments, SCHEMAS[name])


@pytest.mark.parametrize("name", FAMILIES)
def test_required_calls_keep_to_their_schemas(name):
    replies = [family(name).babble(s, 9000, tools=TOOLS, tool_choice="required") for s in range(6)]
    for said in replies:
        check(said)
    assert len({tool for said in replies for tool, _ in said.calls}) > 1


@pytest.mark.parametrize("name", FAMILIES)
def test_a_named_tool_is_the_one_called(name):
    choice = {"type": "function", "function": {"name": "find"}}
    for seed in range(4):
        said = family(name).babble(seed, tools=TOOLS, tool_choice=choice)
        check(said)
        assert [tool for tool, _ in said.calls] == ["find"]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_allows_calls_as_the_template_writes_them(name):
    words, flag = {"type": "array", "items": WORD}, {"type": "boolean"}
    tools = [tool("f", ["a"], a=WORD, b={"type": "integer"}, c=words, d=flag)]
    calls = [("f", {"a": 'x"\n', "c": ["y", "z"], "d": True})]
    calls *= 1 if name in ("llama", "harmony", "plain") else 2
    text, options = reply_text(name, "", calls), {"tools": tools, "tool_choice": "required"}
    assert family(name).allows(text, **options)
    assert family(name).say(text, **options).calls == calls
    assert not family(name).allows(text.replace("z", "too long"), **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_with_a_grammar_and_tools_the_reply_is_an_answer_or_calls(name):
    options = {"tools": TOOLS, "regex": "Yes"}
    call, answer = reply_text(name, "", [("now", {})]), reply_text(name, "Yes", [])
    check(family(name).say(call + END, **options))
    assert family(name).say(answer + END, **options).text == "Yes"
    assert not family(name).allows(answer.replace("Yes", "No"), **options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_strict_tool_is_enforced_once_the_model_calls_it(name):
    tools = [{**tool("f", ["a"], a={"type": "integer"})["function"], "strict": True}]
    assert family(name).allows(reply_text(name, "Anything.", []), tools=tools)
    assert family(name).allows(reply_text(name, "", [("f", {"a": 1})]), tools=tools)
    assert not family(name).allows(reply_text(name, "", [("f", {"a": "x"})]), tools=tools)


def test_required_calls_can_be_limited_to_one():
    twice = reply_text("hermes", "", [("now", {})] * 2)
    options = {"tools": TOOLS, "tool_choice": "required"}
    assert family("hermes").allows(twice, **options)
    assert not family("hermes").allows(twice, parallel_tool_calls=False, **options)


def test_with_choice_none_no_call_can_start():
    assert not family("hermes").allows(NOW, tools=TOOLS, tool_choice="none")
    said = family("plain").say(NOW, tools=TOOLS, tool_choice="none")
    assert (said.text, said.calls) == (NOW, [])


def test_a_schema_is_refused_only_when_it_has_to_be_enforced():
    tools = [tool("now", a={"uniqueItems": True})]
    assert family("hermes").say(NOW, tools=tools).calls == [("now", {})]
    with pytest.raises(InputError, match=r"tool 'now' cannot be enforced.*uniqueItems"):
        family("hermes").start(tools=tools, tool_choice="required")


def test_the_limits_on_schemas_hold_for_all_tools_together():
    tools = [tool(f"f{index}", a={"maxItems": 10_000}) for index in range(10)]
    family("hermes").start(tools=tools, tool_choice="f0")
    with pytest.raises(InputError, match="100,000 parts"):
        family("hermes").start(tools=tools, tool_choice="required")


def test_a_definition_counts_for_each_tagged_argument_that_copies_it():
    wide = tool("f", **{key: {"items": {"$ref": "#/$defs/long"}} for key in "abcdefghijk"})
    wide["function"]["parameters"]["$defs"] = {"long": {"const": "x" * 100_000}}
    with pytest.raises(InputError, match="copied for each argument"):
        family("qwen35").start(tools=[wide], tool_choice="f")


def test_tagged_arguments_refuse_a_schema_that_ties_them_together():
    tools = [{"name": "f", "parameters": {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}}]
    with pytest.raises(InputError, match="one by one"):
        family("qwen35").start(tools=tools, tool_choice="required")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": FIND}, "must be a list"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be a function"),
        ({"tools": [{"name": "a b"}]}, "name"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "input_schema"),
        ({"tools": [{"name": "f", "paramters": {"properties": {}}}]}, "paramters"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "parameters"),
        ({"tools": [FIND, FIND]}, "two tools"),
        ({"tools": TOOLS, "tool_choice": "lose"}, "tool_choice"),
        ({"tool_choice": "required"}, "no tools"),
        ({"parallel_tool_calls": "no"}, "True or False"),
        ({"tools": TOOLS, "prompt": "raw"}, r"chat\(\)"),
    ],
)
def test_bad_tools_are_refused(options, cause):
    with pytest.raises(InputError, match=cause):
        family("hermes").start(**options)


def test_options_survive_being_copied():
    options = ReplyOptions(tools=TOOLS, tool_choice="now", json_schema="{}", stop="a")
    assert replace(options) == options


def rendered(source, messages, **variables):
    tokenizer = family("plain").tokenizer
    template = ChatTemplate({"tokenizer.chat_template": source}, tokenizer)
    return tokenizer.decode(template.encode([*QUESTION, *messages], False, **variables))


def calling(*calls):
    return {"role": "assistant", "content": None, "tool_calls": list(calls)}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize("name", FAMILIES)
def test_every_form_of_an_earlier_call_renders_alike(name):
    forms = [
        ToolCall("c1", "f", {"a": "é"}),
        {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a":"\\u00e9"}'}},
        {"id": "c1", "function": {"name": "f", "arguments": {"a": "é"}}},
    ]
    (text,) = {rendered(FAMILIES[name][0], [calling(form), result("c1", "42")]) for form in forms}
    assert text.index("é") < text.index("42")


TWO = [
    calling(ToolCall("c1", "f", {}), ToolCall("c2", "g", {})),
    result("c2", "2"),
    result("c1", "1"),
]


def test_a_template_of_single_calls_gets_each_with_its_result():
    turns = rendered(FAMILIES["llama"][0], TWO).split(END)[1:-1]
    assert [turn.partition("|>")[2][:24] for turn in turns] == [
        'assistant:{"name": "f", ',
        "tool=1",
        'assistant:{"name": "g", ',
        "tool=2",
    ]


def test_mistral_gets_ids_of_nine_letters_and_results_get_names():
    source = (
        "{# tools [TOOL_CALLS] #}{{ messages[1].tool_calls[1].id }} "
        "{{ messages[2].tool_call_id }} {{ messages[2].name }}"
    )
    called, answered, name = rendered(source, TWO).split()
    assert (len(called), answered, name) == (9, called, "g")


def test_a_template_without_tools_is_told_of_them_in_words():
    turns = rendered(FAMILIES["plain"][0], TWO, tools=TOOLS).split(END)[:-1]
    assert [turn.partition(":")[0][12:] for turn in turns] == ["user", "assistant", "user"]
    assert json.dumps(SCHEMAS["find"]) in turns[0]
    assert (turns[1].count("<tool_call>"), turns[2].count("<tool_response>")) == (2, 2)


@pytest.mark.parametrize("call", ["f", {"id": "a"}, {"name": "f", "arguments": "{"}])
def test_a_malformed_earlier_call_is_refused(call):
    with pytest.raises(InputError, match=r"messages\[1\]\['tool_calls'\]\[0\]"):
        rendered(FAMILIES["hermes"][0], [calling(call)])


def test_variables_may_have_any_name_but_messages():
    template = family("plain").template
    odd = {"self": 1, "a b": 2, "": 3, "variables": 4}
    assert template.encode(QUESTION, **odd) == template.encode(QUESTION)
    with pytest.raises(InputError, match="messages"):
        template.encode(QUESTION, messages=[])
