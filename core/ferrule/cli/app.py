"""The list of commands. Typer turns Ctrl-C into status 130, and a closed pipe into a quiet exit."""

from typing import Annotated

import typer

from ferrule import __version__
from ferrule.cli.bench import bench
from ferrule.cli.conformance import conformance
from ferrule.cli.convert import convert
from ferrule.cli.devices import devices
from ferrule.cli.explain import explain
from ferrule.cli.finetune import finetune
from ferrule.cli.inspect import inspect
from ferrule.cli.new_backend import new_backend
from ferrule.cli.perplexity import perplexity
from ferrule.cli.run import run
from ferrule.cli.serve import serve
from ferrule.cli.serve_pasted import ServeCommand
from ferrule.cli.speak import speak

app = typer.Typer(
    help="Runs GGUF language models.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"ferrule {__version__}")
        raise typer.Exit


_VERSION = typer.Option("--version", callback=_print_version, help="Print the version, and exit.")


@app.callback()
def _before_any(version: Annotated[bool, _VERSION] = False) -> None:
    pass


COMMANDS = (
    run,
    speak,
    serve,
    devices,
    inspect,
    convert,
    finetune,
    bench,
    perplexity,
    explain,
    conformance,
    new_backend,
)
for command in COMMANDS:
    app.command(cls=ServeCommand if command is serve else None)(command)
