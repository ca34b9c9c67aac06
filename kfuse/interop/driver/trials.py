"""Which of a plan's ways a forwarder is to time next, and what the times say.

The host may be a thousand launches ahead of the GPU, so times come late, and a slow plan could have taken up a whole
program by then. So where nobody waits, it first gets one run against its launches as written. It gets a second if it
does not clearly win, since the first may have found the GPU's clocks still low. A long run as written is left out
if the plan beats the least time that it could take.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kfuse.scheduler.plans.noise import ROUNDS, fastest

_LAUNCH_SECONDS, _HOLDING_SECONDS = 2.5e-6, 0.5e-6  # of the host: to make one launch, and to keep and match one
_CLEAR_GAIN = 0.8
_WORTH_SPARING_SECONDS, _MOST_PATIENCE_SECONDS = 2e-3, 20e-3
_EXACT_SECONDS = 5e-3  # one run of this length is as good as three


class Outcome(NamedTuple):
    seconds: list[list[float]]
    """Each rival's time for each step."""
    holding: float
    """What any plan costs beside that, however few of its steps are fused."""


class Trial:
    """A trial among `rivals`, which are the numbers of ways.

    With `compares`, the last is the launches as written, which take at least `least` seconds.
    """

    def __init__(self, rivals: Sequence[int], launches: int, *, compares: bool, least: float = 0) -> None:
        self._rivals, self._launches, self._compares = list(rivals), launches, compares
        self._runs: dict[int, list[list[float]]] = {way: [] for way in rivals}
        self._idle_seconds = float("inf")
        self.usual = rivals[-1] if compares else rivals[0]
        """The way for the runs that are not timed."""
        self._least = least
        first_look = [rivals[0]] if least > _WORTH_SPARING_SECONDS else [rivals[0], rivals[-1]]
        self.turns = first_look if compares else self._rivals * ROUNDS
        self._awaited, self.is_first_look = len(self.turns), compares

    @property
    def patience(self) -> float:
        """How long the host may wait for the verdict on a first look, which can spare it a long run as written."""
        return min(self._least, _MOST_PATIENCE_SECONDS) if self._least > _WORTH_SPARING_SECONDS else 0

    def note(self, way: int, idle_seconds: float, seconds: list[float]) -> bool:
        """Take a run's time for each step, and how long the GPU was idle while it was held.

        Return whether there are new `turns`. If those are none, the trial is over.
        """
        if not seconds:  # it could not be timed, which leaves the trial to a later process
            return False
        self._runs[way].append(seconds)
        self._idle_seconds, self._awaited = min(self._idle_seconds, idle_seconds), self._awaited - 1
        if self._awaited:
            return False
        self.turns = self._after_a_first_look() if self.is_first_look else []
        self._awaited, self.is_first_look = len(self.turns), self.usual != self._rivals[0] and len(self.turns) == 1
        return True

    def outcome(self) -> Outcome:
        """A rival that never ran counts as the first."""
        runs = (self._runs[way] or self._runs[self._rivals[0]] for way in self._rivals)
        seconds = [list(map(min, zip(*each, strict=True))) for each in runs]
        return Outcome(seconds, self._cost_of_holding(sum(seconds[-1])) if self._compares else 0)

    def winner(self) -> int:
        """Return the fastest way, or 0 for the launches as written."""
        totals = self._totals()
        best = fastest(totals[: len(totals) - self._compares])
        return 0 if self._compares and totals[best] > totals[-1] else self._rivals[best]

    def _totals(self) -> list[float]:
        (*others, last), holding = self.outcome()
        return [*(sum(each) + holding for each in others), sum(last)]

    def _cost_of_holding(self, unfused_seconds: float) -> float:
        """As written, the GPU would also have worked while the host made the launches."""
        overlap = min(self._idle_seconds, unfused_seconds - _LAUNCH_SECONDS * self._launches)
        return max(overlap, 0) + _HOLDING_SECONDS * self._launches

    def _after_a_first_look(self) -> list[int]:
        if not self._runs[self._rivals[-1]]:
            if sum(self._runs[self._rivals[0]][0]) + self._idle_seconds >= self._least:
                return self._rivals[-1:]
            self.usual, self._compares = self._rivals[0], False
            self._rivals.pop()
            return self._rivals * self._rounds()
        first, *_, members = self._totals()
        if members < _EXACT_SECONDS:
            self.usual = self._rivals[0] if first < _CLEAR_GAIN * members else self.usual
            return self._rivals * ROUNDS
        if first >= _CLEAR_GAIN * members:
            return self._rivals[:1] if len(self._runs[self._rivals[0]]) == 1 else []
        self.usual = self._rivals[0]
        return self._rivals[:-1] * self._rounds()

    def _rounds(self) -> int:
        return ROUNDS if sum(self.outcome().seconds[0]) < _EXACT_SECONDS else 1
