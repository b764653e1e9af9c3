"""`ferrule finetune`: a LoRA adapter from a file of examples."""

import inspect
import warnings
from dataclasses import fields
from typing import Annotated, Any, get_type_hints

import typer

from ferrule import train
from ferrule.cli import flags
from ferrule.cli.terminal import note, show
from ferrule.errors import InputError
from ferrule.train.options import LOAD_OPTIONS, TrainingOptions
from ferrule.train.recipe import OPTIMIZERS

HELP = {
    "steps": "How many updates to make. By default, those of 3 epochs, and at least 60.",
    "epochs": "How many passes to make over the data, in place of --steps.",
    "batch_size": "Examples in one step.",
    "shuffle": "Take the examples in a new order in each epoch.",
    "seed": "Decides the order, the held-out examples and the adapter's start.",
    "context": "The most tokens in an example; a text is split into windows of this size. By "
    "default, 2048 or the trained length if less.",
    "train_on_prompt": "Score the prompts' tokens too.",
    "val_split": "The share of the examples to hold out. By default none of under 200, else 0.05.",
    "eval_every": "Steps between validations. 0 validates only at the end.",
    "rank": "The adapter's rank.",
    "alpha": "The adapter is scaled by alpha / rank. By default, the rank.",
    "targets": "Adapt the matrices with one of these in their names, such as attn_q,attn_v. By "
    "default, all of the layers' matrices.",
    "freeze_layers": "Leave this many layers, the first, without an adapter.",
    "lr": "The learning rate.",
    "schedule": "constant or cosine.",
    "warmup_steps": "Raise the learning rate from 0 over this many steps.",
    "min_lr": "Where the cosine ends.",
    "optimizer": f"One of: {', '.join(OPTIMIZERS)}.",
    "betas": "AdamW's two decay rates.",
    "eps": "AdamW's epsilon.",
    "weight_decay": "Shrinks the adapter by lr times this in each step.",
    "clip": "The largest norm of a step's gradient; 0 allows any.",
    "micro_batch": "The most tokens that run at once. By default, 512 or the longest example.",
    "offload": "Keep gradients and moments on the host.",
    "recompute": "Save memory by computing each layer again in the backward pass. By "
    "default, only if memory is short.",
    "save_every": "Write a checkpoint every so many steps; 0 is off.",
    "save_minutes": "Write a checkpoint every so many minutes; 0 is off.",
    "resume": "Go on from the checkpoint beside --out.",
    "overwrite": "Start again, though there is an unfinished run's checkpoint.",
}
_LISTED = {"targets": "<name,...>", "betas": "<b1,b2>"}


def _flag(name: str, kind: Any, default: Any) -> inspect.Parameter:
    spelling = name.replace("_", "-")
    switch = (
        f"--{spelling}/--no-{spelling}"
        if default is True or kind == bool | None
        else f"--{spelling}"
    )
    if name in _LISTED:
        kind, default = str | None, default and ",".join(map(str, default))
    option = typer.Option(switch, help=HELP[name], metavar=_LISTED.get(name))
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, option]
    )


_KINDS = get_type_hints(TrainingOptions)
_TRAINING = {f.name: _flag(f.name, _KINDS[f.name], f.default) for f in fields(TrainingOptions)}
_LOAD = {name: flags.LOAD[name] for name in ("backend", *LOAD_OPTIONS)}
_DATA = 'One JSON object a line, with "messages", "prompt" and "response", or "text".'
_OUT = "The adapter to write. Its checkpoint, loss log and curve go beside it."


@flags.grouped(training=_TRAINING, load=_LOAD)
def finetune(
    source: flags.Source,
    data: Annotated[str, typer.Argument(metavar="DATA.jsonl", help=_DATA)],
    *,
    out: Annotated[str, typer.Option(metavar="ADAPTER.gguf", help=_OUT)],
    training: flags.Values,
    load: flags.Values,
) -> None:
    """Train a LoRA adapter on a model as it is stored."""
    training["betas"] = _betas(training["betas"])
    if training["targets"] is not None:
        training["targets"] = flags.items(training["targets"])
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
        trained = train.finetune(source, data, out, **training, **load)
    first, last = trained.history[0], trained.history[-1]
    held_out = "" if last.val_loss is None else f", validation loss {last.val_loss:.4f}"
    show(f"{out}: loss {first.loss:.4f} to {last.loss:.4f} at step {last.step:,}{held_out}")


def _betas(text: str) -> list[float]:
    try:
        return [float(item) for item in flags.items(text)]
    except ValueError:
        raise InputError(f"--betas takes two numbers, such as 0.9,0.999, not {text!r}.") from None
