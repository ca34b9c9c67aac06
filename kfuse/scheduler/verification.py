"""`KFUSE_VERIFY`: runs each fused kernel beside its members, from the same memory, and compares what they write."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kfuse.backends.device import Bytes, Call, Stream
from kfuse.counters import COUNTERS
from kfuse.errors import VerificationError
from kfuse.fusion.allowances import Allowances, allowances_for
from kfuse.fusion.isl import sets
from kfuse.fusion.launch import Address, Buffer
from kfuse.ir.types import BF16, Float
from kfuse.scheduler.commands import Command
from kfuse.scheduler.memory import Allocation
from kfuse.scheduler.prepared import ReadyPlan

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


class VerifiedPlan(ReadyPlan):
    @classmethod
    def of(cls, plan: ReadyPlan) -> VerifiedPlan:
        return cls(*(getattr(plan, each.name) for each in fields(plan)))

    def run(
        self,
        stream: Stream,
        commands: Sequence[Command],
        start: int,
        allocations: list[Allocation],
        bases: Sequence[int],
    ) -> None:
        """Leave what the plan would have left, and only then raise."""
        kernels, differences = iter(self.submission.kernels), []
        for segment in self.segments:
            packed = segment.chain.split(segment.arguments(commands, start, allocations, bases))
            for call, arguments, kernel in zip(segment.chain.calls, packed, kernels, strict=False):
                members = {position: commands[start + position] for position in kernel.members}
                differences += self._compare(stream, call, arguments, members, allocations, bases)
        if differences:
            advice = (
                "either a kernel has a data race or reads what nobody wrote, or kfuse has a fault: please report it"
            )
            raise VerificationError(f"{differences[0]}; {advice}")

    def _compare(
        self,
        stream: Stream,
        call: Call,
        arguments: bytes,
        members: dict[int, Command],
        allocations: Sequence[Allocation],
        bases: Sequence[int],
    ) -> list[str]:
        first = next(iter(members.values()))[0]
        chain = first.launcher.device.chain([call])
        with sets.LOCK:
            is_fused = call.executable is not first.call.executable
            allowed = allowances_for(self.batch, tuple(members)) if is_fused else None
        if allowed is None:
            stream.run(chain, arguments)
            return []
        spans = list(_spans(allowed, allocations, bases))
        before = [each.read(stream) for each in spans]
        for shape, _, _, values in members.values():
            shape.run(stream, values)
        COUNTERS.device_launches -= len(members)  # as many kernels are counted as the report shows
        wanted = [each.read(stream) for each in spans]
        for span, data in zip(spans, before, strict=True):
            stream.upload(span.address, data)
        stream.run(chain, arguments)
        found = (
            (each, _first_difference(each, want, each.read(stream), allowed))
            for each, want in zip(spans, wanted, strict=True)
        )
        return [self._describe(tuple(members), each.buffer, offset) for each, offset in found if offset is not None]

    def _describe(self, positions: tuple[int, ...], buffer: Buffer, offset: int) -> str:
        launches = [self.batch.launches[position] for position in positions]
        uses = ((launch.kernel, index, value) for launch in launches for index, value in enumerate(launch.inputs))
        kernel, index, pointer = [use for use in uses if isinstance(use[2], Address) and use[2].buffer == buffer][-1]
        assert isinstance(pointer, Address)
        array = kernel.input_name(index)
        names = " + ".join(launch.kernel.name for launch in launches)
        return f"fusing {names} changes byte {offset - pointer.offset} of {kernel.name}'s {array}"


def _spans(allowed: Allowances, allocations: Sequence[Allocation], bases: Sequence[int]) -> Iterator[_Span]:
    for buffer, (first, last) in allowed.written.items():
        allocation, base = allocations[buffer.number], bases[buffer.number]
        start, stop = max(base + first, 0) & -8, min(base + last + 1, allocation.nbytes)  # floats stay whole
        if start < stop:
            yield _Span(buffer, start - base, allocation.address() + start, stop - start)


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
