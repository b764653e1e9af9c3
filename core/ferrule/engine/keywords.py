"""The options as editors and type checkers see them. `None` stands for any one's default."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

from ferrule.engine.options import Adapters, File, Scales
from ferrule.media.sound import SoundSource


class CompileKeywords(TypedDict, total=False):
    threads: int | None
    strict: bool | None
    deterministic: bool | None
    unfused: Sequence[str] | None


class LoadKeywords(CompileKeywords, total=False):
    devices: Sequence[str] | None
    tensor_split: Sequence[float] | None
    gpu_layers: int | None
    n_cpu_moe: int | None
    n_cpu_ffn: int | None
    override: Mapping[str, str] | None
    fit: bool | None
    context: int | None
    sequences: int | None
    kv_type: str | None
    prefill_chunk: int | None
    prefix_cache: bool | int | None
    speculate: str | None
    draft: File | None
    n_min: int | None
    n_max: int | None
    p_min: float | None
    verify: Literal["match", "rejection"] | None
    back_off: bool | None
    advanced_sampling_mode: str | None
    lora: Adapters | None
    mmproj: File | bool | None
    mmproj_device: str | None
    quantize: str | None
    progress: bool | None


class GenerationKeywords(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    repeat_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repeat_last_n: int | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    prompt_logprobs: int | None
    lora: Scales | None
    json_schema: Mapping[str, Any] | str | None
    regex: str | None
    grammar: str | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_budget: int | None
    reasoning_budget_message: str | None


class ChatKeywords(GenerationKeywords, total=False):
    template_variables: Mapping[str, Any] | None


class SpeechKeywords(TypedDict, total=False):
    voice: SoundSource | None
    temperature: float | None
    seed: int | None
