"""What became of a region's launches."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kfuse.backends.device import Call
from kfuse.frontends.kernel import Dim3
from kfuse.fusion.refusal import Refusal
from kfuse.scheduler.history import History, Tally
from kfuse.scheduler.launcher import Compiled

_MOST_ROWS = 12
_LONGEST_LABEL = 60


@dataclass(frozen=True)
class KernelReport:
    """One kernel that ran. The last four fields are None on the CPU."""

    name: str
    members: tuple[int, ...]
    """The positions of its launches in the region."""
    member_names: tuple[str, ...]
    grid: Dim3
    block: Dim3
    llvm_ir: str | None = field(repr=False)
    ptx: str | None = field(default=None, repr=False)
    registers: int | None = None
    shared_bytes: int | None = None
    local_bytes: int | None = None

    @classmethod
    def of(cls, compiled: Compiled, call: Call, members: tuple[int, ...], names: Sequence[str]) -> KernelReport:
        own_names = tuple(names[position] for position in members)
        report = cls(compiled.executable.name, members, own_names, call.grid, call.block, compiled.llvm_ir)
        if (resources := compiled.executable.resources) is None:
            return report
        return replace(
            report,
            ptx=resources.ptx,
            registers=resources.registers,
            shared_bytes=resources.shared_bytes + call.shared_bytes,
            local_bytes=resources.local_bytes,
        )


@dataclass(frozen=True)
class Temporary:
    """Bytes that never reached memory, named by the first launch that writes them and its kernel's parameter."""

    position: int
    kernel: str
    parameter: str
    nbytes: int


@dataclass(frozen=True, eq=False)
class Submission:
    """One batch, with positions that count from its own start. Every run of a plan shares one."""

    launches: int
    kernels: tuple[KernelReport, ...] = ()
    edges: tuple[tuple[int, int], ...] = ()
    refusals: tuple[Refusal, ...] = ()
    temporaries: tuple[Temporary, ...] = ()
    dependencies: tuple[tuple[int, int], ...] = ()

    @property
    def eliminated_bytes(self) -> int:
        return sum(each.nbytes for each in self.temporaries)


class Report:
    """Covers what a region has submitted so far, or one replay of a graph. It prints as a short table."""

    def __init__(self, history: History, resident_threads: int = 0) -> None:
        self._history, self._resident_threads = history, resident_threads

    @property
    def launches(self) -> int:
        """How many commands were recorded."""
        return sum(submission.launches * tally.times for submission, tally in self._history.tallies().items())

    @property
    def kernels(self) -> list[KernelReport]:
        """Each kernel that ran, fused or not, in the order of submission."""
        return [_moved(kernel, start) for start, submission in self._history for kernel in submission.kernels]

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The dependencies between kernels that were submitted together, as indices into `kernels`."""
        edges, first = [], 0
        for _, submission in self._history:
            edges += [(first + before, first + after) for before, after in submission.edges]
            first += len(submission.kernels)
        return edges

    @property
    def refusals(self) -> list[Refusal]:
        """Why launches that share data stayed apart."""
        return [refusal for start, submission in self._history for refusal in _refusals(submission, start)]

    @property
    def eliminated_bytes(self) -> int:
        """The size of the temporaries that never reached memory."""
        return sum(submission.eliminated_bytes * tally.times for submission, tally in self._history.tallies().items())

    @property
    def reserved_bytes(self) -> int:
        """The local memory that the driver keeps for these kernels: the largest frame, for all threads that fit."""
        frames = (kernel.local_bytes or 0 for submission in self._history.tallies() for kernel in submission.kernels)
        return max(frames, default=0) * self._resident_threads

    @property
    def early_submissions(self) -> dict[str, int]:
        """What forced launches to be submitted before the region ended, and how often."""
        return dict(self._history.early_submissions)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain data that `json.dumps` takes."""
        return {
            "launches": self.launches,
            "kernels": [_plain(kernel) for kernel in self.kernels],
            "edges": [list(edge) for edge in self.edges],
            "eliminated_bytes": self.eliminated_bytes,
            "reserved_bytes": self.reserved_bytes,
            "refusals": [_plain(refusal) | {"reason": refusal.reason.name} for refusal in self.refusals],
            "early_submissions": self.early_submissions,
        }

    def to_dot(self) -> str:
        """Return the graph of kernels for Graphviz. Refusals are dashed edges."""
        kernels = self.kernels
        kernel_of = {member: index for index, kernel in enumerate(kernels) for member in kernel.members}
        lines = ["digraph kfuse {", "  node [shape=box];"]
        for index, kernel in enumerate(kernels):
            members = (f"{member}: {name}" for member, name in zip(kernel.members, kernel.member_names, strict=True))
            lines.append(f"  k{index} [label={_dot_string(chr(10).join(members))}];")
        lines += [f"  k{before} -> k{after};" for before, after in self.edges]
        for refusal in self.refusals:
            if refusal.first in kernel_of and refusal.second in kernel_of:
                style = f"style=dashed, label={refusal.reason.name}, tooltip={_dot_string(refusal.detail)}"
                lines.append(f"  k{kernel_of[refusal.first]} -> k{kernel_of[refusal.second]} [{style}];")
        return "\n".join([*lines, "}"]) + "\n"

    def __str__(self) -> str:
        history, tallies = self._history, self._history.tallies()
        if not self.launches:
            return "0 launches: nothing has been submitted through this region's queue"
        kernels = sum(len(submission.kernels) * tally.times for submission, tally in tallies.items())
        lines = [f"{_count(self.launches, 'launch', 'es')} -> {_count(kernels, 'kernel')}"]
        if self.eliminated_bytes:
            lines[0] += f", {_size(self.eliminated_bytes)} of temporaries eliminated"
        if history.why_unfused:
            lines[0] += f" ({history.why_unfused})"
        lines += _table([("launches", "kernels", "grid", "block", "registers", "local"), *_kernel_rows(tallies)])
        if self.reserved_bytes:
            lines.append(f"  the driver reserves {_size(self.reserved_bytes)} of local memory")
        lines += _shortened([f"  not fused: {refusal}" for refusal in _distinct_refusals(tallies)])
        lines += [f"  submitted early by {cause}: {_count(n, 'time')}" for cause, n in self.early_submissions.items()]
        return "\n".join(lines)

    __repr__ = __str__


