"""The drafter that a load's options ask for, if it suits its target."""

from __future__ import annotations

from dataclasses import replace

from ferrule.engine.drafting.drafter import SPACE, Drafter
from ferrule.engine.drafting.ngram import Lookup, SharedTable
from ferrule.engine.drafting.small_model import SmallModel
from ferrule.engine.graphs import load_network
from ferrule.engine.options import LoadOptions
from ferrule.errors import ModelError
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
    assert options.draft
    checkpoint = _open(options)
    small = load_network(checkpoint)
    if not isinstance(small, Network):
        raise ModelError(f"{checkpoint.path} is an encoder, so it cannot draft.")
    if problem := _mismatch(target, network, checkpoint, small):
        raise ModelError(f"{checkpoint.path} cannot draft for {target.path}: {problem}.")
    return SmallModel(options, checkpoint, small, network.vocabulary)


def _open(options: LoadOptions) -> Checkpoint:
    """Its weights are renamed, so that they go to the main device whatever their layer."""
    assert options.draft
    found = open_checkpoint(options.draft, progress=options.progress)
    tensors = {name: replace(weight, name=SPACE + name) for name, weight in found.tensors.items()}
    return replace(found, tensors=tensors)


def _mismatch(target: Checkpoint, network: Network, draft: Checkpoint, small: Network) -> str:
    """Ids must mean the same to both. Either may have some more at the end."""
    try:
        ours, theirs = Tokenizer(target.metadata), Tokenizer(draft.metadata)
    except ModelError:
        sizes = small.vocabulary, network.vocabulary
        return "" if len(set(sizes)) == 1 else "it scores {:,} tokens, and not {:,}".format(*sizes)
    if abs(ours.size - theirs.size) > max(ours.size // 100, 128):
        return f"it has {theirs.size:,} tokens, and not {ours.size:,}"
    for token in range(min(ours.size, theirs.size)):
        texts = theirs.shown(token), ours.shown(token)
        if all(texts) and texts[0] != texts[1]:  # Markers have no text, and are often renamed.
            return "its token {} is {!r}, and not {!r}".format(token, *texts)
    return ""
