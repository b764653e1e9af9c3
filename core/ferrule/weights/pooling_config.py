"""Reads how sentence-transformers pools a model's tokens, as GGUF's `pooling_type`."""

from __future__ import annotations

from pathlib import Path

from ferrule.errors import ModelError
from ferrule.weights.settings import read_json, read_settings

MODULES = "modules.json"

_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}
_FLAG = "pooling_mode_"
_MODES_OF_FLAGS = {"mean_tokens": "mean", "cls_token": "cls"}


def pooling_file(folder: Path) -> str | None:
    """The name of the config of the folder's pooling module, if it has one."""
    path, found = folder / MODULES, None
    modules = read_json(path, [])
    for module in modules if isinstance(modules, list) else [None]:
        match module:
            case {"type": str(kind)} if kind.endswith((".Transformer", ".Normalize")):
                pass
            case {"type": str(kind), "path": str(name)} if kind.endswith(".Pooling"):
                if name != Path(name).name or name in ("", "..") or not name.isprintable():
                    raise ModelError(f"{path}: the pooling module must be a folder beside it.")
                found = f"{name}/config.json"
            case {"type": str(kind)}:
                raise ModelError(
                    f"{path} has a module {kind!r:.80}, which is not supported. Only Transformer, "
                    "Pooling and Normalize are."
                )
            case _:
                raise ModelError(f"{path} does not hold a list of modules. Fetch it again.")
    return found


def pooling_keys(folder: Path) -> dict[str, int]:
    if (name := pooling_file(folder)) is None:
        return {}
    if not (folder / name).exists():
        raise ModelError(f"{folder} is missing {name}, which its {MODULES} lists. Fetch it again.")
    config = read_settings(folder / name)
    flags = [k.removeprefix(_FLAG) for k in config.values if k.startswith(_FLAG) and config.flag(k)]
    stated = config.get("pooling_mode", [_MODES_OF_FLAGS.get(flag, flag) for flag in flags])
    modes = stated if isinstance(stated, list) else [stated]
    if len(modes) != 1 or str(modes[0]) not in _TYPES:
        raise ModelError(
            f"{config.path}: pooling by {modes!r:.80} is not supported. It must be one of: "
            f"{', '.join(_TYPES)}."
        )
    return {"pooling_type": _TYPES[modes[0]]}
