"""`KFUSE_VERIFY`: runs each fused kernel beside its members, from the same memory, and compares what they write."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfuse.backends.device import Bytes, Stream
from kfuse.counters import COUNTERS
from kfuse.errors import VerificationError
from kfuse.fusion.allowances import Allowances, Span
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


class Verifier:
    """Knows what to compare of each step of a plan, which goes by its positions."""

    def __init__(self, loader: Loader) -> None:
        self._batch, groups = loader.batch, [step.positions for step in loader.plan.steps if step.rivals]
        allowed = client.ask(work.allowances, loader.key.to_request(loader.device).job, groups) if groups else []
        self._allowances = {group: each for group, each in zip(groups, allowed, strict=True) if each}

    def written(self, positions: tuple[int, ...]) -> dict[Buffer, Span]:
        """Return the span that a step may write in each buffer, or nothing if it cannot be compared."""
        return self._allowances[positions].written if positions in self._allowances else {}

    def difference(
        self, positions: tuple[int, ...], buffer: Buffer, start: int, want: Bytes, got: Bytes
    ) -> VerificationError | None:
        if (offset := _first_difference(buffer, start, want, got, self._allowances[positions])) is None:
            return None
        launches = [self._batch.launches[position] for position in positions]
        uses = ((launch.kernel, index, value) for launch in launches for index, value in enumerate(launch.inputs))
        kernel, index, pointer = [use for use in uses if isinstance(use[2], Address) and use[2].buffer == buffer][-1]
        assert isinstance(pointer, Address)
        names = " + ".join(launch.kernel.name for launch in launches)
        return VerificationError(
            f"fusing {names} changes byte {offset - pointer.offset} of {kernel.name}'s {kernel.input_name(index)}; "
            "either a kernel has a data race or reads what nobody wrote, or kfuse has a fault: please report it"
        )


class VerifiedPlan:
    """The `Runnable` that leaves what a plan would have left, and only then raises."""

    def __init__(self, loader: Loader) -> None:
        self._loader, self._loaded = loader, LoadedPlan(loader, (0,) * len(loader.plan.steps), step_by_step=True)
        self.submission, self.borrow_scratch = self._loaded.submission, self._loaded.borrow_scratch
        self._segments = [Segment(each.kernels, (), loader) for each in self._loaded.segments]
        self._segments[-1].returns_scratch = True
        self._verifier = Verifier(loader)

    def run(self, stream: Stream, commands: Sequence[Command], tape: bytes, done: int = 0) -> None:
        if self.submission.scratch_bytes and not done and not self.borrow_scratch(stream, commands):
            raise AllocationError("out of memory: KFUSE_VERIFY has no room for the second copies of a time loop")
        differences = []
        for segment, (positions, *_) in zip(self._segments, self._loader.plan.steps, strict=True):
            done, begun = max(done - len(segment.kernels), 0), done
            if begun >= len(segment.kernels):
                continue
            if begun or not (written := self._verifier.written(positions)):
                segment.run(stream, commands, tape, begun)
                continue
            spans = list(self._spans(written, commands))
            wanted = _as_written(stream, [commands[position] for position in positions], spans)
            segment.run(stream, commands, tape)
            for span, want in zip(spans, wanted, strict=True):
                got = span.read(stream)
                differences.append(self._verifier.difference(positions, span.buffer, span.start, want, got))
        if error := next(filter(None, differences), None):
            raise error

    def _spans(self, written: dict[Buffer, Span], commands: Sequence[Command]) -> Iterator[_Span]:
        for buffer, (first, last) in written.items():
            use = self._loader.layout.first_uses[buffer.number]
            config, record, _ = commands[use.position]
            place = use.allocation_in(commands).locate(config.signature.read_offsets(record)[use.slot])
            allocation, base = place.allocation, place.offset - use.offset
            start, stop = max(base + first, 0) & -8, min(base + last + 1, allocation.state.size)  # floats stay whole
            if start < stop:
                yield _Span(buffer, start - base, allocation.address() + start, stop - start)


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


def _first_difference(buffer: Buffer, start: int, want: Bytes, got: Bytes, allowed: Allowances) -> int | None:
    differs = want != got
    for first, last in allowed.open_spans.get(buffer, ()):
        differs[max(first - start, 0) : max(last + 1 - start, 0)] = False
    for of in allowed.floats if differs.any() else ():
        both = np.repeat(_is_nan(want, of) & _is_nan(got, of), of.size)
        differs[: both.size] &= ~both
    return start + int(differs.argmax()) if differs.any() else None


def _is_nan(data: Bytes, of: Float) -> NDArray[np.bool_]:
    bits = data[: data.size // of.size * of.size].view(f"u{of.size}")
    magnitudes: NDArray[Any] = bits & ((1 << of.bits - 1) - 1)
    return magnitudes > _INFINITY[of.name]
