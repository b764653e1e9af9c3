"""Sets a run up. The cheapest checks come first, and all come before a device gets the model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import Any

from ferrule.engine.devices import choose_devices
from ferrule.errors import FerruleError, InputError
from ferrule.scheduler import registry
from ferrule.train.dataset import Dataset, make_dataset
from ferrule.train.display import Display
from ferrule.train.identity import check_same_run, describe
from ferrule.train.learner import Learner, trace_trainable
from ferrule.train.log import open_log
from ferrule.train.loop import Loop
from ferrule.train.options import split_options
from ferrule.train.outputs import as_path, check_outputs
from ferrule.train.records import read_records
from ferrule.train.results import Step, Trained
from ferrule.train.schedule import Schedule
from ferrule.train.signals import Signals
from ferrule.train.snapshot import Snapshot
from ferrule.weights import open_checkpoint
from ferrule.weights.adapter import write_adapter
from ferrule.weights.mapping import expand_path
from ferrule.weights.replacing import sweep


def launch(
    source: str | os.PathLike[str],
    data: str | os.PathLike[str] | Iterable[Mapping[str, Any]],
    out: str | os.PathLike[str],
    backend: str,
    on_step: Callable[[Step], object] | None,
    given: Mapping[str, Any],
) -> Trained:
    options, load = split_options(given)
    if not (on_step is None or callable(on_step)):
        raise InputError(f"on_step must be a function of one argument, not {on_step!r:.80}.")
    devices = choose_devices(registry.installed(), backend, load)
    lines = as_path(data, "data") if isinstance(data, str | os.PathLike) else data
    inputs = [path for path in (expand_path(source), lines) if isinstance(path, Path)]
    outputs, display, signals = check_outputs(out, inputs), Display(load.progress), Signals()
    with open_log(outputs.log) as log:
        saved = outputs.earlier_run(options)
        records = read_records(lines)
        model = open_checkpoint(source, quantize=load.quantize, progress=load.progress)
        traced = trace_trainable(model)  # First: a tokenizer would not say why it is no model.
        started = saved.started if saved else datetime.now()
        dataset = make_dataset(records, model.metadata, options, started)
        del records
        schedule = Schedule(options, len(dataset.training))
        if options.warmup_steps >= schedule.steps:
            warnings.warn(
                f"The run's {schedule.steps:,} steps end within its warmup_steps, so lr is never "
                "reached.",
                stacklevel=3,
            )
        identity = describe(model, dataset, options)
        if saved:
            check_same_run(saved, identity, schedule.steps, outputs.checkpoint)
        display.note(_summary(dataset, schedule))
        recipe = options.recipe(dataset.micro_batch(options))
        with Learner(model, devices, load, recipe, traced) as learner:
            placement = learner.placement
            display.note(f"Training {learner.parameters:,} parameters with {recipe.optimizer}.")
            origin = Snapshot(identity, started, schedule.steps, (), {})
            if saved:
                learner.restore(saved.state, len(saved.history))
                display.note(f"Resuming after step {len(saved.history):,}.")
                origin, saved = replace(saved, state={}), None  # Lets go of the file.
            for path in outputs:
                sweep(path)
            loop = Loop(
                learner, dataset, schedule, options, origin, outputs, log, display, signals, on_step
            )
            with signals.deferred():
                named = outputs.adapter, model.metadata["general.architecture"], recipe.alpha
                finished = loop.run(lambda: write_adapter(*named, learner.adapter()))
    signals.deliver()
    if not finished:
        raise FerruleError(f"A signal stopped the run after step {len(loop.history):,}.")
    return Trained(outputs.adapter, tuple(loop.history), placement)


def _summary(dataset: Dataset, schedule: Schedule) -> str:
    tokens = sum(len(example.tokens) for example in dataset.training)
    scored = sum(int(example.scored.sum()) for example in dataset.training)
    return (
        f"Examples: {len(dataset.training):,}, with {tokens:,} tokens of which {scored:,} are "
        f"scored; {len(dataset.validation):,} more are held out. Steps: {schedule.steps:,}, or "
        f"{schedule.steps / schedule.per_epoch:,.1f} epochs."
    )
