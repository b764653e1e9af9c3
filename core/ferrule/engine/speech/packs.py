"""What each language's release of pocket-tts sets, and its weights do not say."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ferrule.errors import ModelError


@dataclass(frozen=True)
class Pack:
    voice: str = "alba"
    """The default, if the release has it."""
    unseen: Mapping[str, str] = field(default_factory=dict)
    """Characters that its training data lacks, with what is read in their place."""
    tail: int | None = None
    """The frames from the one that ends the speech on. By default it goes by the text's length."""
    pads_short_text: bool = False


_UNQUOTED = dict.fromkeys('"“”„«»()[]', "")
_LANGUAGES = {
    "dutch": Pack(unseen=_UNQUOTED),
    "french": Pack("estelle", _UNQUOTED | dict.fromkeys(":–", ",")),
    "german": Pack("juergen", _UNQUOTED | dict.fromkeys("–—", ",")),
    "italian": Pack("giovanni"),
    "portuguese": Pack("rafael"),
    "spanish": Pack("lola"),
}


def pack_named(name: str) -> Pack:
    """`name` is that of the release's folder, such as french_24l."""
    if re.match(r"english_\d+m_", name):
        raise ModelError(f"{name:.60} is one of the small releases, which Ferrule does not run")
    return replace(
        _LANGUAGES.get(name.partition("_")[0], Pack()),
        tail=8 if name == "french_24l" else None,
        pads_short_text=name == "english_2026-01",
    )
