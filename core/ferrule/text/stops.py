"""Ends a text at the first stop string, as the text arrives."""

from collections.abc import Sequence


class Stops:
    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        """The end of the text so far, if that could begin a stop string."""
        self.found = False

    def release(self, new: str) -> str:
        """The text that `new` makes safe to show, which may be none."""
        text = self.held + new
        matches = [text.index(stop) for stop in self._stops if stop in text]
        if matches:
            self.found, self.held = True, ""
            return text[: min(matches)]
        safe = len(text)
        for stop in self._stops:
            start = text.find(stop[0], 0, safe)
            while start >= 0 and not stop.startswith(text[start:]):
                start = text.find(stop[0], start + 1, safe)
            if start >= 0:
                safe = start
        self.held = text[safe:]
        return text[:safe]