def _moved(kernel: KernelReport, start: int) -> KernelReport:
    return replace(kernel, members=tuple(start + member for member in kernel.members))


def _refusals(submission: Submission, start: int) -> list[Refusal]:
    return [replace(each, first=start + each.first, second=start + each.second) for each in submission.refusals]


def _plain(record: KernelReport | Refusal) -> dict[str, Any]:
    return {
        key: list(value) if isinstance(value, tuple) else value for key, value in dataclasses.asdict(record).items()
    }


def _kernel_rows(tallies: dict[Submission, Tally]) -> list[tuple[str, ...]]:
    """Return a row for the first of each set of kernels that look alike."""
    alike: dict[object, tuple[KernelReport, int]] = {}
    for submission, (start, times) in tallies.items():
        for kernel in submission.kernels:
            look = kernel.member_names, kernel.grid, kernel.block
            first, count = alike.get(look) or (_moved(kernel, start), 0)
            alike[look] = first, count + times
    return [
        (
            _positions(first.members) + (f" and {count - 1} alike" if count > 1 else ""),
            _clipped(" + ".join(first.member_names)),
            *("x".join(map(str, shape)).removesuffix("x1").removesuffix("x1") for shape in (first.grid, first.block)),
            *("-" if figure is None else str(figure) for figure in (first.registers, first.local_bytes)),
        )
        for first, count in alike.values()
    ]


def _table(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return _shortened(["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows])


def _distinct_refusals(tallies: dict[Submission, Tally]) -> list[Refusal]:
    firsts: dict[str, Refusal] = {}
    for submission, (start, _) in tallies.items():
        for refusal in _refusals(submission, start):
            firsts.setdefault(refusal.detail, refusal)
    return sorted(firsts.values(), key=lambda refusal: refusal.second)


def _shortened(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_ROWS else [*lines[:_MOST_ROWS], f"  ... and {len(lines) - _MOST_ROWS} more"]


def _positions(members: tuple[int, ...]) -> str:
    runs = ([m for _, m in run] for _, run in itertools.groupby(enumerate(members), key=lambda pair: pair[1] - pair[0]))
    return _clipped(",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs))


def _clipped(text: str) -> str:
    return text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."


def _count(number: int, noun: str, ending: str = "s") -> str:
    return f"{number} {noun}{ending * (number != 1)}"


def _size(nbytes: int) -> str:
    power = min((nbytes.bit_length() - 1) // 10, 3)
    return f"{nbytes / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{nbytes} bytes"


def _dot_string(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'
