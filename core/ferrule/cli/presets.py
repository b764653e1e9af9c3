"""Works out a router's models and their flags, from its folder, presets and command line."""

import configparser
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from ferrule.cli import flags, serve_flags
from ferrule.cli.loading import options_of
from ferrule.cli.terminal import note
from ferrule.engine.options import GenerationOptions
from ferrule.errors import InputError, located
from ferrule.server.fetching import parse_hosts
from ferrule.server.router import Entry, find_models, projector_beside
from ferrule.weights.mapping import expand_path

Layer = dict[str, list[str]]
"""By parameter, the arguments that set it."""

_ALL = "*"
_OF_AN_ENTRY = "source", "load_on_startup", "stop_timeout"
_CHOSEN_BY_THE_ROUTER = "host", "port", "alias"
_PATHS = "source", "draft", "mmproj", "chat_template_file", "slot_save_path"
_TEXTS_OR_FILES = "json_schema", "grammar", "chat_template_kwargs"
_RIVALS = (
    {"mmproj", "no_mmproj"},
    {"kv_type", "cache_type_k", "cache_type_v"},
    {"n_cpu_moe", "cpu_moe"},
    {"prefix_cache", "cache_ram"},
)
_VARIABLES = {"n-parallel": "parallel", "batch": "batch-size", "ubatch": "ubatch-size"}
"""llama-server's LLAMA_ARG_ names that are not their flags' names."""

_keys = typer.Typer(add_completion=False, context_settings={"help_option_names": []})


@_keys.command()
@flags.grouped(
    serving=serve_flags.SERVING,
    load=serve_flags.LOAD,
    generation=serve_flags.GENERATION,
    habits=serve_flags.HABITS,
)
def _checked(
    *,
    source: Annotated[str, typer.Option("--model", "-m", "--hf-repo", "-hf")] = "",
    load_on_startup: bool = False,
    stop_timeout: Annotated[float, typer.Option(min=0, max=86_400)] = Entry.stop_timeout,
    serving: flags.Values,
    load: flags.Values,
    generation: flags.Values,
    habits: flags.Values,
) -> None:
    """Its flags are a preset's keys. It checks all that can be without the model."""
    serve_flags.translate(habits, load, generation)
    GenerationOptions(**generation)
    options_of(load)
    if serving["image_hosts"]:
        parse_hosts(flags.items(serving["image_hosts"]))


_COMMAND = typer.main.get_command(_keys)


def catalog(
    invocation: typer.Context, folder: Path | None, preset: Path | None, own: Collection[str]
) -> dict[str, Entry]:
    """`own` names the parameters that are the router's, and not its models'."""
    if invocation.params["alias"]:
        raise InputError("--alias names one model. Among many, a preset's section does.")
    if folder and not expand_path(folder).is_dir():
        raise InputError(f"--models-dir takes a folder, and {folder} is not one.")
    found = find_models(expand_path(folder).absolute()) if folder else {}
    reserved = _spellings(p for p in invocation.command.params if p.name in {*own, "alias"})
    sections = _read(expand_path(preset), reserved) if preset else {}
    shared, given = sections.pop(_ALL, {}), _given(invocation)
    if "source" in shared:
        raise InputError(f"{preset}, [{_ALL}]: model belongs in a model's own section.")
    entries = {}
    for name in sorted(found | sections):
        layer = _stacked(shared, sections.get(name, {}), given)
        if fault := _fault(layer):
            section = _ALL if fault == _fault(shared | given) else name
            raise InputError(fault if fault == _fault(given) else f"{preset}, [{section}]: {fault}")
        values = _COMMAND.make_context(name, _arguments(layer)).params
        source = values["source"] or found.get(name) or (name if "/" in name else None)
        if not source:
            raise InputError(
                f"{preset}, [{name}]: --models-dir has no model of that name. Add model = FILE."
            )
        mmproj = False if values["no_mmproj"] else values["mmproj"]
        if mmproj is None and not values["source"] and name in found:
            mmproj = (beside := projector_beside(found[name])) and str(beside)
            layer |= {"mmproj": [f"--mmproj={mmproj}"]} if mmproj else {}
        passed = _arguments({key: layer[key] for key in layer if key not in _OF_AN_ENTRY})
        entries[name] = Entry(
            str(source), tuple(passed), values["load_on_startup"], values["stop_timeout"], mmproj
        )
    if not entries:
        places = " or ".join(str(place) for place in (folder, preset) if place)
        raise InputError(f"There is no model in {places}.")
    return entries


def _stacked(*layers: Layer) -> Layer:
    """A later one wins, also over an earlier one's other way to say the same."""
    stack: Layer = {}
    for layer in layers:
        for names in _RIVALS:
            stack |= {name: [] for name in names} if layer.keys() & names else {}
        stack |= layer
    return stack


def _given(invocation: typer.Context) -> Layer:
    return {
        name: _spelled(parameter, invocation.params[name])
        for parameter in _COMMAND.params
        if (name := parameter.name)
        and (source := invocation.get_parameter_source(name))
        and source.name == "COMMANDLINE"
    }


