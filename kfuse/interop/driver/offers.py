"""The plans that a forwarder has been given, and the trials that choose how it runs them."""

import itertools
from collections.abc import Sequence

from kfuse.backends.device import Call, Executable
from kfuse.interop.driver.commands import Piece
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.messages import Channel, Order, padded, words
from kfuse.interop.driver.tables import plan_tables, way_tables
from kfuse.report import Submission
from kfuse.scheduler.plans.loaded import LoadedPlan
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.scheduler.plans.trials import ROUNDS

_MOST_ENTRIES = 1 << 19  # of all plans, which the forwarder never lets go of
_LAUNCH_SECONDS = 2e-6
_NUMBERS = itertools.count(1)


class Offer:
    """One plan, for entries of given shapes."""

    def __init__(self, offers: "Offers", piece: Piece, plan: ReadyPlan, waits: bool) -> None:
        self.number, self.plan, self.contest = next(_NUMBERS), plan, plan.contest(waits)
        self._offers, self._piece, self._waits = offers, piece, waits
        self._ways: dict[LoadedPlan, int] = {}
        self._rivals: dict[int, int] = {}
        """By the numbers of their ways."""
        self._runs: list[tuple[int, float, Sequence[float]]] = []
        """Each one's rival, how long the GPU was idle while it was held, and the time of each step."""

    def send_turns(self) -> None:
        """Until the verdict is there, launches that nobody waits for run as written."""
        contest, usual, turns = self.contest, self.contest.best, []
        if contest.is_open:
            self._rivals = {self._way(contest.timed(rival)): rival for rival in range(len(contest.rivals))}
            turns = [*self._rivals][::-1] * ROUNDS
            usual = usual if self._waits else contest.timed(-1)
        ways = [0, 0, 0]
        if contest.gains or self._waits:
            needs_scratch = any(step.scratch_bytes for step in self.plan.answer.plan.steps)
            ways = [*map(self._way, (usual, self.plan.without_scratch if needs_scratch else usual, contest.best))]
        self._offers.channel.send(Order.TURNS, words(self.number, *ways, *turns))

    def note_times(self, way: int, idle_seconds: float, seconds: Sequence[float]) -> None:
        """A run that could not be timed has no times, and leaves the contest open for a later process."""
        if len(seconds) == len(self.plan.answer.plan.steps):
            self._runs.append((self._rivals[way], idle_seconds, seconds))
        if len(self._runs) == ROUNDS * len(self._rivals) and self.contest.is_open:
            runs = ([spans for each, _, spans in self._runs if each == rival] for rival in self._rivals.values())
            self.contest.conclude(self._with_holding([list(map(min, *own)) for own in runs]))
            self.send_turns()

    def _with_holding(self, seconds: list[list[float]]) -> list[list[float]]:
        """As written, the GPU would have worked while the host made the launches. Fused kernels lose that."""
        if self._waits:
            return seconds
        *fused, members = seconds
        unfused = sum(members) - _LAUNCH_SECONDS * self.plan.key.length
        lost = max(min(unfused, *(idle for _, idle, _ in self._runs)), 0)
        return [*([each * (1 + lost / (sum(spans) or 1)) for each in spans] for spans in fused), members]

    def _way(self, loaded: LoadedPlan) -> int:
        if loaded not in self._ways:
            self._ways[loaded] = number = next(_NUMBERS)
            self._offers.ways[number] = self, loaded.submission
            self._offers.channel.send(Order.WAY, words(number), way_tables(self._piece, loaded, self._function))
        return self._ways[loaded]

    def _function(self, call: Call) -> int:
        functions, device = self._offers.functions, self.plan.loader.device
        assert isinstance(device, RemoteDevice)
        if call.executable not in functions:
            functions[call.executable] = number = next(_NUMBERS)
            head, name = words(number, device.target.shared_bytes), padded(f"{call.executable.name}\0".encode())
            self._offers.channel.send(Order.FUNCTION, head, name, device.image_of(call))
        return functions[call.executable]


class Offers:
    def __init__(self, channel: Channel, waits: bool) -> None:
        self.channel, self._waits = channel, waits
        self.ways: dict[int, tuple[Offer, Submission]] = {}
        self.functions: dict[Executable, int] = {}
        self._offers: dict[object, Offer] = {}
        self._entries = 0

    def offer(self, context: int, piece: Piece, plan: ReadyPlan) -> Offer | None:
        """Send a plan, unless it is there already or is known to gain nothing. Return None if there is no room."""
        key = plan.key, tuple(held.seen.entry.shape for held in piece.entries)
        if key not in self._offers and self._entries < _MOST_ENTRIES:
            self._offers[key] = offer = Offer(self, piece, plan, self._waits)
            if offer.contest.gains or self._waits:
                self._entries += len(piece.entries)
                self.channel.send(Order.PLAN, words(offer.number, context), plan_tables(piece, plan))
                offer.send_turns()
        return self._offers.get(key)
