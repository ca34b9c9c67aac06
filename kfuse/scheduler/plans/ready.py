"""A plan in memory: what tells its launches from others, and the way to run them next."""

import functools
import itertools
from collections.abc import Sequence

from kfuse.backends.device import Device, Stream
from kfuse.executor import tables
from kfuse.executor.tables import Matcher
from kfuse.fusion.plan import Plan, Step
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.planner.jobs import Answer
from kfuse.report.wording import counted, microseconds, size
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.plans.keys import PlanKey
from kfuse.scheduler.plans.loaded import MEMBERS, LoadedPlan, Loader, Runnable
from kfuse.scheduler.plans.log import PlanLog
from kfuse.scheduler.plans.tapes import TapeLayout
from kfuse.scheduler.plans.tuning import Contest, Tuner, Verdict
from kfuse.scheduler.plans.verification import VerifiedPlan


class ReadyPlan:
    """A key and its plan. The kernels are loaded when it first runs, which a plan from the background may never do."""

    def __init__(
        self, key: PlanKey, answer: Answer, device: Device, name: str = "", log: PlanLog | None = None
    ) -> None:
        self.key, self.answer, self.name, self._device, self._log = key, answer, name, device, log
        self.layout = TapeLayout(key)
        self._tuners: dict[bool, Tuner] = {}
        """By whether the caller waits for plans, as is `settled`."""
        self.settled: list[Runnable | None] = [None, None]
        """What `next_run` will always return, once that is known."""

    @classmethod
    def as_written(cls, key: PlanKey, device: Device, reason: Reason, detail: str) -> "ReadyPlan":
        """Return the plan that runs launches in order, without looking into them."""
        positions = range(key.length)
        refusals = (Refusal(0, key.length - 1, reason, detail),) if key.length > 1 else ()
        plan = Plan(tuple(Step((k,)) for k in positions), (), tuple(itertools.pairwise(positions)), refusals)
        return cls(key, Answer(plan), device)

    @functools.cached_property
    def matches(self) -> Matcher:
        return tables.matcher(self.layout.size, self.layout.conditions(self.answer))

    @functools.cached_property
    def loader(self) -> Loader:
        return Loader(self.key, self.answer.plan, self.layout, self._device)

    @functools.cached_property
    def loaded(self) -> LoadedPlan:
        """The kernels as they were planned. Raises what loading them does."""
        return LoadedPlan(self.loader, (0,) * len(self.answer.plan.steps))

    @functools.cached_property
    def without_scratch(self) -> LoadedPlan:
        """The same, but the steps that need scratch run as written."""
        steps = self.answer.plan.steps
        loaded = LoadedPlan(self.loader, tuple(MEMBERS if step.scratch_bytes else 0 for step in steps))
        loaded.submission.refusals += tuple(
            Refusal(positions[0], positions[-1], Reason.TOO_LARGE, f"no room for {size(nbytes)} of second copies")
            for positions, _, nbytes in steps
            if nbytes
        )
        return loaded

    @functools.cached_property
    def verified(self) -> Runnable:
        return VerifiedPlan(self.loader)

    def contest(self, waits: bool) -> Contest:
        contest = Contest(self.loader, self.name, self.loaded, self._note_verdicts, compares=not waits)
        if waits or not (self._device.is_hardware and contest.gains):
            self.note_kept()
        return contest

    def next_run(self, stream: Stream, commands: Sequence[Command], waits: bool) -> Runnable:
        if (tuner := self._tuners.get(waits)) is None:
            tuner = self._tuners[waits] = Tuner(self.loader, self.contest(waits), self.loaded)
        runnable = tuner.next_run(stream, commands)
        if runnable.submission.scratch_bytes:
            return runnable if runnable.borrow_scratch(stream, commands) else self.without_scratch
        self.settled[waits] = runnable if tuner.is_settled else None
        return runnable

    @property
    def gains(self) -> bool:
        """Whether it is worth holding launches for, as far as has been seen where nobody waits."""
        return False not in self._tuners or self._tuners[False].contest.gains

    def note_kept(self) -> None:
        """Log it as a plan that will not be compared with its launches as written."""
        if self._log:
            plan = self.answer.plan
            self._log.close(f"kept as {counted(len(plan.steps), 'kernel')}" if plan.listings else "nothing fuses")

    def _note_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        compared = [each for each in verdicts if each.unfused_seconds is not None]
        if not compared:
            self.note_kept()
        elif self._log:
            fused, unfused = sum(each.seconds for each in compared), sum(each.unfused_seconds or 0 for each in compared)
            kept = sum(each.choice != MEMBERS for each in compared)
            outcome = f"kept {kept} of {counted(len(compared), 'fused kernel')}" if kept else "dropped"
            if fused < unfused and (holding := max(each.holding for each in compared)):
                outcome += f", since holding costs {microseconds(holding)}"
            self._log.close(f"{outcome}: {microseconds(fused)}, against {microseconds(unfused)} as written")
