"""The flags that commands share. Names, types and defaults come from the library's options."""

import contextlib
import functools
import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, get_type_hints

import typer

from ferrule import runtime
from ferrule.engine.options import KV_TYPES, GenerationOptions, LoadOptions
from ferrule.errors import InputError

Command = Callable[..., None]
Group = Mapping[str, inspect.Parameter]
Values = dict[str, Any]
Aliases = Mapping[str, tuple[str, ...]]
_NONE: Aliases = {}

Source = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A GGUF file, a folder of safetensors, or owner/repo[:Q4_K_M]."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

HELP = {
    "backend": "A backend's name or a device id, as `ferrule devices` lists them.",
    "threads": "CPU threads. By default, one for each core that may be used.",
    "strict": "Fail if an op would fall back to another device.",
    "deterministic": "Give the same bits whatever the batch, chunk size and thread count.",
    "unfused": "Run these fusions and composite ops as their parts, such as route,norm_glu.",
    "devices": "Split the layers over these; a+b is a tensor-parallel group. With a backend that "
    "makes groups, its members.",
    "tensor_split": "Each device's share of the layers, or each member's share of the work.",
    "gpu_layers": "Put only this many layers, the last, on the devices. By default, all that fit.",
    "n_cpu_moe": "Keep the experts of this many layers, the first, on the host. By default, of as "
    "few as fit.",
    "n_cpu_ffn": "Keep the feed-forward of this many layers, the first, on the host.",
    "override": "Put the tensors that match on a device, or on host. May be repeated; the first "
    "match wins.",
    "fit": "Choose the context and placement that are left out, for the memory that is free.",
    "context": "The most tokens in a sequence. Without a default, the trained length if it fits.",
    "sequences": "Fit the memory for this many full contexts at once.",
    "kv_type": f"The KV cache's type: {', '.join(KV_TYPES)}.",
    "prefill_chunk": "Prompt tokens in one step.",
    "prefix_cache": "The most bytes to keep of earlier prompts; 0 keeps none. By default, as much "
    "as --sequences full contexts.",
    "speculate": "Draft tokens ahead: ngram, ngram-mod, mtp, draft, eagle3 or dflash.",
    "draft": "The drafter's model. It tells its own kind.",
    "n_min": "Discard a draft of fewer tokens.",
    "n_max": "The most tokens in a draft.",
    "p_min": "End a draft where the drafter is less sure than this.",
    "verify": "How a draft is checked: match, or rejection for rejection sampling.",
    "back_off": "Draft less, or not at all, while that is no faster.",
    "advanced_sampling_mode": "Leave filters out: full, no_topk, no_topp or no_topk_no_topp.",
    "lora": "A LoRA adapter: a GGUF file or a PEFT folder. May be repeated.",
    "lora_scaled": "Likewise, with a scale. These are numbered after those of --lora.",
    "mmproj": "The projector that lets the model see: an mmproj GGUF. By default, the one in the "
    "model's folder of safetensors or hub repository.",
    "no_mmproj": "Load no projector, and take text alone.",
    "mmproj_device": "The projector's device, or host. By default, that of the last layer.",
    "quantize": "Quantize safetensors on first load, and cache the result: q8_0.",
    "progress": "Show progress on standard error.",
    "max_tokens": "The most tokens to generate. By default, until the context is full.",
    "temperature": "0 always takes the likeliest token.",
    "top_k": "Keep this many of the likeliest tokens; 0 keeps all.",
    "top_p": "Keep the likeliest tokens, up to this total probability.",
    "min_p": "Drop tokens less likely than this fraction of the likeliest.",
    "seed": "Makes sampling repeatable.",
    "stop": "End the answer before this text. May be repeated.",
    "ignore_eos": "Go on past end-of-turn tokens.",
    "repeat_penalty": "Scales down the logits of recent tokens; 1 is off.",
    "presence_penalty": "Taken from a recent token's logit once.",
    "frequency_penalty": "Taken from a recent token's logit for each use.",
    "repeat_last_n": "How many tokens the penalties count as recent.",
    "logit_bias": "Add to a token's logit; a bias of -inf bans it. May be repeated.",
    "json_schema": "Hold the answer to this JSON schema, or to the one in @FILE.",
    "regex": "Hold the answer to this regular expression.",
    "grammar": "Hold the answer to this GBNF grammar, or to the one in @FILE.",
    "tools": "A JSON list of the functions that the model may call, or @FILE.",
    "tool_choice": "auto, none, required, or a tool's name.",
    "parallel_tool_calls": "Allow several calls in one answer.",
    "reasoning_budget": "The most tokens of reasoning.",
    "reasoning_budget_message": "Ends the reasoning when its budget runs out.",
    "logprobs": "With --json, give each token's log probability, and this many rivals.",
    "prompt_logprobs": "Likewise for the prompt's tokens.",
}

_REPEATED = {
    "stop": "<str>",
    "logit_bias": "<id=bias>",
    "override": "<regex=device>",
    "lora": "<file>",
    "lora_scaled": "<file:scale>",
}
"""The flags that may be given many times, and how the help shows their values."""
_LISTED = {"devices": "<name,...>", "tensor_split": "<share,...>", "unfused": "<op,...>"}
"""Likewise for those that take a list with commas."""
_TEXTUAL = "draft", "mmproj", "json_schema", "tools", "tool_choice"
_UNSAID = {"top_k": int, "top_p": float, "min_p": float, "prefix_cache": int}
"""The flags that are passed on only if given, since their defaults depend on other options."""


