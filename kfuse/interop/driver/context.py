"""Finds the plans for one context's entries: at once where they are waited for, and otherwise in the background."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from kfuse.fusion.refusal import Objection, Reason
from kfuse.interop.driver.accounts import Accounts
from kfuse.interop.driver.commands import Held, Piece, Seen, Translator, pieces_of
from kfuse.interop.driver.contests import Contests, Entrant
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.kernels import NativeKernel
from kfuse.planner import background
from kfuse.scheduler.plans import overruns
from kfuse.scheduler.plans.cache import Order, wait_for
from kfuse.scheduler.plans.keys import PlanKey
from kfuse.scheduler.plans.log import PlanLog
from kfuse.scheduler.plans.planning import Planning, why_unplanned
from kfuse.scheduler.plans.policy import EAGER_VARIANTS
from kfuse.scheduler.plans.ready import ReadyPlan

Use = Callable[[Piece, ReadyPlan], object]
_KEPT_BACK = 256  # of a full batch, since their step may be incomplete


class Context:
    def __init__(
        self,
        number: int,
        device: RemoteDevice,
        kernels: Mapping[int, NativeKernel],
        contests: Contests,
        accounts: Accounts,
        *,
        defers_all: bool,
    ) -> None:
        self.device, self.translator = device, Translator(number, device, kernels, defers_all)
        self._number, self._contests, self._accounts, self._planning = number, contests, accounts, Planning(device)
        self.orders: dict[PlanKey, tuple[Order, list[tuple[Piece, Use]]]] = {}
        """Those under way, with what each is wanted for."""
        self.logs: list[PlanLog] = []

    def schedule(self, batch: Sequence[Seen], is_flush: bool) -> list[int]:
        """Return pairs of a number of entries and their plan, or 0 to run them as written."""
        first, *others = self.translator.runs_in(batch)
        if not (pieces := pieces_of(first)):
            return [len(first) or 1, 0]
        if (frees := len(first) - sum(piece.length for piece in pieces)) > 0:
            return [frees, 0]
        if not is_flush and not others:
            launches = pieces[-1].part.stretch.stop
            pieces[1:] = [each for each in pieces[1:] if each.part.stretch.stop <= launches - _KEPT_BACK]
        found = self._planning.order([piece.part for piece in pieces])
        wait_for(found)
        plans, failure = self._planning.receive(found)
        if failure:
            self._planning.warn_of(failure)
        entrants = (self.offer(piece, plan, waits=True) for piece, plan in zip(pieces, plans, strict=True))
        numbers = [each.offer.number if each and each.offer else 0 for each in entrants]
        return list(itertools.chain(*zip((piece.length for piece in pieces), numbers, strict=True)))

    def study(self, run: list[Held], use: Use, *, has_start: bool, has_end: bool, at_first_sight: bool = False) -> None:
        """Use the plans of the stretches of loops, and then of the other pieces whose ends are known."""
        launches = sum(not held.seen.is_a_free for held in run)
        pieces = pieces_of(run) if launches > 1 else []
        for piece in sorted(pieces, key=lambda each: not each.is_in_a_loop):
            key, (start, stop, horizon, is_irregular) = piece.part.key, piece.part.stretch
            if not (has_end or horizon < launches) or not (has_start or start > 0 or piece.is_in_a_loop):
                continue
            is_between_loops = has_start and 0 < start < stop < launches  # and so probably in an outer one
            is_eager = at_first_sight or ((piece.is_in_a_loop or is_between_loops) and not is_irregular)
            found = self._planning.find(key, EAGER_VARIANTS if is_eager else 0)
            if isinstance(found, ReadyPlan):
                use(piece, found)
            elif found is not None and (found in self.orders or background.has_room()):
                self._order(found, is_general=found.facts != key.facts).append((piece, use))

    def collect(self) -> bool:
        """Use the plans that have come, and return whether any has."""
        done = [key for key, (order, _) in self.orders.items() if order.answer.done()]
        for order, uses in map(self.orders.pop, done):
            plan, failure = self._planning.cache.receive(order)
            if failure:
                self._planning.warn_of(failure)
            for piece, use in uses:
                use(piece, plan)
        return bool(done)

    def offer(self, piece: Piece, plan: ReadyPlan | None, *, waits: bool = False) -> Entrant | None:
        """Give the forwarder a plan, or the report the reason why not."""
        if plan is None or not overruns.fits(piece.part, plan):
            self._accounts.object_to(piece, overruns.WRONG_GUESS if plan else why_unplanned(piece.part))
            return None
        try:
            entrant = self._contests.enter(self._number, piece, plan, waits)
        except Exception as failure:
            self._accounts.object_to(piece, Objection(Reason.INTERNAL_ERROR, repr(failure)))
            self._planning.warn_of(failure)
            return None
        if entrant:
            self._accounts.explain(piece, entrant)
        return entrant

    def _order(self, key: PlanKey, *, is_general: bool) -> list[tuple[Piece, Use]]:
        if key not in self.orders:
            order = Order(key, self.device)
            order.answer.add_done_callback(self._contests.offers.channel.wake)
            background.submit(order.request, order.answer, is_general=is_general)
            self.orders[key] = order, []
            self.logs.append(order.log)
        return self.orders[key][1]
