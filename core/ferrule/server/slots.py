"""llama-server's slots. The engine has none, so here one is a name for a request's tokens."""

from __future__ import annotations

import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ferrule.engine.conditions import PLAIN, Conditions
from ferrule.engine.model import Model
from ferrule.engine.options import Scales
from ferrule.engine.paged import Tokens
from ferrule.engine.request import Request
from ferrule.server.refusals import Refusal

_MAX_NAME = 200
"""Of the 255 bytes that a name may have, the rest are for the temporary file's."""


@dataclass
class Slot:
    id: int
    ids: list[int] = field(default_factory=list)
    request: Request | None = None
    """While it runs."""
    used: float = 0.0
    conditions: Conditions = PLAIN


class Slots:
    """`save`, `restore` and `erase` wait for the engine, so they are not for the event loop."""

    def __init__(self, model: Model, folder: Path | None) -> None:
        self._model, self._engine, self._folder = model, model._engine, folder
        self._slots = [*map(Slot, range(self._engine.options.sequences))]

    def describe(self) -> list[dict[str, Any]]:
        return [
            {
                "id": slot.id,
                "n_ctx": self._engine.context,
                "n_tokens": len(slot.ids),
                "is_processing": bool(slot.request and not slot.request.over),
            }
            for slot in self._slots
        ]

    def named(self, id: str) -> Slot:
        if found := next((slot for slot in self._slots if str(slot.id) == id), None):
            return found
        last = len(self._slots) - 1
        raise Refusal(400, f"id_slot must be from 0 to {last}; -np gives more.", "id_slot")

    def assign(self, request: Request, id: int | None) -> None:
        """With no id, to the slot that was used the longest ago. Ids wrap, as in llama-server."""
        slots = self._slots
        slot = min(slots, key=lambda x: x.used) if id is None or id < 0 else slots[id % len(slots)]
        slot.ids, slot.request, slot.used = request.ids, request, time.monotonic()
        slot.conditions = request.conditions

    def save(self, slot: Slot, name: str) -> dict[str, Any]:
        path, ids, scales = self._path(name), slot.ids.copy(), slot.conditions.scales
        if not ids:
            raise Refusal(400, f"Slot {slot.id} is empty, so there is nothing to save.", "id_slot")
        self._model.save_state(path, ids, lora=scales)
        return {"filename": name, "n_saved": len(ids), "n_written": path.stat().st_size}

    def restore(self, slot: Slot, name: str, lora: Scales) -> dict[str, Any]:
        ids = self._model.restore_state(path := self._path(name), lora=lora)
        slot.conditions = self._model._intake.conditions(ids, lora)
        slot.ids, slot.request, slot.used = ids, None, time.monotonic()
        return {"filename": name, "n_restored": len(ids), "n_read": path.stat().st_size}

    def erase(self, slot: Slot) -> dict[str, Any]:
        ids, slot.ids, slot.request, slot.used = list(slot.ids), [], None, 0.0
        sequence = Tokens(ids, conditions=slot.conditions)
        self._engine.turns.call(self._engine.seats.prefixes.forget, sequence)
        return {"n_erased": len(ids)}

    def _path(self, name: str) -> Path:
        if self._folder is None:
            message = "The server was started without --slot-save-path."
            raise Refusal(400, message, kind="not_supported_error")
        plain = name.isprintable() and name.strip(".") and not {*name} & {*"/\\:"}
        if not plain or len(name.encode()) > _MAX_NAME:
            message = f"filename must be a name of up to {_MAX_NAME} bytes, with no folder in it."
            raise Refusal(400, message, "filename")
        return self._folder / name