def _spelled(parameter: Any, value: Any) -> list[str]:
    if parameter.is_flag:
        return list(parameter.opts[:1] if value else parameter.secondary_opts[:1])
    return [f"{parameter.opts[0]}={each}" for each in (value if parameter.multiple else [value])]


def _arguments(layer: Layer) -> list[str]:
    return [argument for arguments in layer.values() for argument in arguments]


def _fault(layer: Layer) -> str | None:
    try:
        _COMMAND.invoke(_COMMAND.make_context("", _arguments(layer)))
    except typer.BadParameter as error:
        return error.format_message()
    except InputError as error:
        return str(error)
    return None


def _spellings(parameters: Any) -> dict[str, Any]:
    return {flag.lstrip("-"): parameter for parameter in parameters for flag in parameter.opts}


def _read(file: Path, reserved: Mapping[str, Any]) -> dict[str, Layer]:
    parser = configparser.ConfigParser(delimiters="=", interpolation=None, default_section="")
    parser.SECTCRE = re.compile(r"\[\s*(?P<header>.+?)\s*\]\s*(?:[;#].*)?$")
    try:
        text = file.read_text("utf-8-sig")
        # llama-server's files open with this line, outside any section.
        parser.read_string(re.sub(r"(?im)^[ \t]*version[ \t]*=.*", "", text), str(file))
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {file} as UTF-8 text: {error}.") from None
    except configparser.MissingSectionHeaderError as error:
        raise InputError(
            f"{file}, line {error.lineno}: {error.line.strip()!r:.80} is in no section. Put it "
            f"under [{_ALL}], or under a model's name."
        ) from None
    except configparser.Error as error:
        raise InputError(" ".join(str(error).split())) from None
    return {name: _layer(parser[name], file, reserved) for name in parser.sections()}


def _layer(section: configparser.SectionProxy, file: Path, reserved: Mapping[str, Any]) -> Layer:
    layer: Layer = {}
    known = _spellings(_COMMAND.params)
    for key, text in section.items():
        where = f"{file}, [{section.name}]: {key}"
        flag = key.removeprefix("llama_arg_").replace("_", "-").lstrip("-")
        flag = _VARIABLES.get(flag, flag)
        parameter = known.get(flag) or known.get(flag.removeprefix("no-"))
        if flag in reserved and reserved[flag].name in _CHOSEN_BY_THE_ROUTER:
            note(f"{where} is skipped, since the router chooses it.")
        elif flag in reserved:
            raise InputError(f"{where} is the router's own flag. Give it on the command line.")
        elif not parameter or not (flag in known or parameter.is_flag):
            raise InputError(f"{where} is not a flag. `ferrule serve --help` lists them.")
        elif parameter.name in layer:
            raise InputError(f"{where} sets {parameter.opts[0]} a second time.")
        else:
            value = _value(parameter, text, file.parent, where)
            layer[parameter.name] = _spelled(parameter, value if flag in known else not value)
    return layer


def _value(parameter: Any, text: str, beside: Path, where: str) -> object:
    lines = [value for line in text.split("\n") if (value := _bare(line))]
    if not lines:
        raise InputError(f"{where} has no value. One that starts with # or ; needs quotes.")
    if parameter.name in ("lora", "voice"):
        return [_located(line, beside, where, hub=False) for line in lines]
    if parameter.name == "lora_scaled":
        return [_located_adapter(line, beside, where) for line in lines]
    if parameter.multiple:
        return lines
    if len(lines) > 1:
        raise InputError(f"{where} takes one value, but {lines[1]!r:.80} is indented under it.")
    (value,) = lines
    if parameter.is_flag:
        if (truth := configparser.ConfigParser.BOOLEAN_STATES.get(value.lower())) is None:
            raise InputError(f"{where} takes true or false, not {value!r:.80}.")
        return truth
    if parameter.name in _PATHS:
        return _located(value, beside, where, hub=parameter.name != "mmproj")
    if parameter.name in _TEXTS_OR_FILES and value.startswith("@"):
        return f"@{_located(value[1:], beside, where)}"
    return value


def _bare(line: str) -> str:
    """Without its comment, or the quotes around it."""
    quoted = re.fullmatch(r"""(["'])((?:(?!\1).)*)\1\s*(?:[;#].*)?""", line)
    return quoted[2] if quoted else re.sub(r"(^|\s+)[;#].*", "", line)


def _located_adapter(text: str, beside: Path, where: str) -> str:
    with located(where):
        path, scale = flags.scaled_adapter(text)
    return f"{_located(path, beside, where, hub=False)}:{scale}"


def _located(text: str, beside: Path, where: str, hub: bool = True) -> str:
    """llama-server looks in the working directory, so that comes first."""
    path = expand_path(text)
    for candidate in (path, beside / path):
        if candidate.exists():
            return str(candidate.absolute())
    if hub and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.gguf)(:[\w.-]+)?", text, re.IGNORECASE):
        return text  # A name on the hub.
    raise InputError(f"{where} names {text}, which does not exist.")
