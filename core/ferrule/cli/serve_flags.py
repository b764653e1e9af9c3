"""The flags of `ferrule serve`. Each group is written as a function's parameters."""

import inspect
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ferrule.cli import flags
from ferrule.engine.options import LoadOptions
from ferrule.errors import InputError

Text = str | None


def _front(
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, Option(min=0, max=65535, metavar="<int>", help="0 takes any that is free.")
    ] = 8080,
    api_key: Annotated[
        list[str] | None,
        Option(
            metavar="<key>",
            envvar=["FERRULE_API_KEY", "LLAMA_API_KEY"],
            help="Clients must send one. May be repeated, or a list with commas.",
        ),
    ] = None,
    cors_origins: Annotated[
        Text, Option(metavar="<origin,...>", help="Other sites whose pages may use it, or *.")
    ] = None,
    max_requests: Annotated[
        int, Option(min=1, metavar="<int>", help="The most that run or wait. Further ones get 429.")
    ] = 256,
    models_dir: Annotated[Path | None, Option(help="Route among this folder's models.")] = None,
    models_preset: Annotated[
        Path | None, Option(help="An INI file with a section of flags for each model.")
    ] = None,
    models_max: Annotated[
        int, Option(min=0, metavar="<int>", help="The most to keep loaded; 0 for any.")
    ] = 4,
    models_autoload: Annotated[bool, Option(help="Load a model when it is asked for.")] = True,
    builtin_tools: Annotated[
        Text, Option("--tools", metavar="<name,...>", help="get_info, get_datetime, or all.")
    ] = None,
    mcp_servers_config: Annotated[
        Path | None, Option(help="A JSON file of MCP servers, whose tools are offered.")
    ] = None,
    mcp_servers_json: Annotated[
        Text, Option(metavar="<json>", help="Likewise, but the JSON itself.")
    ] = None,
    ui_config_file: Annotated[
        Path | None, Option(help="A JSON file of the chat page's defaults.")
    ] = None,
    ui_config: Annotated[
        Text, Option(metavar="<json>", help="Likewise, but the JSON itself.")
    ] = None,
) -> None:
    """Of the process that clients reach. A router passes none of these to its models."""


def _serving(
    *,
    alias: Annotated[Text, Option("--alias", "-a", help="The model's name in answers.")] = None,
    log_disable: Annotated[
        bool, Option("--log-disable", help="Print no line for each request.")
    ] = False,
    sse_ping_interval: Annotated[
        int,
        Option(
            min=-1,
            metavar="<int>",
            help="Seconds of silence before a stream is pinged; 0 for never.",
        ),
    ] = 30,
    reasoning: Annotated[
        Literal["auto", "on", "off"], Option(help="Sets the template's enable_thinking.")
    ] = "auto",
    reasoning_format: Annotated[
        Literal["auto", "deepseek", "none", "deepseek-legacy"],
        Option(help="none leaves reasoning in a chat completion's content; the last gives both."),
    ] = "auto",
    chat_template_file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Replaces the model's template.")
    ] = None,
    chat_template_kwargs: Annotated[
        Text, Option(help="A JSON object of defaults for the template's variables, or @FILE.")
    ] = None,
    slot_save_path: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, resolve_path=True, help="A folder for saved slots."),
    ] = None,
    image_hosts: Annotated[
        Text, Option(metavar="<host,...>", help="Fetch the pictures that link to these hosts.")
    ] = None,
    voice: Annotated[
        list[Path] | None,
        Option(
            exists=True,
            dir_okay=False,
            metavar="<file>",
            help="For a speech model, a recording that clients ask for by its file's name, less "
            "the ending. May be repeated.",
        ),
    ] = None,
) -> None:
    """The server's `Settings`."""


