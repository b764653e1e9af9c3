"""Architectures by their GGUF names: the bundled ones, and any from `ferrule.architectures`."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping

import pluggy

from ferrule.errors import ModelError
from ferrule.models.bert import Bert
from ferrule.models.gpt_oss import GptOss
from ferrule.models.hy_v3 import hy_v3
from ferrule.models.qwen35 import Qwen35
from ferrule.models.gemma3 import Gemma3
from ferrule.models.gemma4 import Gemma4
from ferrule.models.llama import llama
from ferrule.models.qwen2 import qwen2
from ferrule.models.qwen3 import qwen3
from ferrule.nn import Encoder, Settings, Weights
from ferrule.plugin.hooks import PROJECT, hookimpl, hookspec

ENTRY_POINT = "ferrule.architectures"

Architecture = Callable[[Settings, Weights], Encoder]


@hookspec
@hookimpl
def ferrule_architectures() -> Mapping[str, Architecture]:
    """Gives architectures by the value of `general.architecture`."""
    return {"bert": Bert, "gemma3": Gemma3, "gemma4": Gemma4, "gpt-oss": GptOss, "hy_v3": hy_v3, "llama": llama, "qwen2": qwen2, "qwen3": qwen3, "qwen35": Qwen35, "qwen35moe": Qwen35, "qwen3moe": qwen3,}


@functools.cache
def plugins() -> pluggy.PluginManager:
    manager = pluggy.PluginManager(PROJECT)
    manager.add_hookspecs(sys.modules[__name__])
    manager.register(sys.modules[__name__])
    manager.load_setuptools_entrypoints(ENTRY_POINT)
    return manager


@functools.cache
def _architectures() -> dict[str, Architecture]:
    return {
        name: build
        for table in plugins().hook.ferrule_architectures()
        for name, build in table.items()
    }


def find_architecture(name: object) -> Architecture:
    if not isinstance(name, str):
        raise ModelError("its metadata has no general.architecture")
    if name not in _architectures():
        known = ", ".join(sorted(_architectures()))
        raise ModelError(f"its architecture is {name!r:.60}, and Ferrule runs only: {known}")
    return _architectures()[name]
