"""Makes offers of plans, and concludes their contests from what the forwarder has timed."""

from dataclasses import replace

from kfuse.backends.device import Call, Executable
from kfuse.cache import Shelf, digest
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.interop.driver.checks import Checks
from kfuse.interop.driver.commands import Piece
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.lines import with_lines
from kfuse.interop.driver.messages import Order, padded, words
from kfuse.interop.driver.offers import Offer, Offers, new_number
from kfuse.interop.driver.tables import plan_tables, way_tables
from kfuse.report import KernelReport, Submission, Temporary
from kfuse.scheduler.plans.loaded import LoadedPlan
from kfuse.scheduler.plans.ready import ReadyPlan

_MOST_ENTRIES = 1 << 19  # of all plans, which the forwarder never lets go of
_SUBMISSIONS: Shelf[Submission] = Shelf("way", Submission, KernelReport, Refusal, Reason, Temporary)


class Entrant:
    """A plan for the entries of one piece, and of any with the same shapes."""

    def __init__(self, contests: "Contests", piece: Piece, plan: ReadyPlan, waits: bool) -> None:
        self.plan, self.contest, self._waits = plan, plan.contest(waits), waits
        self.offer: Offer | None = None
        self._contests, self._piece = contests, piece
        self._ways: dict[LoadedPlan, int] = {}
        self._orders: dict[bytes, int] = {}
        self._spans = contests.checks.of(plan.loader) if contests.checks else None

    def enter(self, context: int) -> None:
        contest, plan, number = self.contest, self.plan, new_number()
        shapes = [held.seen.entry.shape for held in self._piece.entries]
        self._orders[words(number, context, self._waits) + plan_tables(self._piece, plan)] = Order.PLAN
        self._contests.pieces[number] = self._piece
        timed = range(len(contest.rivals)) if contest.is_open and not self._spans else ()
        rivals = tuple(self._way(contest.timed(rival)) for rival in timed)
        needs_scratch = any(step.scratch_bytes for step in plan.answer.plan.steps)
        ways = self._way(contest.best), self._way(plan.without_scratch if needs_scratch else contest.best)
        name = digest(plan.name or number, context, shapes, self._waits)
        last_kernel = max(each.kernel for each in shapes)
        least = plan.answer.least_seconds if len(plan.answer.plan.steps) == 1 else 0  # one of several may be slower
        offer = Offer(name, number, plan.key.length, last_kernel, self._all_orders(), *ways, rivals, self._waits, least)
        self.offer = self._contests.offers.add(offer, is_new=True)

    def conclude(self, seconds: list[list[float]], holding: float) -> None:
        """The offer may be that of an earlier process, whose plan had other rivals."""
        contest, offers = self.contest, self._contests.offers
        assert self.offer is not None
        has_all_steps = {len(each) for each in seconds} == {len(self.plan.answer.plan.steps)}
        if has_all_steps and len(seconds) in (contest.fused_rivals, len(contest.rivals)):
            contest.conclude(seconds, holding)
            for loaded, number in self._ways.items():  # the runs of the trial get their times
                self._contests.ways[number][1].kernels = loaded.submission.kernels
            best = self._way(contest.best) if contest.gains or self._waits else 0
            orders = dict.fromkeys([*self.offer.orders, *self._all_orders(but=Order.PLAN)])
            offers.replace(self.offer._replace(orders=tuple(orders), best=best, rivals=()))

    @property
    def refusals(self) -> tuple[Refusal, ...]:
        return self._submission(self.contest.best).refusals

    def _submission(self, loaded: LoadedPlan) -> Submission:
        """Return a copy with the user's lines, since entrants from other lines may have the same plan."""
        return replace(loaded.submission, refusals=with_lines(loaded.submission.refusals, self._piece.launches))

    def _all_orders(self, but: Order | None = None) -> tuple[tuple[int, bytes], ...]:
        return tuple((int(kind), body) for body, kind in self._orders.items() if kind != but)

    def _way(self, loaded: LoadedPlan) -> int:
        if loaded not in self._ways:
            self._ways[loaded] = number = new_number()
            submission = self._submission(loaded)
            self._contests.ways[number] = self, submission
            if not self._waits:
                _SUBMISSIONS.put(number, submission)
            self._orders[words(number) + way_tables(self._piece, loaded, self._function, self._spans)] = Order.WAY
        return self._ways[loaded]

    def _function(self, call: Call) -> int:
        functions, device = self._contests.functions, self.plan.loader.device
        assert isinstance(device, RemoteDevice)
        if call.executable not in functions:
            head, name = words(new_number(), device.target.shared_bytes), f"{call.executable.name}\0".encode()
            functions[call.executable] = head + padded(name) + device.image_of(call)
        self._orders[order := functions[call.executable]] = Order.FUNCTION
        return int.from_bytes(order[:8], "little")


class Contests:
    """All of a session's entrants, and what the numbers in the forwarder's news stand for."""

    def __init__(self, offers: Offers, checks: Checks | None) -> None:
        self.offers, self.checks = offers, checks
        self.pieces: dict[int, Piece] = {}
        """By the number of their plan."""
        self.ways: dict[int, tuple[Entrant | None, Submission]] = {}
        self.functions: dict[Executable, bytes] = {}
        self._entrants: dict[object, Entrant] = {}
        self._open: list[Entrant] = []
        self._entries = 0

    def enter(self, context: int, piece: Piece, plan: ReadyPlan, waits: bool) -> Entrant | None:
        """Offer a plan, unless that has been done or it is known to gain nothing. Return None if there is no room."""
        key = plan.key, tuple(held.seen.entry.shape for held in piece.entries), waits
        if key not in self._entrants and self._entries < _MOST_ENTRIES:
            self._entrants[key] = entrant = Entrant(self, piece, plan, waits)
            if entrant.contest.gains or waits:
                self._entries += len(piece.entries)
                entrant.enter(context)
                if entrant.contest.is_open:
                    self._open.append(entrant)
        return self._entrants.get(key)

    def way(self, number: int) -> tuple[Entrant | None, Submission]:
        """Return a way's entrant, which is None if an earlier process has made it, and its submission."""
        if number not in self.ways:
            self.ways[number] = None, _SUBMISSIONS.get(number) or Submission(self.offers.launches_of(number))
        return self.ways[number]

    def conclude(self) -> None:
        for entrant in list(self._open):
            if entrant.offer and (outcome := self.offers.results.get(entrant.offer.name)):
                self._open.remove(entrant)
                entrant.conclude(*outcome)
