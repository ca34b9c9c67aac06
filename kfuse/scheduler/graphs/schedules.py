"""All plans of one replay as one chain, which on a GPU is a CUDA graph."""

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kfuse.backends.device import Device, Replayer, Stream
from kfuse.cache import Shelf
from kfuse.executor import tables
from kfuse.executor.library import AllocationState
from kfuse.executor.tables import Matcher, Packer
from kfuse.fusion.schedule.dependencies import without_shortcuts
from kfuse.report import Submission
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.memory.allocation import Allocation
from kfuse.scheduler.plans.keys import Part
from kfuse.scheduler.plans.loaded import LoadedPlan, packer_for
from kfuse.scheduler.plans.noise import fastest
from kfuse.scheduler.plans.ready import ReadyPlan
from kfuse.scheduler.plans.trials import Trial
from kfuse.scheduler.plans.tuning import rivals_of

_FASTEST: Shelf[int] = Shelf("rival")
_WITHOUT_SCRATCH = -1


class _Rival(NamedTuple):
    replayer: Replayer
    pack: Packer
    loaded: list[LoadedPlan]
    scratch_bytes: int


class _Packed(NamedTuple):
    """The arguments of the last run. Only the same tape will do: an equal one may name new allocations."""

    rival: _Rival
    tape: bytes
    scratch: int
    epoch: int
    arguments: bytes


class Schedule:
    """The kernels of one replay. Rivals have other block sizes, and are timed whole, since a graph's kernels overlap.

    One that is not planned becomes a CUDA graph only if it `is_lasting`.
    """

    def __init__(self, plans: Sequence[ReadyPlan], device: Device, stream: Stream, *, is_lasting: bool) -> None:
        self.plans, self._device, self._stream, self._is_lasting = plans, device, stream, is_lasting
        self._starts = list(itertools.accumulate((each.layout.starts[each.key.length] for each in plans), initial=0))
        self._key = [plan.name for plan in plans], device.description
        self._choices = {plan: rivals_of(plan.loader) for plan in plans}
        self._rivals: dict[int, _Rival] = {}
        self._remarks: Sequence[str] = ()
        self.is_planned = all(plan.name for plan in plans)
        self.has_refusals = any(plan.answer.plan.refusals for plan in plans)
        self.is_general = any(
            not isinstance(x, bytes) for plan in self._choices for facts in plan.key.facts for x in facts
        )
        count = max(map(len, self._choices.values()), default=1) if device.is_hardware and self.is_planned else 1
        known = _FASTEST.get(self._key) if count > 1 else 0
        self._trial = Trial(count) if known is None else None
        self._best = self._rival(known or 0)
        self._packed: _Packed | None = None

    @property
    def submissions(self) -> list[Submission]:
        return [each.submission for each in (self._packed.rival if self._packed else self._best).loaded]

    def add_remarks(self, remarks: Sequence[str]) -> None:
        """Add to the first refusal what was learnt from planning several replays as one."""
        self._remarks = remarks
        for rival in (self._best, *self._rivals.values()):
            self._remark_on(rival.loaded)

    def _remark_on(self, loaded: Sequence[LoadedPlan]) -> None:
        submission = next((each.submission for each in loaded if each.submission.refusals), None)
        if submission is None:
            return
        first, *others = submission.refusals
        for text in self._remarks:
            topic = text.partition(":")[0]  # a graph of many steps has its own remark, with other figures
            if not any(topic in each.detail for each in (first, *others)):
                first = first.with_remark(text)
        submission.refusals = (first, *others)

    @functools.cached_property
    def matches(self) -> Matcher:
        """Tells whether a tape that differs only in its numbers has the indices that the plans rely on."""
        conditions = (plan.layout.fact_conditions(start) for plan, start in zip(self.plans, self._starts, strict=False))
        return tables.matcher(self._starts[-1], list(itertools.chain.from_iterable(conditions)))

    def run(self, commands: Sequence[Command], tape: bytes) -> None:
        """Allocate what its kernels need, and only then run them."""
        stream, trial, turn = self._stream, self._trial, None
        if trial and (seconds := trial.results(stream)):
            self._best = self._rival(_FASTEST.put(self._key, fastest([*map(sum, seconds)])))
            self._trial, self._rivals = None, {}
        elif trial:
            turn = trial.next_rival(stream)
        rival = self._best if turn is None else self._rival(turn)
        if rival.scratch_bytes:
            self._allocate(rival, commands)  # first, so that scratch never takes their room
            if not stream.borrow_scratch(rival.scratch_bytes):
                rival, turn = self._rival(_WITHOUT_SCRATCH), None
        try:
            arguments = self._arguments(rival, commands, tape)
            if trial is None or turn is None:
                rival.replayer.run(arguments)
            else:
                start = stream.timestamp()
                rival.replayer.run(arguments)
                trial.note(turn, [start, stream.timestamp()])
        finally:
            if rival.scratch_bytes:
                stream.return_scratch()

    def _arguments(self, rival: _Rival, commands: Sequence[Command], tape: bytes) -> bytes:
        """Most replays are like the last, and packing hundreds of arguments takes as long as a launch."""
        last, scratch, epoch = self._packed, self._stream.scratch, Allocation.epoch
        if last and last.rival is rival and last.tape is tape and (last.scratch, last.epoch) == (scratch, epoch):
            return last.arguments
        while (arguments := rival.pack(tape, scratch)) is None:
            self._allocate(rival, commands)
        self._packed = _Packed(rival, tape, scratch, epoch, arguments)
        return arguments

    def _allocate(self, rival: _Rival, commands: Sequence[Command]) -> None:
        position = 0
        for plan, loaded in zip(self.plans, rival.loaded, strict=True):
            for segment in loaded.segments:
                segment.allocate(commands[position : position + plan.key.length])
            position += plan.key.length

    def _rival(self, rival: int) -> _Rival:
        if rival not in self._rivals:
            by_plan = {plan: self._loaded(plan, rival) for plan in self._choices}
            loaded = [by_plan[plan] for plan in self.plans]
            self._remark_on(loaded)
            placed = [
                (kernel, start) for each, start in zip(loaded, self._starts, strict=False) for kernel in each.kernels
            ]
            chain = self._device.chain([kernel.call for kernel, _ in placed])
            edges = without_shortcuts(_edges([each.submission for each in loaded]))
            is_graph = (self._is_lasting or self.is_planned) and chain.calls
            replayer = self._stream.replayer(chain, edges) if is_graph else Replayer(self._stream, chain)
            scratch_bytes = max((each.submission.scratch_bytes for each in loaded), default=0)
            self._rivals[rival] = _Rival(replayer, packer_for(placed), loaded, scratch_bytes)
        return self._rivals[rival]

    def _loaded(self, plan: ReadyPlan, rival: int) -> LoadedPlan:
        if rival == _WITHOUT_SCRATCH:
            return plan.without_scratch
        return (
            LoadedPlan(plan.loader, self._choices[plan][rival]) if 0 < rival < len(self._choices[plan]) else plan.loaded
        )


