"""The `ferrule` command. Results go to standard output, and all else to standard error."""

import io
import signal
import sys

from ferrule.cli.terminal import note
from ferrule.errors import FerruleError


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A model may write what the locale cannot.
    try:
        from ferrule.cli.app import app  # Here, so that Ctrl-C is quiet during imports too.

        app(prog_name="ferrule")
    except (FerruleError, OSError) as error:
        note(f"error: {error}")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
