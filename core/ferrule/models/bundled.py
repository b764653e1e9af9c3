"""The plugin that gives Ferrule's own architectures."""

from __future__ import annotations

from collections.abc import Mapping

from ferrule.models import (
    bert_layout,
    deepseek_ocr_layout,
    gemma3_layout,
    gemma4_layout,
    gpt_oss_layout,
    hy_v3_layout,
    llama_layout,
    qwen2_layout,
    qwen3_layout,
    qwen35_layout,
    smolvlm_layout,
)
from ferrule.models.bert import Bert
from ferrule.models.deepseek_ocr import deepseek_ocr
from ferrule.models.deepseek_ocr_vision import DeepseekOcrVision
from ferrule.models.gemma3 import Gemma3
from ferrule.models.gemma4 import Gemma4
from ferrule.models.gemma4_vision import Gemma4Vision
from ferrule.models.gpt_oss import GptOss
from ferrule.models.hy_v3 import hy_v3
from ferrule.models.llama import llama
from ferrule.models.qwen2 import qwen2
from ferrule.models.qwen3 import qwen3
from ferrule.models.qwen35 import Qwen35
from ferrule.models.qwen35_vision import Qwen35Vision
from ferrule.models.registry import Architecture, ProjectorType
from ferrule.models.smolvlm import SmolVlm
from ferrule.plugin import hookimpl
from ferrule.weights.layout import Layout


@hookimpl
def ferrule_architectures() -> Mapping[str, Architecture]:
    return {
        "bert": Bert,
        "deepseek2-ocr": deepseek_ocr,
        "gemma3": Gemma3,
        "gemma4": Gemma4,
        "gpt-oss": GptOss,
        "hy_v3": hy_v3,
        "llama": llama,
        "qwen2": qwen2,
        "qwen3": qwen3,
        "qwen35": Qwen35,
        "qwen35moe": Qwen35,
        "qwen3moe": qwen3,
    }


@hookimpl
def ferrule_layouts() -> Mapping[str, Layout]:
    return {
        **bert_layout.LAYOUTS,
        **deepseek_ocr_layout.LAYOUTS,
        **gemma3_layout.LAYOUTS,
        **gemma4_layout.LAYOUTS,
        **gpt_oss_layout.LAYOUTS,
        **hy_v3_layout.LAYOUTS,
        **llama_layout.LAYOUTS,
        **qwen2_layout.LAYOUTS,
        **qwen3_layout.LAYOUTS,
        **qwen35_layout.LAYOUTS,
        **smolvlm_layout.LAYOUTS,
    }


@hookimpl
def ferrule_projectors() -> Mapping[str, ProjectorType]:
    return {
        "deepseekocr": DeepseekOcrVision,
        "gemma4v": Gemma4Vision,
        "idefics3": SmolVlm,
        "qwen3vl_merger": Qwen35Vision,
    }
