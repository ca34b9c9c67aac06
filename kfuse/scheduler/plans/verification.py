"""`KFUSE_VERIFY`: runs each fused kernel beside its members, from the same memory, and compares what they write."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfuse.backends.device import Bytes, Stream
from kfuse.counters import COUNTERS
from kfuse.errors import VerificationError
from kfuse.fusion.allowances import Allowances
from kfuse.fusion.launch import Address, Buffer
from kfuse.interrupts import finish
from kfuse.ir.types import BF16, Float
from kfuse.planner import client, work
from kfuse.scheduler.launch.commands import Command
from kfuse.scheduler.memory.allocation import AllocationError
from kfuse.scheduler.plans.loaded import LoadedPlan, Loader, Segment

_INFINITY = {"half": 0x7C00, BF16.name: 0x7F80, "float": 0x7F80 << 16, "double": 0x7FF << 52}


@dataclass(frozen=True)
class _Span:
    """The bytes of a buffer that a kernel may write. `start` counts as the plan's offsets do."""

    buffer: Buffer
    start: int
    address: int
    nbytes: int

    def read(self, stream: Stream) -> Bytes:
        stream.download(data := np.empty(self.nbytes, np.uint8), self.address)
        return data


class VerifiedPlan:
    """The `Runnable` that leaves what a plan would have left, and only then raises."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._loaded = loader, LoadedPlan(loader, (0,) * len(loader.plan.steps), step_by_step=True)
        self.submission, self.borrow_scratch = self._loaded.submission, self._loaded.borrow_scratch
        self._segments = [Segment(each.kernels, (), loader) for each in self._loaded.segments]
        self._segments[-1].returns_scratch = True
        groups = [step.positions for step in loader.plan.steps if step.rivals]
        allowed = client.ask(work.allowances, loader.key.to_request(loader.device).job, groups) if groups else []
        self._allowances = dict(zip(groups, allowed, strict=True))

    def run(self, stream: Stream, commands: Sequence[Command], tape: bytes, done: int = 0) -> None:
        if self.submission.scratch_bytes and not done and not self.borrow_scratch(stream, commands):
            raise AllocationError("out of memory: KFUSE_VERIFY has no room for the second copies of a time loop")
        differences = []
        for segment, (positions, *_) in zip(self._segments, self._loader.plan.steps, strict=True):
            done, begun = max(done - len(segment.kernels), 0), done
            if begun >= len(segment.kernels):
                continue
            if begun or (allowed := self._allowances.get(positions)) is None:
                segment.run(stream, commands, tape, begun)
                continue
            spans = list(self._spans(allowed, commands))
            wanted = _as_written(stream, [commands[position] for position in positions], spans)
            segment.run(stream, commands, tape)
            for span, want in zip(spans, wanted, strict=True):
                if (offset := _first_difference(span, want, span.read(stream), allowed)) is not None:
                    differences.append(self._describe(positions, span.buffer, offset))
        if differences:
            advice = (
                "either a kernel has a data race or reads what nobody wrote, or kfuse has a fault: please report it"
            )
            raise VerificationError(f"{differences[0]}; {advice}")

    def _spans(self, allowed: Allowances, commands: Sequence[Command]) -> Iterator[_Span]:
        for buffer, (first, last) in allowed.written.items():
            use = self._loader.layout.first_uses[buffer.number]
            config, record, _ = commands[use.position]
            place = use.allocation_in(commands).locate(config.signature.read_offsets(record)[use.slot])
            allocation, base = place.allocation, place.offset - use.offset
            start, stop = max(base + first, 0) & -8, min(base + last + 1, allocation.state.size)  # floats stay whole
            if start < stop:
                yield _Span(buffer, start - base, allocation.address() + start, stop - start)

    def _describe(self, positions: tuple[int, ...], buffer: Buffer, offset: int) -> str:
        launches = [self._loader.batch.launches[position] for position in positions]
        uses = ((launch.kernel, index, value) for launch in launches for index, value in enumerate(launch.inputs))
        kernel, index, pointer = [use for use in uses if isinstance(use[2], Address) and use[2].buffer == buffer][-1]
        assert isinstance(pointer, Address)
        array = kernel.input_name(index)
        names = " + ".join(launch.kernel.name for launch in launches)
        return f"fusing {names} changes byte {offset - pointer.offset} of {kernel.name}'s {array}"


def _as_written(stream: Stream, members: Sequence[Command], spans: Sequence[_Span]) -> list[Bytes]:
    """Return what some launches leave in memory, which is then as if they had not run."""
    before, counts = [span.read(stream) for span in spans], (stream.state.launched, COUNTERS.device_launches)

    def undo() -> None:
        for span, data in zip(spans, before, strict=True):
            stream.upload(span.address, data)
        stream.state.launched, COUNTERS.device_launches = counts

    try:
        for member in members:
            member.run(stream)
        wanted = [span.read(stream) for span in spans]
        undo()
    except BaseException:
        finish(undo)
        raise
    return wanted


def _first_difference(span: _Span, want: Bytes, got: Bytes, allowed: Allowances) -> int | None:
    differs = want != got
    for first, last in allowed.open_spans.get(span.buffer, ()):
        differs[max(first - span.start, 0) : max(last + 1 - span.start, 0)] = False
    for of in allowed.floats if differs.any() else ():
        both = np.repeat(_is_nan(want, of) & _is_nan(got, of), of.size)
        differs[: both.size] &= ~both
    return span.start + int(differs.argmax()) if differs.any() else None


def _is_nan(data: Bytes, of: Float) -> NDArray[np.bool_]:
    bits = data[: data.size // of.size * of.size].view(f"u{of.size}")
    magnitudes: NDArray[Any] = bits & ((1 << of.bits - 1) - 1)
    return magnitudes > _INFINITY[of.name]
