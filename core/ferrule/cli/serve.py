"""`ferrule serve`: the HTTP server."""

import contextlib
import importlib.util
import ipaddress
import os
import socket
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ferrule.cli import flags, serve_flags
from ferrule.cli.loading import devices_of, load_model
from ferrule.cli.terminal import note
from ferrule.engine.info import ModelInfo
from ferrule.engine.options import GenerationOptions
from ferrule.errors import FerruleError, InputError

if TYPE_CHECKING:
    from fastapi import APIRouter

_EXTRA = "fastapi", "httpx2", "mcp", "prometheus_client", "uvicorn"


@flags.grouped(
    front=serve_flags.FRONT,
    serving=serve_flags.SERVING,
    load=serve_flags.LOAD,
    generation=serve_flags.GENERATION,
    habits=serve_flags.HABITS,
)
def serve(
    invocation: typer.Context,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="MODEL", help="A GGUF file, a folder of safetensors, or owner/repo[:Q4_K_M]."
        ),
    ] = None,
    *,
    model: Annotated[
        str | None, typer.Option("--model", "-m", "--hf-repo", "-hf", help="The same as MODEL.")
    ] = None,
    until_stdin_closes: Annotated[bool, typer.Option("--until-stdin-closes", hidden=True)] = False,
    front: flags.Values,
    serving: flags.Values,
    load: flags.Values,
    generation: flags.Values,
    habits: flags.Values,
) -> None:
    """Serve models to OpenAI's, Anthropic's and llama-server's clients, and as a chat page."""
    if until_stdin_closes:
        threading.Thread(target=_follow_router, daemon=True).start()
    routing = bool(front["models_dir"] or front["models_preset"])
    named = {
        "MODEL": source,
        "-m": model,
        "a router's": front["models_dir"] or front["models_preset"],
    }
    if len(given := [f"{how} {str(x)!r}" for how, x in named.items() if x is not None]) != 1:
        raise InputError(
            "Name one model, as MODEL or with -m, or else many with --models-dir."
            + (f" The command has {' and '.join(given)}." if given else "")
        )
    serve_flags.translate(habits, load, generation)
    GenerationOptions(**generation)  # Or every request would be blamed for a bad flag.
    if not routing:
        devices_of(load)
    if missing := [name for name in _EXTRA if not importlib.util.find_spec(name)]:
        raise FerruleError(
            f'The server needs {missing[0]}. In the checkout, run: pip install ".[serve]".'
        )
    from ferrule.engine.speech.model import SpeechModel
    from ferrule.server import app, fetching, page, routes, speech
    from ferrule.server.gate import Access
    from ferrule.server.service import Service, Settings

    name = serving.pop("alias") or Path(source or model or "").name.removesuffix(".gguf")
    file, voices = serving.pop("chat_template_file"), serving.pop("voice")
    template = flags.text_of(f"@{file}") if file else None
    hosts = fetching.parse_hosts(flags.items(text) if (text := serving.pop("image_hosts")) else ())
    logs_requests = not serving.pop("log_disable")
    settings = Settings(name, generation, chat_template=template, image_hosts=hosts, **serving)
    with contextlib.ExitStack() as held:
        # The port comes first, so that one which is taken costs no load.
        listener = held.enter_context(_listener(front["host"], front["port"]))
        address, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(address).is_loopback
        access = Access(loopback, _keys(front), _origins(front), front["max_requests"])
        parts = [] if until_stdin_closes else [page.routes(_page_defaults(front))]
        parts += _tools(front, loopback)
        if routing:
            served = "models"
            parts.append(_router(invocation, front))
        else:
            with app.loading(access, listener):
                loaded = held.enter_context(load_model(source or model or "", load))
                if isinstance(loaded, SpeechModel):
                    parts.append(speech.routes(loaded, name, voices or ()))
                else:
                    parts.append(routes.routes(Service(loaded, settings)))
                    _check_context(loaded.info)
                served = (
                    f"{name} (context {loaded.info.context}, on {', '.join(loaded.placement.ops)})"
                )
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        app.serve(
            parts, access, listener, lambda: note(f"Serving {served} at {url}"), logs_requests
        )


def _check_context(info: ModelInfo) -> None:
    trained = info.metadata.get(f"{info.architecture}.context_length", info.context)
    if info.context > trained:
        note(
            f"warning: The context of {info.context:,} tokens is beyond the {trained:,} that the "
            "model was trained for. Answers may fall apart past that."
        )


def _follow_router() -> None:
    """A router holds the other end of its children's input, so not even SIGKILL orphans one."""
    while os.read(0, 4096):
        pass
    os._exit(1)


def _listener(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}.") from None
    # Connections inherit it. Without it a token can wait 40 ms for the last one's acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _keys(front: flags.Values) -> tuple[str, ...]:
    keys = tuple(key for given in front["api_key"] or () for key in given.split(","))
    if any(not key.strip() or key != key.strip() for key in keys):
        raise InputError("An API key is empty, or has a blank at one end.")
    return keys


def _origins(front: flags.Values) -> tuple[str, ...]:
    given = flags.items(front["cors_origins"]) if front["cors_origins"] else ()
    origins = tuple(origin.lower().removesuffix("/") for origin in given)
    if any(origin != "*" and ("://" not in origin or origin.count("/") > 2) for origin in origins):
        raise InputError("--cors-origins takes *, or origins such as http://localhost:3000.")
    return origins


def _documents(front: flags.Values, file: str, inline: str) -> list[object]:
    given = {file: front[file] and f"@{front[file]}", inline: front[inline]}
    return [
        flags.from_json(text, f"--{name.replace('_', '-')}")
        for name, text in given.items()
        if text is not None
    ]


def _page_defaults(front: flags.Values) -> object:
    documents = _documents(front, "ui_config_file", "ui_config")
    if len(documents) > 1:
        raise InputError("Give --ui-config or --ui-config-file, not both.")
    return documents[0] if documents else {}


def _tools(front: flags.Values, loopback: bool) -> list["APIRouter"]:
    builtin = flags.items(front["builtin_tools"]) if front["builtin_tools"] else []
    configs = _documents(front, "mcp_servers_config", "mcp_servers_json")
    if not (builtin or configs):
        return []
    if not (loopback or front["api_key"]):
        raise InputError(f"Tools on {front['host']}, which others can reach, need an --api-key.")
    from ferrule.server import tools  # The SDK takes a second to import.

    return [tools.routes(builtin, configs)]


def _router(invocation: typer.Context, front: flags.Values) -> "APIRouter":
    from ferrule.cli import presets
    from ferrule.server import router

    catalog = presets.catalog(invocation, front["models_dir"], front["models_preset"], {*front})
    return router.routes(catalog, most=front["models_max"], autoload=front["models_autoload"])
