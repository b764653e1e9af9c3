"""The options of loading and of generating, checked where they enter."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ferrule.engine import check
from ferrule.errors import InputError
from ferrule.ir.dtypes import WRITABLE
from ferrule.ir.tensor import OPS
from ferrule.plugin import DeviceOptions
from ferrule.text import ReplyOptions

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

MAX_THREADS = 1024
MAX_CONTEXT = 1 << 24
"""Positions are exact in float32 up to here."""
MAX_CHUNK = 8192
MAX_SEQUENCES = 1024
_MAX_BIAS = 1e30
"""Leaves room in a float32 for the penalties."""

MAX_DRAFT = 64
MAX_LOGPROBS = 1024
_MAX_SCALE = 1000
_SCALE_RANGE = f"scales from -{_MAX_SCALE} to {_MAX_SCALE}"

File = str | os.PathLike[str]
Adapters = File | Sequence[File | tuple[File, float]] | Mapping[File, float]
Scales = Sequence[float] | Mapping[int, float]
"""Of the loaded adapters, in order or by their places in it."""

_DRAFTERS = "ngram", "ngram-mod", "mtp", "draft", "eagle3", "dflash"
_SKIPPED = {
    "full": {},
    "no_topk": {"top_k": 0, "min_p": 0},
    "no_topp": {"top_p": 1, "min_p": 0},
    "no_topk_no_topp": {"top_k": 0, "top_p": 1, "min_p": 0},
}
"""The filters that each `advanced_sampling_mode` leaves out, with their neutral values."""

KV_TYPES = {dtype.name: dtype for dtype in WRITABLE}


@dataclass(frozen=True)
class CompileOptions:
    threads: int | None = None
    strict: bool = False
    deterministic: bool = False
    unfused: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check.integer(self, "threads", 1, MAX_THREADS, optional=True)
        check.flags(self, "strict", "deterministic")
        composites = sorted(name for name, op in OPS.items() if op.decompose)
        if not (isinstance(self.unfused, list | tuple) and not self.unfused):
            wanted = f"a list of some of {', '.join(composites)}"
            check.listed(self, "unfused", lambda x: _is_name(x) and x in composites, str, wanted)

    @property
    def for_devices(self) -> DeviceOptions:
        return DeviceOptions(
            self.threads, self.deterministic, unfused=frozenset(self.unfused or ())
        )


@dataclass(frozen=True)
class LoadOptions(CompileOptions):
    devices: Sequence[str] | None = None
    tensor_split: Sequence[float] | None = None
    gpu_layers: int | None = None
    n_cpu_moe: int | None = None
    n_cpu_ffn: int = 0
    override: Mapping[str, str] | None = None
    fit: bool = True
    context: int | None = None
    sequences: int = 1
    kv_type: str = "f16"
    prefill_chunk: int = 512
    prefix_cache: bool | int = True
    speculate: str | None = None
    draft: str | os.PathLike[str] | None = None
    n_min: int = 0
    n_max: int | None = None
    p_min: float = 0.0
    verify: str = "match"
    back_off: bool = True
    advanced_sampling_mode: str = "full"
    lora: Adapters | None = None
    mmproj: File | bool | None = None
    mmproj_device: str | None = None
    quantize: str | None = None
    progress: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check.listed(self, "devices", _is_name, str, "a list of backends' names or device ids")
        check.listed(self, "tensor_split", _is_share, float, "a list of numbers from 0 to 1e30")
        shares = self.tensor_split
        check.require(
            shares is None or any(shares), "tensor_split", shares, "above 0 for some device"
        )
        if self.gpu_layers is not None:
            _layers(self, "gpu_layers", "0 or more, or left out for all")
        if self.n_cpu_moe is not None:
            _layers(self, "n_cpu_moe", "a count of layers, 0 or more")
        _layers(self, "n_cpu_ffn", "a count of layers, 0 or more")
        _patterns(self, "override")
        check.integer(self, "sequences", 1, MAX_SEQUENCES)
        check.integer(self, "context", 1, MAX_CONTEXT, optional=True)
        check.integer(self, "prefill_chunk", 1, MAX_CHUNK)
        check.flags(self, "fit", "progress")
        check.choice(self, "kv_type", KV_TYPES)
        check.choice(self, "advanced_sampling_mode", _SKIPPED)
        limit = self.prefix_cache
        if isinstance(limit, bool | np.bool_):
            object.__setattr__(self, "prefix_cache", bool(limit))
        else:
            valid = isinstance(limit, Integral) and limit >= 0
            check.require(valid, "prefix_cache", limit, "True, False or a number of bytes")
            object.__setattr__(self, "prefix_cache", int(limit))
        self._check_speculation()
        valid = _is_file(self.mmproj) or isinstance(self.mmproj, bool | None)
        check.require(valid, "mmproj", self.mmproj, "a projector's file, True or False")
        valid = self.mmproj_device is None or _is_name(self.mmproj_device)
        check.require(valid, "mmproj_device", self.mmproj_device, "a backend's name or a device id")
        object.__setattr__(self, "lora", self.adapters or None)

    @property
    def adapters(self) -> tuple[tuple[str, float], ...]:
        """`lora`, as paths and their scales."""
        given: Any = () if self.lora is None else self.lora
        if isinstance(given, Mapping):
            given = list(given.items())
        elif _is_file(given) or _is_scaled(given):
            given = [given]
        wanted = f"a path, or a list of paths or of (path, scale), with {_SCALE_RANGE}"
        check.require(isinstance(given, list | tuple), "lora", self.lora, wanted)
        pairs = [(item, 1.0) if _is_file(item) else item for item in given]
        check.require(all(map(_is_scaled, pairs)), "lora", self.lora, wanted)
        return tuple((os.fspath(path), float(scale)) for path, scale in pairs)

    def _check_speculation(self) -> None:
        if self.speculate is not None:
            check.choice(self, "speculate", _DRAFTERS)
        kind, draft = self.speculate, self.draft
        check.require(
            isinstance(draft, str | os.PathLike | None) and draft != "", "draft", draft, "a model"
        )
        if kind and (draft is None) != (kind in _DRAFTERS[:3]):
            wanted = "takes no draft" if draft else "needs draft, the drafter's file"
            raise InputError(f"speculate={kind!r} {wanted}.")
        check.integer(self, "n_max", 1, MAX_DRAFT, optional=True)
        check.integer(self, "n_min", 0, self.n_max or MAX_DRAFT)
        check.number(self, "p_min", 0, 1)
        check.choice(self, "verify", ("match", "rejection"))
        check.flags(self, "back_off")
        for name in () if kind or draft else ("n_min", "n_max", "p_min", "verify"):
            if getattr(self, name) != getattr(LoadOptions, name):
                raise InputError(f"{name} is for speculation, so it needs speculate or draft.")


@dataclass(frozen=True)
class GenerationOptions(ReplyOptions):
    max_tokens: int | None = None
    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    seed: int | None = None
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_last_n: int = 64
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    lora: Scales | None = None

    @property
    def constrains(self) -> bool:
        """Whether a grammar or a budget may ever rule tokens out."""
        rules = self.json_schema, self.regex, self.grammar, self.tools, self.reasoning_budget
        return any(rule is not None for rule in rules)

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("logprobs", "prompt_logprobs"):
            if isinstance(flag := getattr(self, name), bool):
                object.__setattr__(self, name, 0 if flag else None)
            check.integer(self, name, 0, MAX_LOGPROBS, optional=True)
        check.integer(self, "max_tokens", 0, optional=True)
        check.integer(self, "top_k", 0)
        check.integer(self, "seed", 0, optional=True)
        check.integer(self, "repeat_last_n", 0)
        check.number(self, "temperature", 0, 1000)
        check.number(self, "top_p", 0, 1)
        check.number(self, "min_p", 0, 1)
        check.number(self, "repeat_penalty", 0.001, 1000)
        check.number(self, "presence_penalty", -1000, 1000)
        check.number(self, "frequency_penalty", -1000, 1000)
        bias = {} if self.logit_bias is None else self.logit_bias
        check.require(
            isinstance(bias, Mapping)
            and all(check.within(value, -math.inf, _MAX_BIAS) for value in bias.values()),
            "logit_bias",
            bias,
            f"a mapping from token ids to numbers from -inf to {_MAX_BIAS}",
        )
        bias = {
            t: value if check.within(value, -_MAX_BIAS, math.inf) else -math.inf
            for t, value in bias.items()
        }
        object.__setattr__(self, "logit_bias", bias)
        object.__setattr__(self, "lora", adapter_scales(self.lora))


Options = TypeVar("Options", bound="DataclassInstance")


def parse(kind: type[Options], given: Mapping[str, Any]) -> Options:
    """None stands for an option's default."""
    refuse_unknown(given, [field.name for field in fields(kind)])
    return kind(**{name: value for name, value in given.items() if value is not None})


