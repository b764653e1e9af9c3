import io
import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINTED = {
    "chat": ["Paris", "Rome"],
    "concurrent_chats": ["Paris", "Rome", "Tokyo"],
    "extract": ["name='Ada' age=36"],
    "search": ["Trains"],
    "tools": ['"city": "Oslo"', '"4 \\u00b0C"'],
}


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_it_prints_the_answer(path, monkeypatch, capsys):
    questions = "What is the capital of France?\nAnd the capital of Italy?\n"
    monkeypatch.setattr("sys.stdin", io.StringIO(questions))
    runpy.run_path(str(path))
    printed = capsys.readouterr().out
    assert all(text in printed for text in PRINTED[path.stem]), printed
