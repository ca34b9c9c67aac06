"""The footprint of a launch. Launches that differ only in their arrays and floats share one."""

from kfuse.frontends.kernel import Kernel
from kfuse.fusion.analysis.footprint import Footprint, analyze
from kfuse.fusion.analysis.grid import Grid
from kfuse.fusion.analysis.rerolling import reroll
from kfuse.fusion.analysis.striding import flatten_grid_stride_loop
from kfuse.fusion.analysis.summary import summary_of
from kfuse.fusion.analysis.tables import resolve_tables
from kfuse.fusion.analysis.unrolling import dissolve_alternative_loops
from kfuse.fusion.launch import Address, Launch
from kfuse.ir.types import Pointer
from kfuse.memos import memoized


def footprint_of(launch: Launch) -> Footprint | None:
    """Return the footprint, or None for a launch that must be taken to touch all memory."""
    if summary_of(launch.kernel).code is None:
        return None
    return _footprint(launch.kernel, Grid(launch.grid, launch.block), known_inputs(launch))


def analyze_as_written(launch: Launch) -> Footprint | None:
    """Return the footprint of a launch with its loops and threads left as they are."""
    return analyze(summary_of(launch.kernel), Grid(launch.grid, launch.block), known_inputs(launch))


def known_inputs(launch: Launch) -> tuple[int | None, ...]:
    """Return the inputs as `Evaluation` takes them, with 1 for a pointer to a buffer. The kernel must not be opaque."""
    code = summary_of(launch.kernel).code
    assert code is not None
    return tuple(
        (1 if isinstance(parameter.type, Pointer) else None) if isinstance(value, Address) else value
        for value, parameter in zip(launch.inputs, code.function.parameters, strict=True)
    )


@memoized(4096)
def _footprint(kernel: Kernel, grid: Grid, inputs: tuple[int | None, ...]) -> Footprint | None:
    footprint = analyze(summary_of(kernel), grid, inputs)
    return footprint and flatten_grid_stride_loop(dissolve_alternative_loops(resolve_tables(reroll(footprint))))