def refuse_unknown(given: Mapping[str, Any], known: Sequence[str]) -> None:
    for name in sorted(given.keys() - known):
        import difflib

        near = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, known, 1))
        raise InputError(
            f"There is no option {name!r} here.{near} The options are: {', '.join(known)}."
        )


def generation_options(given: Mapping[str, Any], mode: str, vocabulary: int) -> GenerationOptions:
    """A filter that the sampling mode skips is off by default, and may not be asked for."""
    unset = {name: off for name, off in _SKIPPED[mode].items() if given.get(name) is None}
    options = parse(GenerationOptions, {**given, **unset})
    for name, neutral in _SKIPPED[mode].items():
        value = getattr(options, name)
        if value != neutral and not (name == "top_k" and value >= vocabulary):
            raise InputError(
                f"{name} is {value}, and the model is loaded with advanced_sampling_mode={mode!r}, "
                "which skips it. Leave it out, or load with 'full'."
            )
    return options


def adapter_scales(lora: Any) -> dict[int, float] | None:
    """By the adapters' places."""
    if lora is None:
        return None
    listed = lora.tolist() if isinstance(lora, np.ndarray) else lora
    scales = dict(enumerate(listed)) if isinstance(listed, list | tuple) else listed
    valid = isinstance(scales, Mapping) and all(
        isinstance(id, Integral) and _is_scale(scale) for id, scale in scales.items()
    )
    wanted = f"a list of the loaded adapters' scales, or {{id: scale}}, with {_SCALE_RANGE}"
    check.require(valid, "lora", lora, wanted)
    return {int(id): float(scale) for id, scale in scales.items()}


def _is_file(value: object) -> bool:
    return isinstance(value, str | os.PathLike) and value != ""


def _is_scale(value: object) -> bool:
    return check.within(value, -_MAX_SCALE, _MAX_SCALE)


def _is_scaled(value: object) -> bool:
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    return _is_file(value[0]) and _is_scale(value[1])


def _layers(options: object, name: str, wanted: str) -> None:
    value = getattr(options, name)
    check.require(
        isinstance(value, Integral) and check.within(value, 0, math.inf), name, value, wanted
    )
    object.__setattr__(options, name, int(value))


def _is_name(value: object) -> bool:
    """Of a device, or of several that are joined by "+"."""
    return isinstance(value, str) and all(value.split("+"))


def _is_share(value: object) -> bool:
    return check.within(value, 0, 1e30)


def _patterns(options: object, name: str) -> None:
    if (value := getattr(options, name)) is None:
        return
    valid = isinstance(value, Mapping) and all(
        isinstance(pattern, str) and _is_name(device) for pattern, device in value.items()
    )
    check.require(valid, name, value, "a mapping from regular expressions to devices")
    for pattern in value:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(
                f"{name} has {pattern!r:.80}, which is no regular expression: {error}."
            ) from None