def _habits(
    *,
    cache_type_k: Annotated[Text, Option("--cache-type-k", "-ctk", hidden=True)] = None,
    cache_type_v: Annotated[Text, Option("--cache-type-v", "-ctv", hidden=True)] = None,
    cpu_moe: Annotated[bool, Option("--cpu-moe", "-cmoe", hidden=True)] = False,
    cache_ram: Annotated[int | None, Option("--cache-ram", "-cram", hidden=True)] = None,
    lora_off: Annotated[bool, Option("--lora-init-without-apply", hidden=True)] = False,
    threads_batch: Annotated[int | None, Option("--threads-batch", "-tb", hidden=True)] = None,
    cont_batching: Annotated[bool, Option("--cont-batching", "-cb", hidden=True)] = False,
    embeddings: Annotated[bool, Option("--embeddings", "--embedding", hidden=True)] = False,
    batch_size: Annotated[int | None, Option("--batch-size", "-b", hidden=True)] = None,
    flash_attn: Annotated[Text, Option("--flash-attn", "-fa", hidden=True)] = None,
    jinja: Annotated[bool, Option("--jinja", hidden=True)] = False,
    metrics: Annotated[bool, Option("--metrics", hidden=True)] = False,
    slots: Annotated[bool, Option("--slots", hidden=True)] = False,
    kv_unified: Annotated[bool, Option("--kv-unified", hidden=True)] = False,
) -> None:
    """Usual in llama-server's command lines. All but the first five leave nothing to do."""


def _worded(
    *,
    gpu_layers: Annotated[
        Text,
        Option(
            "--gpu-layers", "-ngl", "--n-gpu-layers", metavar="<int>", help=flags.HELP["gpu_layers"]
        ),
    ] = None,
) -> None:
    """A load option for which llama-server also takes words."""


def _reworded(
    *,
    max_tokens: Annotated[
        int | None,
        Option(
            *("--max-tokens", "-n", "--n-predict"),
            help="The most tokens for a request that sets no limit. A request may ask for more.",
        ),
    ] = None,
) -> None:
    """A generation option that would read as the server's limit."""


_EVERY_LAYER = 1 << 20

FRONT, SERVING, HABITS = (inspect.signature(f).parameters for f in (_front, _serving, _habits))
LOAD = flags.loading(
    {
        "context": ("-c", "--ctx-size"),
        "n_cpu_moe": ("-ncmoe",),
        "override": ("-ot", "--override-tensor"),
        "sequences": ("-np", "--parallel"),
        "threads": ("-t",),
        "prefill_chunk": ("-ub", "--ubatch-size"),
        "tensor_split": ("-ts",),
        "draft": ("-md", "--model-draft"),
    }
)
LOAD = {**LOAD, **inspect.signature(_worded).parameters}
_OF_ONE_REQUEST = (
    "regex",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "logprobs",
    "prompt_logprobs",
)
GENERATION = {
    name: flag
    for name, flag in flags.generating({"temperature": ("--temp",), "seed": ("-s",)}).items()
    if name not in _OF_ONE_REQUEST
} | dict(inspect.signature(_reworded).parameters)


def translate(habits: flags.Values, load: flags.Values, generation: flags.Values) -> None:
    """Turns llama-server's ways to say things into options."""
    if len(types := {habits["cache_type_k"], habits["cache_type_v"]} - {None}) > 1:
        raise InputError("-ctk and -ctv differ, but keys and values share one type.")
    load["kv_type"] = types.pop() if types else load["kv_type"]
    load["context"] = load["context"] or None
    load["gpu_layers"] = _layers(load["gpu_layers"])
    load["n_cpu_moe"] = _EVERY_LAYER if habits["cpu_moe"] else load["n_cpu_moe"]
    if load["override"]:
        load["override"] = {k: "host" if v == "CPU" else v for k, v in load["override"].items()}
    if habits["lora_off"]:
        load["lora"] = [(path, 0.0) for path, _ in LoadOptions(lora=load["lora"]).adapters]
    if (mebibytes := habits["cache_ram"]) not in (None, -1):
        load["prefix_cache"] = mebibytes << 20
    for options in load, generation:
        options |= {name: x for name, x in _MINUS_ONE.items() if options.get(name) == -1}


_MINUS_ONE = {"sequences": 1, "top_k": 0, "repeat_last_n": 2**32} | dict.fromkeys(
    ("threads", "max_tokens", "reasoning_budget", "seed")
)
"""What it stands for."""


def _layers(text: Text) -> int | None:
    if text is None or text in ("auto", "-1"):
        return None
    if text != "all" and not text.isdecimal():
        raise InputError(f"-ngl, or --gpu-layers, takes a count, auto or all, not {text!r}.")
    return _EVERY_LAYER if text == "all" else int(text)
