"""A report as a few lines of text."""

from collections.abc import Iterator

from kfuse.fusion.refusal import Refusal
from kfuse.report.records import KernelReport, step_of
from kfuse.report.summary import Summary
from kfuse.report.wording import clipped, counted, extents, microseconds, printable, ranges, size

_MOST_ROWS, _MOST_TIMED = 12, 5
_HEADINGS = ("launches", "kernels", "grid", "block", "registers", "local")


def write_table(summary: Summary) -> str:
    if not summary.launches:
        return summary.headline
    lines = _shortened(_aligned([_HEADINGS, *_kernel_rows(summary)]))
    if summary.scratch_bytes:
        lines.append(f"time loops borrow {size(summary.scratch_bytes)} for second copies")
    if summary.reserved_bytes:
        lines.append(f"the driver reserves {size(summary.reserved_bytes)} of local memory")
    lines += _shortened(list(dict.fromkeys(_times(summary))))
    lines += _shortened([f"not fused: {printable(str(refusal))}" for refusal in _distinct_refusals(summary)])
    lines += [f"submitted early by {cause}: {counted(n, 'time')}" for cause, n in summary.early_submissions.items()]
    return "\n  ".join([summary.headline, *lines])


def time_lines(summary: Summary) -> list[str]:
    """Say where the GPU's time went."""
    largest = sorted(summary.seconds.items(), key=lambda pair: -pair[1])[:_MOST_TIMED]
    return [
        f"{summary.shares[name]:.0%} of the GPU's time, about {took:.3g} s: {clipped(name)}" for name, took in largest
    ]


def _kernel_rows(summary: Summary) -> list[tuple[str, ...]]:
    """Return a row for the first of each set of kernels that look alike."""
    alike: dict[object, tuple[KernelReport, int]] = {}
    for submission, (start, times) in summary.tallies.items():
        for kernel in submission.kernels_from(start):
            look = kernel.member_names, kernel.grid, kernel.block
            first, count = alike.get(look, (kernel, 0))
            alike[look] = first, count + times
    return [
        (
            ranges(first.members) + (f" and {count - 1} alike" if count > 1 else ""),
            clipped(_members(first)),
            extents(first.grid),
            extents(first.block),
            *("-" if figure is None else str(figure) for figure in (first.registers, first.local_bytes)),
        )
        for first, count in alike.values()
    ]


def _members(kernel: KernelReport) -> str:
    names = " + ".join(step_of(kernel))
    return f"{kernel.steps} steps of {names}" if kernel.steps > 1 else names


def _times(summary: Summary) -> Iterator[str]:
    for kernel in (kernel for submission in summary.tallies for kernel in submission.kernels):
        if kernel.seconds is not None and kernel.unfused_seconds is not None:
            times = microseconds(kernel.seconds), microseconds(kernel.unfused_seconds)
            yield "measured: {} takes {}, against {} as written".format(clipped(kernel.name), *times)


def _distinct_refusals(summary: Summary) -> list[Refusal]:
    firsts: dict[str, Refusal] = {}
    for submission, (start, _) in summary.tallies.items():
        for refusal in submission.refusals_from(start):
            firsts.setdefault(refusal.detail, refusal)
    return sorted(firsts.values(), key=lambda refusal: refusal.second)


def _aligned(rows: list[tuple[str, ...]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _shortened(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _MOST_ROWS else [*lines[:_MOST_ROWS], f"... and {len(lines) - _MOST_ROWS} more"]