def _flag(name: str, kind: Any, default: object, *others: str) -> inspect.Parameter:
    spelling = name.replace("_", "-")
    text = HELP.get(name)
    if name in _UNSAID:
        text = text if default is True else f"{text}  [default: {default}]"
        kind, default = _UNSAID[name] | None, None
    switch = f"--{spelling}/--no-{spelling}" if default is True else f"--{spelling}"
    metavar = (_REPEATED | _LISTED).get(name)
    option = typer.Option(switch, *others, help=text, metavar=metavar)
    if name in _REPEATED:
        kind = list[str] | None
    elif name in _LISTED or name in _TEXTUAL:
        kind = str | None
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


def _group(
    options: type[LoadOptions | GenerationOptions], aliases: Aliases = _NONE, **defaults: object
) -> Group:
    kinds = get_type_hints(options)
    return {
        name: _flag(name, kinds[name], defaults.get(name, field.default), *aliases.get(name, ()))
        for field in fields(options)
        for name in [field.name]
    }


def loading(aliases: Aliases = _NONE, **defaults: object) -> Group:
    """The arguments of `runtime.load`, with any names and defaults that a command adds."""
    backend = inspect.signature(runtime.load).parameters["backend"].default
    aliases = {"mmproj": ("-mm",), "mmproj_device": ("-mmdev",), **aliases}
    options = _group(LoadOptions, aliases, progress=True, **defaults)
    others = _flag("lora_scaled", str, None), _flag("no_mmproj", bool, False)
    return {"backend": _flag("backend", str, backend), **options, **{x.name: x for x in others}}


def generating(aliases: Aliases = _NONE) -> Group:
    """A command runs its adapters as it loaded them, so `lora` is a flag of the load alone."""
    return without(_group(GenerationOptions, aliases), "lora")


def without(group: Group, *names: str) -> Group:
    """For a command that these flags would do nothing for."""
    return {name: flag for name, flag in group.items() if name not in names}


LOAD = loading()
GENERATION = generating()
REPLYING = "prefix_cache", "p_min", "verify", "back_off", "advanced_sampling_mode"
"""The load flags that change how replies are made, and neither a plan nor its memory."""
PROJECTOR = "mmproj", "no_mmproj", "mmproj_device"


def grouped(**groups: Group) -> Callable[[Command], Command]:
    """Gives a command each group's flags. It gets their values as a dict, by the group's name."""

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gather(**given: Any) -> None:
            for name, read in _READERS.items():
                if given.get(name) is not None:
                    given[name] = read(given[name])
            values = {
                label: {
                    name: value
                    for name in group
                    if (value := given.pop(name)) is not None or name not in _UNSAID
                }
                for label, group in groups.items()
            }
            for options in values.values():
                if scaled := options.pop("lora_scaled", None):
                    options["lora"] = [*(options.get("lora") or ()), *scaled]
                if options.pop("no_mmproj", False):
                    options["mmproj"] = False
            command(**given, **values)

        own = [p for p in inspect.signature(command).parameters.values() if p.name not in groups]
        parameters = [*own, *(flag for group in groups.values() for flag in group.values())]
        vars(gather)["__signature__"] = inspect.Signature(parameters)
        gather.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return gather

    return decorate


def spelled(options: Mapping[str, Any]) -> str:
    """The flags that give these options."""
    return " ".join(
        f"--{name.replace('_', '-')} {','.join(map(str, value)) if name in _LISTED else value}"
        for name, value in options.items()
    )


def items(text: str) -> list[str]:
    return re.sub(r"\s*([,+])\s*", r"\1", text.strip()).removesuffix(",").split(",")


def _shares(text: str) -> list[float]:
    try:
        return [float(share) for share in items(text.replace("/", ","))]
    except ValueError:
        raise InputError(f"--tensor-split takes numbers, such as 3,1, not {text!r}.") from None


def _overrides(texts: list[str]) -> dict[str, str]:
    overrides: dict[str, str] = {}
    for text in texts:
        pattern, _, device = map(str.strip, text.rpartition("="))  # A pattern may have one too.
        if re.search(r"=[\w:+ ]+,", pattern):
            raise InputError(f"--override takes one REGEX=DEVICE, not {text!r}. Repeat the flag.")
        if not (pattern and device):
            raise InputError(f"--override takes REGEX=DEVICE, such as ffn_up=host, not {text!r}.")
        overrides.setdefault(pattern, device)
    return overrides


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise InputError(f"--logit-bias takes ID=BIAS, such as 504=-2.5, not {text!r}.") from None


def scaled_adapter(text: str) -> tuple[str, float]:
    path, _, scale = text.rpartition(":")
    with contextlib.suppress(ValueError):
        if path:
            return path, float(scale)
    raise InputError(f"--lora-scaled takes FILE:SCALE, such as style.gguf:0.5, not {text!r}.")


def text_of(value: str) -> str:
    if not value.startswith("@"):
        return value
    try:
        return Path(value[1:]).expanduser().read_text("utf-8-sig")
    except (OSError, RuntimeError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {value[1:]} as UTF-8 text: {error}.") from None


def from_json(text: str, flag: str) -> Any:
    try:
        return json.loads(text_of(text))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{flag} takes JSON, or @FILE: {error}.") from None


def _variables(text: str) -> dict[str, Any]:
    if not isinstance(found := from_json(text, "--chat-template-kwargs"), dict):
        raise InputError("--chat-template-kwargs takes a JSON object.")
    return found


_READERS: dict[str, Callable[[Any], object]] = {
    "devices": items,
    "unfused": items,
    "tensor_split": _shares,
    "override": _overrides,
    "lora_scaled": lambda texts: [*map(scaled_adapter, texts)],
    "json_schema": text_of,
    "grammar": text_of,
    "tools": lambda text: from_json(text, "--tools"),
    "chat_template_kwargs": _variables,
    "logit_bias": lambda texts: dict(map(_bias, texts)),
}