def _edges(submissions: Sequence[Submission]) -> Iterator[tuple[int, int]]:
    """Yield each stretch's own edges, and those from all its last kernels to all the first ones of the next."""
    start, ends = 0, set[int]()
    for submission in submissions:
        own = [(start + before, start + after) for before, after in submission.edges]
        kernels = set(range(start, start := start + len(submission.kernels)))
        yield from own
        yield from itertools.product(ends, kernels.difference(after for _, after in own))
        ends = kernels.difference(before for before, _ in own)


def feeds_itself(parts: Sequence[Part], plans: Sequence[ReadyPlan]) -> bool:
    """Whether a replay may read what the one before it wrote. If not, replaying it many times is a mistake."""
    reads: dict[AllocationState, set[tuple[int, int]]] = collections.defaultdict(set)
    writes: dict[AllocationState, set[tuple[int, int]]] = collections.defaultdict(set)
    for part, plan in zip(parts, plans, strict=True):
        if plan.answer.traffic is None:  # it was not planned
            return True
        for found, spans in zip((reads, writes), plan.answer.traffic, strict=True):
            for buffer, (first, last) in spans:
                if buffer is None:  # through a pointer of unknown origin
                    return True
                base = part.bases[buffer.number]
                found[part.allocations[buffer.number]].add((base + first, base + last))
    pairs = (pair for allocation, spans in reads.items() for pair in itertools.product(spans, writes[allocation]))
    return any(first <= other_last and other_first <= last for (first, last), (other_first, other_last) in pairs)
