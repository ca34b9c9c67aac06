"""The plans that one queue has used, by their launch configurations, so that a launch can tell if it leads to one."""

from kfuse.scheduler.launch.commands import LaunchConfig
from kfuse.scheduler.plans import release
from kfuse.scheduler.plans.cache import MOST_CACHED_LAUNCHES, weight_of
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.scheduler.plans.stretches import SHORT

_MOST_ALIKE = 8
RUNS_BETWEEN_SAMPLES = 64


class Prefix:
    """A node of a trie: some launches in a row."""

    __slots__ = ("ends_a_stretch", "following", "plans")

    def __init__(self) -> None:
        self.following: dict[LaunchConfig, Prefix] = {}
        self.plans: tuple[ReadyPlan, ...] = ()
        """Those whose keys have just these launches. The exact ones come first."""
        self.ends_a_stretch = False
        """Whether one of them is part of a long loop, and so goes out without waiting for a flush."""


class PlanIndex:
    def __init__(self) -> None:
        self.root = Prefix()
        self._weights: dict[ReadyPlan, int] = {}
        self._weight = self.additions = 0
        self._general_runs: dict[ReadyPlan, int] = {}
        release.HOLDERS.add(self)

    def add(self, plan: ReadyPlan, *, is_general: bool = False) -> None:
        if self._weight > MOST_CACHED_LAUNCHES:
            self.clear()
        prefix, key = self.root, plan.key
        for config in key.configs:
            prefix = prefix.following.get(config) or prefix.following.setdefault(config, Prefix())
        if is_general:
            self._general_runs.setdefault(plan, 0)
        if plan not in prefix.plans:
            prefix.plans = tuple(sorted((plan, *prefix.plans[: _MOST_ALIKE - 1]), key=self._general_runs.__contains__))
            prefix.ends_a_stretch |= key.length < len(key.configs) > SHORT
            self.additions += 1
            self._weight += 0 if plan in self._weights else self._weights.setdefault(plan, weight_of(plan))

    def remove(self, plan: ReadyPlan) -> None:
        others, general = [each for each in list(self._weights) if each is not plan], self._general_runs
        self.clear()
        for each in others:
            self.add(each, is_general=each in general)

    def is_sampled(self, plan: ReadyPlan) -> bool:
        """Count a run. Now and then the policy gets to see one of a general plan, in case its integers have settled."""
        if (runs := self._general_runs.get(plan)) is None:
            return False
        self._general_runs[plan] = runs + 1
        return (runs + 1) % RUNS_BETWEEN_SAMPLES == 0

    def clear(self) -> None:
        self.root.following.clear()
        self._weights, self._weight, self._general_runs = {}, 0, {}

    def forget_dropped(self) -> None:
        if any(plan.key.has_dropped_kernels for plan in list(self._weights)):
            self.clear()
