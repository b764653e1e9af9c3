import sys
from dataclasses import dataclass

import pytest

from ferrule.cli import main
from tests.cli.models import write_model


@dataclass(frozen=True)
class Outcome:
    status: int
    out: str
    err: str

    @property
    def rows(self):
        """The first cell of each row of a table, and the rest of it."""
        cells = (line.partition("  ") for line in self.out.splitlines())
        return {first: rest.strip() for first, _, rest in cells}

    def failed_with(self, cause):
        one_message = self.err.startswith("error: ") and self.err.count("\n") == 1
        return self.status == 1 and one_message and cause in self.err


@pytest.fixture
def ferrule(monkeypatch, capsys):
    """Runs the command in this process."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["ferrule", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # Typer replaces it.
        with pytest.raises(SystemExit) as ended:
            main()
        return Outcome(ended.value.code, *capsys.readouterr())

    return call


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("cli") / "tiny.gguf")
