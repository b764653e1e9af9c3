import json
import re

import pytest

from ferrule import InputError
from ferrule.train import records
from ferrule.train.records import read_records
from tests.train.samples import PAIRS, assistant, user

LINES = [
    *PAIRS[:2],
    {"text": "Où\u2028est\x85la gare ?"},
    {"messages": [user("a"), assistant("b")]},
]
PLAIN = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in LINES)


def contents(data):
    return [record.content for record in read_records(data)]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\n\ufeff"),
        "\n" + PLAIN.replace("\n", " \n \t\r\n\n"),
        PLAIN.rstrip(),
    ],
)
def test_how_a_file_was_saved_changes_nothing(tmp_path, text):
    (path := tmp_path / "data.jsonl").write_bytes(text.encode())
    assert contents(path) == contents(iter(LINES))


def chat(*messages):
    return json.dumps({"messages": messages})


BAD_LINES = {
    "not valid JSON (Expecting ',' delimiter at column 13)": '{"text": "a"',
    "not UTF-8": b'{"text": "caf\xe9"}',
    "lone surrogate": '{"text": "\\ud800"}',
    "not 'a'": '"a"',
    "starts a JSON array": '[{"text": "a"}]',
    "keys are ['question', 'answer']": '{"question": "a", "answer": "b"}',
    "keys are ['prompt']": '{"prompt": "a", "response": null}',
    "keys are ['prompt', 'text']": '{"prompt": "a", "text": "b"}',
    'both "response" and "completion"': '{"prompt": "a", "response": "b", "completion": "c"}',
    "'text' twice": '{"text": "a", "text": "b"}',
    '"text" is empty': '{"text": " "}',
    '"response" must be a str': '{"prompt": "a", "response": 4}',
    '"reward" is not supported': '{"text": "a", "reward": 0}',
    '"system" is not supported': '{"prompt": "a", "response": "b", "system": "c"}',
    '"tools" needs the chat template': '{"text": "a", "tools": [1]}',
    'the name "tools"': '{"prompt": "a", "response": "b", "template_variables": {"tools": 1}}',
    "non-empty list": chat(),
    "last message is the user's": chat(user("a"), assistant("b"), user("c")),
    "no answer to learn": chat(user("a"), assistant("b", weight=0)),
    '"weight" 0.5': chat(user("a"), assistant("b", weight=0.5)),
    "messages[1] is empty": chat(user("a"), assistant("")),
    "messages[1] has 'thinking'": chat(user("a"), assistant("b", thinking="c")),
    "is empty. Fill it in, or give": chat(user("a"), assistant("", reasoning_content=" ")),
    'Join them as "messages"': '{"prompt": [], "completion": []}',
    "role 'human'": chat({"role": "human", "content": "a"}, assistant("b")),
    "limit is 1,024": chat(*[user("a"), assistant("b")] * 513),
    "nested more than 64": '{"messages": ' + "[" * 70 + "]" * 70 + "}",
    "64 levels deep": "[" * 100_000,
    "too large for JSON": '{"text": ' + "1" * 5000 + "}",
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_named_by_its_number(tmp_path, cause):
    line = BAD_LINES[cause]
    path = tmp_path / "data.jsonl"
    path.write_bytes(
        b'{"text": "a"}\r\n\r\n' + (line if isinstance(line, bytes) else line.encode())
    )
    with pytest.raises(InputError, match=f"data.jsonl, line 3: .*{re.escape(cause)}"):
        read_records(path)


def test_a_line_over_the_limit_is_refused(tmp_path):
    (path := tmp_path / "data.jsonl").write_bytes(b"a" * (records.MAX_LINE + 5))
    with pytest.raises(InputError, match="line 1: It has over 16,777,216 characters"):
        read_records(path)


def test_an_empty_column_says_nothing():
    with pytest.warns(UserWarning, match="not trained on"):
        assert len(read_records([PAIRS[0] | {"system": "", "images": []}])) == 1


def test_other_columns_are_named_once():
    messages = [user("a"), assistant("b")]
    lines = [{"id": n, "prompt": "a", "messages": messages, "reward": None} for n in range(3)]
    with pytest.warns(UserWarning, match=r"not trained on: 'id'\.") as caught:
        assert contents(lines) == contents([{"messages": messages}] * 3)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ([], "no examples"),
        (PAIRS[0], "list of dicts"),
        (7, "list"),
        ([PAIRS[0], "a"], r"data\[1\]"),
    ],
)
def test_bad_data_from_python(data, cause):
    with pytest.raises(InputError, match=cause):
        read_records(data)
