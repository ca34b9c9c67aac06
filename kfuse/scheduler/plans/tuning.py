"""Chooses among each step's rivals by a trial, and where nobody waits for plans, drops a step that is slower."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from kfuse.backends.device import Stream
from kfuse.cache import Shelf
from kfuse.fusion.refusal import Reason, Refusal
from kfuse.report import KernelReport
from kfuse.report.wording import microseconds
from kfuse.scheduler.launch.commands import Command, allocations_of
from kfuse.scheduler.memory.allocation import AllocationError
from kfuse.scheduler.plans.loaded import MEMBERS, Choices, LoadedPlan, Loader, Runnable
from kfuse.scheduler.plans.noise import fastest
from kfuse.scheduler.plans.trials import Trial


class Verdict(NamedTuple):
    """What was measured of one step."""

    choice: int
    seconds: float
    """Of its best rival."""
    unfused_seconds: float | None
    holding: float = 0
    """What holding the plan's launches costs, if that is why the step runs as written."""

    @property
    def gain(self) -> float:
        return 0 if self.unfused_seconds is None or self.choice == MEMBERS else self.unfused_seconds - self.seconds

    def dropped_for(self, holding: float) -> "Verdict":
        is_fused = self.unfused_seconds is not None and self.choice != MEMBERS
        return self._replace(choice=MEMBERS, holding=holding if self.gain > 0 else 0) if is_fused else self


_VERDICTS: Shelf[tuple[Verdict, ...]] = Shelf("verdict", Verdict)


def rivals_of(loader: Loader) -> list[Choices]:
    """Return choices that between them try every rival of every step. The first is the planner's own."""
    counts = [len(step.rivals) or 1 for step in loader.plan.steps]
    return [tuple(rival if rival < count else 0 for count in counts) for rival in range(max(counts))]


class _TimedRun:
    """The `Runnable` of one rival, with a timestamp between its steps."""

    def __init__(self, loaded: LoadedPlan, trial: Trial, rival: int) -> None:
        self.submission, self._loaded, self._trial, self._rival = loaded.submission, loaded, trial, rival
        self.borrow_scratch = loaded.borrow_scratch

    def run(self, stream: Stream, commands: Sequence[Command], tape: bytes, done: int = 0) -> None:
        if done:
            self._loaded.run(stream, commands, tape, done)
            return
        marks = [stream.timestamp()]
        for segment in self._loaded.segments:
            segment.run(stream, commands, tape)
            marks.append(stream.timestamp())
        self._trial.note(self._rival, marks)


