"""`ferrule speak`: text to a sound file."""

import time
from typing import Annotated

import typer

from ferrule.cli import flags
from ferrule.cli.loading import devices_of, load_model
from ferrule.cli.signals import unwinding
from ferrule.cli.terminal import note, read_piped, show
from ferrule.errors import InputError

_LOAD = (
    *("backend", "mmproj", "mmproj_device", "threads", "strict", "deterministic", "unfused"),
    *("devices", "tensor_split", "gpu_layers", "override", "kv_type", "progress"),
)


@flags.grouped(load={name: flags.LOAD[name] for name in _LOAD})
def speak(
    source: flags.Source,
    text: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="By default, piped input.")
    ] = None,
    *,
    out: Annotated[
        str,
        typer.Option("--out", "-o", metavar="FILE", help="A .wav, .flac, .mp3 or .opus to write."),
    ],
    voice: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="One of the model's voices, or a recording of up to 30 seconds. By default, the "
            "model's first.",
        ),
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(help="The variance of the noise.", show_default="0.3")
    ] = None,
    seed: Annotated[int | None, typer.Option(help=flags.HELP["seed"])] = None,
    load: flags.Values,
) -> None:
    """Say a text, and write the sound to a file."""
    # Their imports would slow every other command.
    from ferrule.engine.speech.model import SpeechOptions
    from ferrule.engine.speech.script import MAX_CHARACTERS, plain
    from ferrule.media import sound
    from ferrule.models.pocket_codec import SAMPLE_RATE

    options: flags.Values = {"seed": seed}
    if temperature is not None:
        options["temperature"] = temperature
    SpeechOptions(**options)  # A mistake should not have to wait for a download.
    devices_of(load)
    path = sound.destination(out)
    if text is None and not (text := read_piped(MAX_CHARACTERS + 1)):
        raise InputError("There is no text: give one as an argument, or on standard input.")
    plain(text)
    with load_model(source, load) as model, unwinding():
        start = time.perf_counter()
        pieces = model.speak(text, voice=voice, stream=True, **options)
        if voice is None and not model.voices:
            note("warning: this model has no voice of its own, and speaks badly without --voice.")
        seconds = sound.save(pieces, path, SAMPLE_RATE)
        speed = seconds / (time.perf_counter() - start)
    show(f"{path}: {seconds:.1f} s")
    note(f"{speed:.1f} times as fast as it plays")
