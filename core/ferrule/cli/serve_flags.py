"""The flags of `ferrule serve`. Each group is written as a function's parameters."""

import inspect
from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from ferrule.cli import flags
from ferrule.errors import InputError

Text = str | None


def _front(
    *,
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 takes any that is free.")] = 8080,
    api_key: Annotated[
        list[str] | None,
        Option(envvar="FERRULE_API_KEY", help="Clients must send one. May be repeated."),
    ] = None,
    cors_origins: Annotated[
        Text, Option(metavar="<origin,...>", help="Other sites whose pages may use it, or *.")
    ] = None,
    max_requests: Annotated[
        int, Option(min=1, help="The most that run or wait. Further ones get 429.")
    ] = 256,
    models_dir: Annotated[Path | None, Option(help="Route among this folder's models.")] = None,
    models_preset: Annotated[
        Path | None, Option(help="An INI file with a section of flags for each model.")
    ] = None,
    models_max: Annotated[int, Option(min=0, help="The most to keep loaded; 0 for any.")] = 4,
    models_autoload: Annotated[bool, Option(help="Load a model when it is asked for.")] = True,
    builtin_tools: Annotated[
        Text, Option("--tools", metavar="<name,...>", help="get_info, get_datetime, or all.")
    ] = None,
    mcp_servers_config: Annotated[
        Path | None, Option(help="A JSON file of MCP servers, whose tools are offered.")
    ] = None,
    mcp_servers_json: Annotated[Text, Option(help="Likewise, but the JSON itself.")] = None,
    ui_config_file: Annotated[
        Path | None, Option(help="A JSON file of the chat page's defaults.")
    ] = None,
    ui_config: Annotated[Text, Option(help="Likewise, but the JSON itself.")] = None,
) -> None:
    """Of the process that clients reach. A router passes none of these to its models."""


def _serving(
    *,
    alias: Annotated[Text, Option("--alias", "-a", help="The model's name in answers.")] = None,
    sse_ping_interval: Annotated[
        int, Option(min=-1, help="Seconds of silence before a stream is pinged; 0 for never.")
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
    slot_save_path: Annotated[
        Path | None,
        Option(exists=True, file_okay=False, resolve_path=True, help="A folder for saved slots."),
    ] = None,
) -> None:
    """The server's `Settings`."""


def _habits(
    *,
    cache_type_k: Annotated[Text, Option("--cache-type-k", "-ctk", hidden=True)] = None,
    cache_type_v: Annotated[Text, Option("--cache-type-v", "-ctv", hidden=True)] = None,
    batch_size: Annotated[int | None, Option("--batch-size", "-b", hidden=True)] = None,
    flash_attn: Annotated[Text, Option("--flash-attn", "-fa", hidden=True)] = None,
    jinja: Annotated[bool, Option("--jinja", hidden=True)] = False,
    metrics: Annotated[bool, Option("--metrics", hidden=True)] = False,
    slots: Annotated[bool, Option("--slots", hidden=True)] = False,
    kv_unified: Annotated[bool, Option("--kv-unified", hidden=True)] = False,
) -> None:
    """Usual in llama-server's command lines. All but the cache's types leave nothing to do."""


FRONT, SERVING, HABITS = (inspect.signature(f).parameters for f in (_front, _serving, _habits))
LOAD = flags.loading(
    {
        "context": ("-c", "--ctx-size"),
        "gpu_layers": ("-ngl", "--n-gpu-layers"),
        "sequences": ("-np", "--parallel"),
        "threads": ("-t",),
        "prefill_chunk": ("-ub", "--ubatch-size"),
        "tensor_split": ("-ts",),
        "draft": ("-md", "--model-draft"),
    }
)
_OF_ONE_REQUEST = "tools", "tool_choice", "parallel_tool_calls", "logprobs", "prompt_logprobs"
GENERATION = {
    name: flag
    for name, flag in flags.generating(
        {"temperature": ("--temp",), "max_tokens": ("-n", "--n-predict")}
    ).items()
    if name not in _OF_ONE_REQUEST
}


def translate(habits: flags.Values, load: flags.Values, generation: flags.Values) -> None:
    """Turns llama-server's ways to say things into options."""
    if len(types := {habits["cache_type_k"], habits["cache_type_v"]} - {None}) > 1:
        raise InputError("-ctk and -ctv differ, but keys and values share one type.")
    load["kv_type"] = types.pop() if types else load["kv_type"]
    load["context"] = load["context"] or None
    unlimited = {"gpu_layers": load, "max_tokens": generation, "reasoning_budget": generation}
    for name, options in (unlimited | {"seed": generation}).items():
        options[name] = None if options[name] == -1 else options[name]