class Contest:
    """The ways to run a plan, and the best so far. `compares` lets its members take part, as the last rival."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        fused: LoadedPlan,
        on_verdict: Callable[[Sequence[Verdict]], None],
        *,
        compares: bool,
    ) -> None:
        self._loader, self._on_verdict = loader, on_verdict
        self._key = name, loader.device.description, compares
        self.fused_rivals = len(rivals := rivals_of(loader))
        self.rivals = rivals + [(MEMBERS,) * len(loader.plan.steps)] * (compares and bool(loader.plan.listings))
        self._timed: dict[Choices, LoadedPlan] = {}
        self.best, self.runs_members = fused, False
        self.gains = bool(loader.plan.listings)
        """Whether any fused kernel is left."""
        self.is_open = loader.device.is_hardware and len(self.rivals) > 1
        if self.is_open and (verdicts := _VERDICTS.get(self._key)):
            self._settle(verdicts)

    def timed(self, rival: int) -> LoadedPlan:
        """Return a rival with a segment for each step."""
        if (choices := self.rivals[rival]) not in self._timed:
            self._timed[choices] = LoadedPlan(self._loader, choices, step_by_step=True)
        return self._timed[choices]

    def conclude(self, seconds: Sequence[Sequence[float]], holding: float = 0) -> None:
        """Take each rival's time for each step, and what it costs to hold the launches if any step is fused."""
        verdicts = tuple(map(self._judge, zip(*seconds, strict=True), self._counts()))
        if holding and sum(each.gain for each in verdicts) < holding:
            verdicts = tuple(each.dropped_for(holding) for each in verdicts)
        self._settle(_VERDICTS.put(self._key, verdicts))

    def _counts(self) -> list[int]:
        return [len(step.rivals) for step in self._loader.plan.steps]

    def _judge(self, seconds: Sequence[float], rivals: int) -> Verdict:
        """`seconds` are those of one step, for each rival."""
        if not rivals:
            return Verdict(0, min(seconds), None)
        best, unfused = fastest(seconds[:rivals]), seconds[-1] if len(seconds) > self.fused_rivals else None
        is_slower = unfused is not None and fastest([seconds[best], unfused])
        return Verdict(MEMBERS if is_slower else best, seconds[best], unfused)

    def _settle(self, verdicts: Sequence[Verdict]) -> None:
        steps = self._loader.plan.steps
        best = LoadedPlan(self._loader, tuple(verdict.choice for verdict in verdicts))
        measured = {step.positions: verdict for step, verdict in zip(steps, verdicts, strict=True)}
        for each in (best, *self._timed.values()):  # the runs of the trial are in reports already
            each.submission.kernels = tuple(
                _with_times(kernel, measured, is_final=each is best) for kernel in each.submission.kernels
            )
        dropped = [_slower(positions, verdict) for positions, verdict in measured.items() if verdict.choice == MEMBERS]
        best.submission.refusals += tuple(dropped)
        self.gains = len(dropped) < sum(map(bool, self._counts()))
        self.best, self.runs_members, self.is_open, self._timed = best, bool(dropped), False, {}
        self._on_verdict(verdicts)


class Tuner:
    """Holds a contest on a stream: hands out the way to run a plan next."""

    def __init__(self, loader: Loader, contest: Contest, fused: LoadedPlan) -> None:
        self._loader, self._fused, self.contest = loader, fused, contest
        self._trial = Trial(len(contest.rivals)) if contest.is_open else None

    def next_run(self, stream: Stream, commands: Sequence[Command]) -> Runnable:
        contest = self.contest
        if trial := self._trial:
            if seconds := trial.results(stream):
                contest.conclude(seconds)
                self._trial = None
            elif (rival := trial.next_rival(stream)) is not None:
                if rival < contest.fused_rivals or self._has_room(commands):
                    return _TimedRun(contest.timed(rival), trial, rival)
                del contest.rivals[rival]
                self._trial = Trial(len(contest.rivals))
        return self._fused if contest.runs_members and not self._has_room(commands) else contest.best

    @property
    def is_settled(self) -> bool:
        return self._trial is None and not self.contest.runs_members

    def _has_room(self, commands: Sequence[Command]) -> bool:
        """Allocate the temporaries that only the members need, or else none of them."""
        missing = [each for each in allocations_of(commands[: self._loader.key.length]) if not each.state.address]
        try:
            for allocation in missing:
                allocation.address()
        except AllocationError:
            for allocation in missing:
                allocation.release()
            return False
        return True


def _with_times(kernel: KernelReport, measured: dict[tuple[int, ...], Verdict], *, is_final: bool) -> KernelReport:
    """The passes of a loop share its time."""
    for positions, (choice, seconds, unfused, _) in measured.items():
        is_whole = kernel.members == positions and not (is_final and choice == MEMBERS)
        if is_whole or (kernel.steps > 1 and kernel.members[0] in positions):
            share = len(kernel.members) / len(positions)
            return replace(kernel, seconds=seconds * share, unfused_seconds=unfused and unfused * share)
    return kernel


def _slower(positions: tuple[int, ...], verdict: Verdict) -> Refusal:
    times = f"{microseconds(verdict.seconds)}, against {microseconds(verdict.unfused_seconds or 0)}"
    detail = f"as one kernel they took {times} as written"
    if verdict.holding:
        detail += f", but holding all of the plan's launches costs {microseconds(verdict.holding)}"
    return Refusal(positions[0], positions[-1], Reason.SLOWER, detail)
