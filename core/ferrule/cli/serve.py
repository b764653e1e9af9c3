"""`ferrule serve`: the HTTP server."""

import ipaddress
import socket
from pathlib import Path
from typing import Annotated

import typer

from ferrule.cli import flags
from ferrule.cli.loading import devices_of, load_model
from ferrule.cli.terminal import note
from ferrule.engine.options import GenerationOptions
from ferrule.errors import FerruleError, InputError

_SHORT = {
    "context": ("-c", "--ctx-size"),
    "gpu_layers": ("-ngl", "--n-gpu-layers"),
    "sequences": ("-np", "--parallel"),
    "threads": ("-t",),
    "prefill_chunk": ("-ub",),
    "tensor_split": ("-ts",),
    "draft": ("-md",),
}
"""llama-server's names for load options."""
_OF_ONE_REQUEST = "tools", "tool_choice", "parallel_tool_calls", "logprobs", "prompt_logprobs"
_DEFAULTS = {name: flag for name, flag in flags.GENERATION.items() if name not in _OF_ONE_REQUEST}


@flags.grouped(load=flags.loading(_SHORT), generation=_DEFAULTS)
def serve(
    source: Annotated[str | None, typer.Argument(metavar="MODEL", help="As for run.")] = None,
    *,
    model: Annotated[str | None, typer.Option("--model", "-m", help="The same as MODEL.")] = None,
    alias: Annotated[
        str | None, typer.Option("--alias", "-a", help="The model's name in answers.")
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="FERRULE_API_KEY", help="Clients must send one. May be repeated."),
    ] = None,
    max_requests: Annotated[
        int, typer.Option(min=1, help="The most that run or wait. Further ones get 429.")
    ] = 256,
    sse_ping_interval: Annotated[
        int, typer.Option(min=-1, help="Seconds of silence before a stream is pinged; 0 for never.")
    ] = 30,
    load: flags.Values,
    generation: flags.Values,
) -> None:
    """Serve a model to OpenAI's, Anthropic's and llama-server's clients."""
    if (source is None) == (model is None):
        raise InputError("Name one model, as MODEL or with -m.")
    if any(not key.strip() or key != key.strip() for key in api_key or ()):
        raise InputError("An API key is empty, or has a blank at one end.")
    source = source or model or ""
    load["context"] = load["context"] or None  # llama-server has 0 for the trained length.
    GenerationOptions(**generation)  # Or every request would be blamed for a bad flag.
    devices_of(load)
    try:
        from ferrule.server import app
        from ferrule.server.service import Service, Settings
    except ModuleNotFoundError as error:
        raise FerruleError(f"The server needs {error.name}. Install ferrule[serve].") from None
    name = alias or Path(source).name.removesuffix(".gguf")
    # The port comes first, so that one which is taken costs no load.
    with _listener(host, port) as listener, load_model(source, load) as loaded:
        address, port = listener.getsockname()[:2]
        loopback, keys = ipaddress.ip_address(address).is_loopback, tuple(api_key or ())
        settings = Settings(name, loopback, keys, max_requests, sse_ping_interval, generation)
        note(f"Serving {name} at http://{f'[{address}]' if ':' in address else address}:{port}")
        app.serve(Service(loaded, settings), listener)


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Connections inherit it. Without it a token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
