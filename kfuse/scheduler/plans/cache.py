"""The plan cache of a device, and the orders that fill it."""

import functools
from collections.abc import Iterable
from concurrent.futures import Future

import cachetools

from kfuse import workers
from kfuse.backends.cache import forget_compiled
from kfuse.backends.device import Device
from kfuse.fusion.refusal import Reason
from kfuse.planner import client
from kfuse.planner.jobs import Answer
from kfuse.report.wording import counted
from kfuse.scheduler.plans import release
from kfuse.scheduler.plans.keys import PlanKey
from kfuse.scheduler.plans.log import PlanLog
from kfuse.scheduler.plans.ready import ReadyPlan

MOST_CACHED_LAUNCHES = 32_768
_LEAST_WEIGHT = 32  # a plan keeps its kernels loaded, however short it is


def weight_of(plan: ReadyPlan) -> int:
    return min(max(len(plan.key.configs), _LEAST_WEIGHT), MOST_CACHED_LAUNCHES)


class Order:
    """A plan that has been asked for."""

    def __init__(self, key: PlanKey, device: Device) -> None:
        self.key, self.request, self.log = key, key.to_request(device), PlanLog(key)
        self.answer: Future[Answer] = Future()
        self.answer.add_done_callback(self.log.note_arrival)


Found = ReadyPlan | Order | None


def wait_for(found: Iterable[Found]) -> None:
    """Have one planner answer the orders, which share its memos. The caller need not hold the device's lock."""
    if orders := [each for each in dict.fromkeys(found) if isinstance(each, Order) and not each.answer.done()]:
        launches = counted(sum(order.key.length for order in orders), "launch")
        with workers.waiting(f"planning {launches}"):
            for order in orders:
                client.fulfil(order.request, order.answer)


class PlanCache:
    """A device's plans by their keys. The caller holds the device's lock."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self.plans: cachetools.LRUCache[PlanKey, ReadyPlan] = cachetools.LRUCache(MOST_CACHED_LAUNCHES, weight_of)
        self._has_failed: cachetools.LRUCache[int, bool] = cachetools.LRUCache(256)
        release.HOLDERS.add(self)

    def get(self, key: PlanKey) -> ReadyPlan | None:
        with release.LOCK:
            plan = self.plans.get(key)
        release.catch_up()
        return plan

    def receive(self, order: Order) -> tuple[ReadyPlan, BaseException | None]:
        """Return the plan of an order that is answered, and the planner's failure if that is a fault of kfuse's.

        A failure may be bad luck, so only the second is remembered. Running out of time is remembered at once.
        """
        key, failure = order.key, order.answer.exception()
        if failure is None:
            return self._add(ReadyPlan(key, order.answer.result(), self._device, order.request.name, order.log)), None
        order.log.close(f"failed: {str(failure).splitlines()[:1]}")
        if isinstance(failure, workers.WorkerOverranError):
            return self._add(ReadyPlan.as_written(key, self._device, Reason.BUDGET, "planning took too long")), None
        plan = ReadyPlan.as_written(key, self._device, Reason.INTERNAL_ERROR, repr(failure))
        if hash(key) in self._has_failed:
            self._add(plan)
        self._has_failed[hash(key)] = True
        return plan, failure

    def forget_dropped(self) -> None:
        for plan in [self.plans.pop(key) for key in list(self.plans) if key.has_dropped_kernels]:
            forget_compiled(self._device, plan.answer.plan.listings)

    def _add(self, plan: ReadyPlan) -> ReadyPlan:
        with release.LOCK:
            self.plans[plan.key] = plan
        release.catch_up()
        return plan


@functools.cache
def cache_of(device: Device) -> PlanCache:
    return PlanCache(device)
