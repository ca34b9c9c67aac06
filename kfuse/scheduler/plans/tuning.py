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
from kfuse.scheduler.plans.trials import Trial, fastest


class Verdict(NamedTuple):
    """What was measured of one step."""

    choice: int
    seconds: float
    """Of its best rival."""
    unfused_seconds: float | None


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


class Tuner:
    """Hands out the way to run a plan next. `compares` lets its members take part, and `on_verdict` hears the end."""

    def __init__(
        self,
        loader: Loader,
        name: str,
        fused: LoadedPlan,
        on_verdict: Callable[[Sequence[Verdict]], None],
        *,
        compares: bool,
    ) -> None:
        self._loader, self._fused, self._on_verdict = loader, fused, on_verdict
        self._key = name, loader.device.description, compares
        self._fused_rivals = len(rivals := rivals_of(loader))
        self._rivals = rivals + [(MEMBERS,) * len(loader.plan.steps)] * (compares and bool(loader.plan.listings))
        self._timed: dict[int, _TimedRun] = {}
        self._trial: Trial | None = None
        self._best, self._runs_members = fused, False
        self.gains = bool(loader.plan.listings)
        """Whether any fused kernel is left."""
        if loader.device.is_hardware and len(self._rivals) > 1:
            if verdicts := _VERDICTS.get(self._key):
                self._settle(verdicts)
            else:
                self._trial = Trial(len(self._rivals))

    def next_run(self, stream: Stream, commands: Sequence[Command]) -> Runnable:
        if trial := self._trial:
            if seconds := trial.results(stream):
                self._settle(
                    _VERDICTS.put(self._key, tuple(map(self._judge, zip(*seconds, strict=True), self._counts())))
                )
            elif (rival := trial.next_rival(stream)) is not None:
                if rival not in self._timed:
                    loaded = LoadedPlan(self._loader, self._rivals[rival], step_by_step=True)
                    self._timed[rival] = _TimedRun(loaded, trial, rival)
                if rival < self._fused_rivals or self._has_room(commands):
                    return self._timed[rival]
                del self._rivals[rival]
                self._trial, self._timed = Trial(len(self._rivals)), {}
        return self._fused if self._runs_members and not self._has_room(commands) else self._best

    @property
    def is_settled(self) -> bool:
        return self._trial is None and not self._runs_members

    def _counts(self) -> list[int]:
        return [len(step.rivals) for step in self._loader.plan.steps]

    def _judge(self, seconds: Sequence[float], rivals: int) -> Verdict:
        """`seconds` are those of one step, for each rival."""
        if not rivals:
            return Verdict(0, min(seconds), None)
        best, unfused = fastest(seconds[:rivals]), seconds[-1] if len(seconds) > self._fused_rivals else None
        is_slower = unfused is not None and fastest([seconds[best], unfused])
        return Verdict(MEMBERS if is_slower else best, seconds[best], unfused)

    def _settle(self, verdicts: Sequence[Verdict]) -> None:
        steps = self._loader.plan.steps
        best = LoadedPlan(self._loader, tuple(verdict.choice for verdict in verdicts))
        measured = {step.positions: verdict for step, verdict in zip(steps, verdicts, strict=True)}
        runnables: list[Runnable] = [best, *self._timed.values()]
        for each in runnables:  # the runs of the trial are in reports already
            each.submission.kernels = tuple(
                _with_times(kernel, measured, is_final=each is best) for kernel in each.submission.kernels
            )
        dropped = [_slower(positions, verdict) for positions, verdict in measured.items() if verdict.choice == MEMBERS]
        best.submission.refusals += tuple(dropped)
        self.gains = len(dropped) < sum(map(bool, self._counts()))
        self._best, self._runs_members, self._trial, self._timed = best, bool(dropped), None, {}
        self._on_verdict(verdicts)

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
    for positions, (choice, seconds, unfused) in measured.items():
        is_whole = kernel.members == positions and not (is_final and choice == MEMBERS)
        if is_whole or (kernel.steps > 1 and kernel.members[0] in positions):
            share = len(kernel.members) / len(positions)
            return replace(kernel, seconds=seconds * share, unfused_seconds=unfused and unfused * share)
    return kernel


def _slower(positions: tuple[int, ...], verdict: Verdict) -> Refusal:
    times = f"{microseconds(verdict.seconds)}, against {microseconds(verdict.unfused_seconds or 0)}"
    return Refusal(positions[0], positions[-1], Reason.SLOWER, f"as one kernel they took {times} as written")
