"""The drafter that a load's options ask for, if it suits its target."""

from __future__ import annotations

from dataclasses import replace

from ferrule.engine.drafting.drafter import SPACE, Drafter
from ferrule.engine.drafting.head_files import head_drafter, mtp_drafter
from ferrule.engine.drafting.ngram import Lookup, SharedTable
from ferrule.engine.drafting.small_model import SmallModel
from ferrule.engine.graphs import load_network
from ferrule.engine.options import LoadOptions
from ferrule.errors import ModelError
from ferrule.models.registry import HEADS
from ferrule.nn import Encoder, Network
from ferrule.text import Tokenizer
from ferrule.weights import Checkpoint, open_checkpoint


def choose_drafter(target: Checkpoint, network: Encoder, options: LoadOptions) -> Drafter:
    if not (options.speculate or options.draft):
        return Drafter(options)
    if not isinstance(network, Network):
        raise ModelError(f"{target.path} is an encoder, which generates nothing to speculate on.")
    if options.speculate == "ngram":
        return Lookup(options)
    if options.speculate == "ngram-mod":
        return SharedTable(options)
    if options.speculate == "mtp":
        return mtp_drafter(target, network, options)
    checkpoint = _open(options)
    architecture = checkpoint.metadata.get("general.architecture")
    if options.speculate not in (None, kind := architecture if architecture in HEADS else "draft"):
        raise ModelError(
            f"{checkpoint.path} has the architecture {architecture!r:.60}, so it is for "
            f"speculate={kind!r} and not {options.speculate!r}."
        )
    if kind in HEADS:
        size = checkpoint.metadata.get(f"{kind}.vocab_size", network.vocabulary)
        _check_vocabulary(target, network, checkpoint, size if type(size) is int else 0)
        return head_drafter(target, network, checkpoint, options)
    small = load_network(checkpoint)
    if not isinstance(small, Network):
        raise ModelError(f"{checkpoint.path} is an encoder, so it cannot draft.")
    _check_vocabulary(target, network, checkpoint, small.vocabulary)
    return SmallModel(options, checkpoint, small, network.vocabulary)


def _open(options: LoadOptions) -> Checkpoint:
    """Its weights are renamed, so that they go to the main device whatever their layer."""
    assert options.draft
    found = open_checkpoint(options.draft, progress=options.progress)
    tensors = {name: replace(weight, name=SPACE + name) for name, weight in found.tensors.items()}
    return replace(found, tensors=tensors)


def _check_vocabulary(target: Checkpoint, network: Network, draft: Checkpoint, size: int) -> None:
    if problem := _mismatch(target, network, draft, size):
        raise ModelError(f"{draft.path} cannot draft for {target.path}: {problem}.")


def _mismatch(target: Checkpoint, network: Network, draft: Checkpoint, size: int) -> str:
    """Ids must mean the same to both. Either may have some more at the end."""
    try:
        ours, theirs = Tokenizer(target.metadata), Tokenizer(draft.metadata)
    except ModelError:
        sizes = size, network.vocabulary
        return "" if len(set(sizes)) == 1 else "it scores {:,} tokens, and not {:,}".format(*sizes)
    if abs(ours.size - theirs.size) > max(ours.size // 100, 128):
        return f"it has {theirs.size:,} tokens, and not {ours.size:,}"
    for token in range(min(ours.size, theirs.size)):
        texts = theirs.shown(token), ours.shown(token)
        if all(texts) and texts[0] != texts[1]:  # Markers have no text, and are often renamed.
            return "its token {} is {!r}, and not {!r}".format(token, *texts)
    return ""
