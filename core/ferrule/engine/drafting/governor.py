"""Backs off from drafting when the clock shows no gain.

It keeps an account, in steps. A round of drafting is credited with the tokens that it gained, and
charged the time that it took beyond a plain step's. While the account is in debt nothing is
drafted, and each step pays off a little. So a useless drafter costs that little, and no more.
"""

from __future__ import annotations

_ALLOWANCE = 0.01
_FIRST_CREDIT = 1.0
_MOST_CREDIT = 6.0
_MOST_DEBT = 3.0
"""So that one step which the machine held up does not stop all drafting for long."""
_LONGEST_WAIT = 64
"""The most rounds between two timings of a plain step."""


class Governor:
    def __init__(self, n_min: int, n_max: int, backs_off: bool) -> None:
        self._n_min, self._n_max = max(n_min, 1), n_max
        self._backs_off = backs_off
        self._credit = _FIRST_CREDIT
        self._plain: dict[int, float] = {}
        """The seconds of a plain step, by its count of sequences."""
        self._rounds, self._wait = 0, 2

    def restart(self) -> None:
        """A new sequence has another length, and may suit the drafter better."""
        self._plain.clear()
        self._credit, self._wait = max(self._credit, 0), 2

    def allows(self, sequences: int) -> bool:
        """0 stands for a step that cannot be timed."""
        timed = sequences in self._plain and self._rounds < self._wait
        return not self._backs_off or (timed and self._credit >= 0)

    def length(self, reach: int) -> int:
        return min(max(reach, self._n_min), self._n_max) if self._backs_off else self._n_max

    def next_length(self, reach: int, drafted: int, accepted: int) -> int:
        if accepted == drafted:
            return min(max(reach, 2 * drafted), self._n_max)
        return max(accepted + 1, 2 * drafted // 3)

    def record(self, sequences: int, drafting: float, running: float, accepted: int | None) -> None:
        """Takes a step's two parts, in seconds. `accepted` is None if it checked no draft."""
        plain = self._plain.get(sequences, running)
        if accepted is None:
            plain = self._plain[sequences] = (plain + running) / 2
            if self._rounds >= self._wait:
                self._wait = min(2 * self._wait, _LONGEST_WAIT)
            self._rounds, gain = 0, 0.0
        else:
            if running < plain:  # Checking a draft cannot be quicker, so the timing was off.
                plain = self._plain[sequences] = running
            self._rounds += 1
            gain = 1 + accepted / sequences - running / plain
        credit = self._credit + _ALLOWANCE + gain - drafting / plain
        self._credit = min(max(credit, -_MOST_DEBT), _MOST_CREDIT)
