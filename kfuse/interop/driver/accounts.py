"""The report of one process: what its forwarder has run, and why that was not less."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from kfuse.fusion.refusal import Objection, Reason, Refusal
from kfuse.interop.driver.commands import Piece
from kfuse.interop.driver.contests import Entrant
from kfuse.interop.driver.kernels import NativeKernel
from kfuse.interop.driver.lines import Lines, at_lines, with_lines
from kfuse.interop.driver.messages import COPY, FILL, WHOLE_GRAPH, Reach, Shape
from kfuse.report import KernelReport, Submission
from kfuse.report.history import History
from kfuse.report.wording import clipped, counted
from kfuse.scheduler.plans.ready import ReadyPlan

_NO_PLAN = "no plan that gains was ready, so it ran as written"
_NAMES = {FILL: "fill", COPY: "copy", WHOLE_GRAPH: "a CUDA graph"}
_CAUSES = {
    "cuCtxSynchronize": "cudaDeviceSynchronize",
    "cuStreamSynchronize": "cudaStreamSynchronize",
    "cuStreamQuery": "cudaStreamQuery",
    "cuMemcpyDtoH": "a copy to the host",
    "cuMemcpyHtoD": "a copy from the host",
    "cuMemFree_v2": "cudaFree",
    "cuEventRecord": "an event",
}
"""The driver's commonest calls, in the words of the runtime's users."""


class Accounts:
    def __init__(self, kernels: Mapping[int, NativeKernel], lines: Lines, why_unfused: str, waits: bool) -> None:
        self._no_plan = Objection(
            Reason.NO_PLAN, _NO_PLAN if waits else f"{_NO_PLAN}; --wait, or wait=True, would wait"
        )
        self.history, self._kernels, self._lines = History(why_unfused), kernels, lines
        self._marks = {0: (0, 0)}
        """For each mark: how many submissions it comes after, and the forwarder's position then."""
        self._causes: dict[Submission, str] = {}
        self._blames: dict[str, Submission] = {}
        """An early submission stands in the history as an empty one, so that it can be told where it was."""
        self.launches = 0
        self.wants_plans = False
        """Whether fusion is on for the launches that are noted now."""
        self._written: dict[tuple[Shape, int, bool], Submission] = {}
        self._seconds: dict[int, list[float]] = {}
        self._remarks: dict[object, tuple[int, tuple[Refusal, ...]]] = {}
        """The refusals that no submission has, each with the position of the launches that they were seen at."""
        self._suggested: set[tuple[str, ...]] = set()
        self._has_run: set[Entrant | None] = set()

    def note_written(self, shape: Shape, reach: int) -> None:
        launch = shape, reach, self.wants_plans
        if (submission := self._written.get(launch)) is None:
            submission = self._written[launch] = Submission(1)
        self.history.add(submission)
        self.launches += 1

    def note_run(self, entrant: Entrant | None, submission: Submission) -> None:
        self._has_run.add(entrant)
        self.history.add(submission)
        self.launches += submission.launches

    def blame(self, cause: str) -> None:
        if cause not in self._blames:
            self._blames[cause] = empty = Submission(0)
            self._causes[empty] = next((words for call, words in _CAUSES.items() if cause.startswith(call)), cause)
        self.history.add(self._blames[cause])

    def mark(self, number: int, position: int) -> None:
        self._marks[number] = self.history.count, position

    def note_time(self, kernel: int, seconds: float) -> None:
        self._seconds.setdefault(kernel, []).append(seconds)

    def object_to(self, piece: Piece, objection: Objection) -> None:
        refusal = Refusal(0, piece.part.key.length - 1, *objection)
        self._remarks.setdefault(objection, (piece.position, with_lines([refusal], piece.launches)))

    def doubt(self, piece: Piece) -> None:
        name = piece.part.key.configs[0].launcher.kernel.name
        detail = (
            f"{name} or a later launch indexes by data from a pointer that may be meant for another of their arrays"
        )
        self.object_to(piece, Objection(Reason.UNKNOWN_POINTER, detail))

    def explain(self, piece: Piece, entrant: Entrant) -> None:
        """Keep a plan's refusals, in case it never runs."""
        self._remarks.setdefault(entrant, (piece.position, ()))

    def suggest_fusing(self, piece: Piece, plan: ReadyPlan) -> None:
        self._remarks.setdefault(plan, (piece.position, with_lines(plan.answer.plan.refusals, piece.launches)))
        self._suggest("with fusion on", plan)

    def suggest_skipping(self, piece: Piece, plan: ReadyPlan) -> None:
        is_cut = any(held.seen.follows_a_wait for held in piece.entries[1 : piece.length])
        if is_cut and not any(held.is_visible for held in piece.entries):
            self._suggest("with --skip-syncs", plan)

    def between(self, first: int = 0, last: int | None = None) -> History:
        """Return the history between two marks, or all of it, with what has been learnt since its launches ran."""
        start, origin = self._marks[first]
        stop = self.history.count if last is None else self._marks[last][0]
        history = History(self.history.why_unfused)
        history.extend(self.history, start, stop)
        history.suggestions, tallies = self.history.suggestions, history.tallies()
        for submission, (_, times) in tallies.items():
            if cause := self._causes.get(submission):
                history.blame(cause, times)
        for (shape, reach, wanted_a_plan), submission in self._written.items():
            if submission in tallies:
                submission.kernels = (self._as_written(shape),)
                submission.refusals = self._refusals_of(shape, reach, wanted_a_plan)
        launches = sum(submission.launches * times for submission, (_, times) in tallies.items())
        for remark in self._remarks_on(origin, launches):
            history.add(remark)
        return history

    def _remarks_on(self, origin: int, launches: int) -> Iterator[Submission]:
        """Yield the remarks on so many launches from a position on, as empty submissions that come after them."""
        for source, (position, refusals) in self._remarks.items():
            if isinstance(source, Entrant) and (source not in self._has_run or not source.contest.gains):
                refusals = source.refusals
            if refusals and 0 <= position - origin < launches - max(each.second for each in refusals):
                moved = Submission(0, refusals=refusals).refusals_from(position - origin - launches)
                yield Submission(0, refusals=tuple(moved))

    def _suggest(self, condition: str, plan: ReadyPlan) -> None:
        launches, steps = plan.key.length, plan.answer.plan.steps
        kernels = sum(len(step.rivals[0]) if step.rivals else 1 for step in steps)
        names = dict.fromkeys(config.launcher.kernel.name for config in plan.key.configs)
        if kernels < launches and (condition, *names) not in self._suggested:
            self._suggested.add((condition, *names))
            what = f"{counted(launches, 'launch')} of {clipped(', '.join(names))}"
            text = f"{condition}, {what} would run as {counted(kernels, 'kernel')}"
            self.history.suggestions[text] = tuple(names), 1 - kernels / launches

    def _as_written(self, shape: Shape) -> KernelReport:
        if (kernel := self._kernels.get(shape.kernel)) is None:
            name = _NAMES.get(shape.kernel, "a kernel of unknown origin")
            grid, block = ((1, 1, 1),) * 2 if shape.kernel in _NAMES else (shape.grid, shape.block)
            return KernelReport(name, (0,), (name,), grid, block, None)
        llvm_ir = kernel.launcher.kernel.body.listing.text if kernel.launcher else None
        report = KernelReport(kernel.symbol, (0,), (kernel.name,), shape.grid, shape.block, llvm_ir)
        if (usage := kernel.usage).registers:
            shared_bytes = usage.shared_bytes + shape.shared_bytes
            report = replace(
                report, registers=usage.registers, shared_bytes=shared_bytes, local_bytes=usage.local_bytes
            )
        samples = sorted(self._seconds.get(shape.kernel, ()))
        return replace(report, seconds=samples[len(samples) // 2]) if samples else report

    def _refusals_of(self, shape: Shape, reach: int, wanted_a_plan: bool) -> tuple[Refusal, ...]:
        objection = self._objection_to(shape, reach) or (self._no_plan if wanted_a_plan else None)
        return (at_lines(Refusal(0, 0, *objection), [self._lines.of_any(shape)]),) if objection else ()

    def _objection_to(self, shape: Shape, reach: int) -> Objection | None:
        if shape.kernel == WHOLE_GRAPH:
            error, is_updated, _ = shape.grid
            why = "was updated before its first launch" if is_updated else "was instantiated with flags"
            if error:
                why = f"cannot be cloned (error {error}), as when it has conditional nodes"
            return Objection(Reason.FOREIGN_KERNEL, f"a CUDA graph {why}, so it has no fused twin")
        kernel = self._kernels.get(shape.kernel)
        if kernel and (objection := kernel.objection):
            return objection
        if kernel and reach & Reach.UNLISTED:
            return Objection(Reason.UNKNOWN_POINTER, f"{kernel.name} takes an address that is in no known allocation")
        if kernel and reach & Reach.WRITES_SHARED and not reach & Reach.OPAQUE:
            return Objection(Reason.FOREIGN_ARRAY, f"{kernel.name} may write memory that the host or a process shares")
        return None
