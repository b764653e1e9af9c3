"""Command lines that were written for llama-server."""

import pytest
import typer
from typer.testing import CliRunner

from ferrule.cli.app import app


@pytest.mark.parametrize(
    ("line", "values"),
    [
        ("-m X --fit on", {"fit": True, "source": None}),
        ("--fit off X", {"fit": False, "source": "X"}),
        ("--fit X -fa", {"fit": True, "source": "X"}),
        ("-m X -fa 1", {"source": None}),
        ("-m X -fa -ngl 99", {"gpu_layers": "99", "source": None}),
        ("-fa off X -c4096 -s -1", {"source": "X", "context": 4096, "seed": -1}),
        ("--alias --odd --temp=0 -- -x", {"alias": "--odd", "temperature": 0, "source": "-x"}),
    ],
)
def test_what_is_understood(line, values):
    found = typer.main.get_command(app).commands["serve"].make_context("serve", line.split()).params
    assert {name: found[name] for name in values} == values


def test_every_unknown_flag_is_named_at_once():
    line = "-m X --no-mmap --draft-max 8 -sm row --api-key-file=secret --temprature -1 --regex a"
    done = CliRunner().invoke(app, ["serve", *line.split()])
    assert done.exit_code == 2
    assert done.output.partition("lacks these flags:\n")[2].splitlines() == [
        "  --no-mmap: leave it out",
        "  --draft-max: use --n-max",
        "  -sm: use --backend or --devices",
        "  --api-key-file: use --api-key, or set FERRULE_API_KEY",
        "  --temprature: did you mean --temperature?",
        "  --regex",
    ]
