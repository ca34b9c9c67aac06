"""Finds plans for one queue or graph: in the cache of its device, or by ordering those that are worth it."""

import warnings
from collections.abc import Sequence

from kfuse import garbage
from kfuse.backends.device import Device
from kfuse.counters import COUNTERS
from kfuse.errors import InternalErrorWarning
from kfuse.fusion.refusal import Objection, Reason
from kfuse.scheduler.launch.commands import allocations_of
from kfuse.scheduler.launch.pending import Pending
from kfuse.scheduler.plans.cache import Found, Order, cache_of
from kfuse.scheduler.plans.index import PlanIndex
from kfuse.scheduler.plans.keys import Part, PlanKey
from kfuse.scheduler.plans.policy import EAGER_VARIANTS, Policy
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.settings import is_on

_MOST_UNSEEN = 128
"""Once a submission has ordered plans for so many launches that may never come again, the others get none."""


class Planning:
    """The index and the policy of one queue or graph, over its device's cache. The caller holds the device's lock."""

    def __init__(self, device: Device) -> None:
        self.device, self.cache, self.index = device, cache_of(device), PlanIndex()
        self.verifies = is_on("KFUSE_VERIFY")
        self._policy = Policy()
        self._warned_of: set[type] = set()

    def find(
        self, key: PlanKey, eager: int = EAGER_VARIANTS, *, at_first_sight: bool = True
    ) -> ReadyPlan | PlanKey | None:
        """Return a plan, or the key that deserves one, or None."""
        if (plan := self.cache.get(key)) is not None:
            return plan
        chosen = self._policy.choose(key, eager, at_first_sight=at_first_sight)
        return chosen if chosen is None or chosen is key else self.cache.get(chosen) or chosen

    def order(self, parts: Sequence[Part], eager: int = EAGER_VARIANTS) -> list[Found]:
        """Return for each part its plan, or the order for one, or None."""
        orders: dict[PlanKey, Order] = {}
        found: list[Found] = []
        unseen = 0
        for key, stretch, _, _ in parts:
            is_doubtful = stretch.is_irregular and not key.repeats
            outcome = orders.get(key) or self.find(key, eager, at_first_sight=not is_doubtful or unseen < _MOST_UNSEEN)
            if isinstance(outcome, PlanKey):
                if outcome not in orders:
                    orders[outcome] = Order(outcome, self.device)
                    unseen += key.length * is_doubtful
                    COUNTERS.plan_hits -= 1
                outcome = orders[outcome]
            COUNTERS.plan_hits += outcome is not None
            found.append(outcome)
        return [orders.get(part.key) if each is None else each for part, each in zip(parts, found, strict=True)]

    def receive(self, found: Sequence[Found]) -> tuple[list[ReadyPlan | None], BaseException | None]:
        """Put a plan in the place of each order, which has been answered. Return the first failure too."""
        received = {each: self.cache.receive(each) for each in dict.fromkeys(found) if isinstance(each, Order)}
        failures = (failure for _, failure in received.values() if failure)
        return [received[each][0] if isinstance(each, Order) else each for each in found], next(failures, None)

    def warn_of(self, failure: BaseException) -> None:
        """A loop would meet the same fault at every step."""
        if type(failure) not in self._warned_of:
            warning = InternalErrorWarning(f"kfuse could not fuse, and ran the launches unfused: {failure!r}")
            warning.__cause__ = failure
            warnings.warn(warning, stacklevel=2)
            self._warned_of.add(type(failure))


def why_unplanned(part: Part) -> Objection:
    name = part.key.configs[0].launcher.kernel.name
    if part.stretch.is_irregular:
        return Objection(Reason.BUDGET, f"{name} and what follows it have not come before, so a plan could not pay")
    detail = f"the sizes or offsets of {name} and what follows it are new at every step, so they were not planned"
    return Objection(Reason.CHANGING, detail)


def collect_garbage_for(pending: Pending) -> None:
    """Collect if that may make a temporary: of an array that has no memory yet, and is not discarded."""
    if garbage.is_left_behind():
        discarded = {view.start.allocation for _, view in pending.discards}
        if any(not each.state.address and each not in discarded for each in allocations_of(pending.commands)):
            garbage.collect()


def let_go_of_dropped(plan: ReadyPlan) -> None:
    """A program may have been dropped while its launches were pending, and so before their plan was made."""
    for launcher in {config.launcher for config in plan.key.configs if config.launcher.is_dropped}:
        launcher.drop()
