"""Runs a program launch by launch, then fused, and insists on the same bits."""

import functools
import textwrap
import warnings

import numpy as np

import kfuse
from fuzz import families, rules
from fuzz.cuda_text import cuda_text
from fuzz.llvm_text import llvm_text
from fuzz.programs import Copy, Discard, Fill, Read, Span, View, views_of
from kfuse.errors import ReplayWarning

_SPECIAL_FLOATS = (0.0, -0.0, np.inf, -np.inf, np.nan, 1e-40, 3e38)


def check(queue, program):
    """Return the reports of the fused runs."""
    assert rules.is_valid(program), "the program races, or reads what is undefined"
    plain, fused = Machine(queue, program), Machine(queue, program)
    with warnings.catch_warnings(action="ignore", category=ReplayWarning):
        plain.run(fuse=False)
        reports = fused.replay() if program.recorded else fused.run(fuse=True)
    for (what, expected), (_, actual) in zip(plain.seen, fused.seen, strict=True):
        bits = f"u{expected.itemsize}"
        differs = (expected.view(bits) != actual.view(bits)) & ((expected == expected) | (actual == actual))
        assert not differs.any(), f"{what} changes with fusion, first at {np.argwhere(differs)[0]}"
    assert_no_internal_error(*reports)
    return reports


def assert_no_internal_error(*reports):
    """A failure that the planner remembers warns only once, but is in every report."""
    faults = [each for report in reports for each in report.refusals if each.reason is kfuse.Reason.INTERNAL_ERROR]
    assert not faults, faults[0].detail


@functools.lru_cache(256)
def compiled(kernel):
    if kernel.language == "cuda":
        return kfuse.Program.from_cuda(cuda_text(kernel))[f"{kernel.family}_"]
    if kernel.language == "llvm":
        return kfuse.Program.from_llvm(llvm_text(kernel))[f"{kernel.family}_"]
    import numba
    from numba import cuda

    extents = "".join(f"n{name}, " for name in families.axes(kernel))
    body = textwrap.indent(f"{extents} = o.shape\n{families.python_text(kernel)}", " ")
    scope = {"cuda": cuda, "value": getattr(numba, kernel.dtype), "index": numba.int32}
    exec(f"def {kernel.family}_({', '.join(families.arrays(kernel))}, s, k):\n{body}", scope)
    return cuda.jit(scope[f"{kernel.family}_"])


def data(dtype, length, seed):
    chance = np.random.default_rng(seed)
    if not dtype.startswith("float"):
        return chance.integers(-1000, 1000, length).astype(dtype)
    special = chance.choice(_SPECIAL_FLOATS, length)
    return np.where(chance.random(length) < 0.01, special, 10 * chance.standard_normal(length)).astype(dtype)


def _scalar(dtype, s):
    """Floats are inexact, so that a change of rounding shows."""
    return np.dtype(dtype).type(s * 0.7 if dtype.startswith("float") else s)


def _layout(view):
    elements = view.elements()
    return [int(elements.flat[0]) - view.offset, *(stride // elements.itemsize for stride in elements.strides)]


class Machine:
    """A program's arrays, and all that the host has seen of them."""

    def __init__(self, queue, program):
        self._queue, self._program, self._state = queue, program, rules.Definedness(program.buffers)
        views = [view for run in program.runs for step in program.steps for view in views_of(run.rebind(step))]
        ends = {view.buffer: view.end for view in sorted(views, key=lambda view: view.end)}
        self._arrays = {number: self._allocate(number, length) for number, length in sorted(ends.items())}
        self.seen = []

    def _allocate(self, number, length):
        buffer = self._program.buffers[number]
        if buffer.start == "data":
            return self._queue.array(data(buffer.dtype, length, number))
        return getattr(self._queue, buffer.start)(length, buffer.dtype)

    def run(self, *, fuse):
        reports = []
        for number, run in enumerate(self._program.runs, 1):
            with self._queue.fusion(fuse) as region:
                for step in map(run.rebind, self._program.steps * run.times):
                    self._issue(step, [self._value(each) for each in self._operands(step)])
                if number == len(self._program.runs):
                    self._drop()
            reports.append(region.report)
            self._observe(run)
        return reports

    def replay(self):
        """Record the steps, with a `Param` for each operand that some run changes."""
        runs = self._program.runs
        values = [{} for _ in runs]
        with self._queue.record() as graph:
            for number, step in enumerate(self._program.steps):
                variants = zip(self._operands(step), *(self._operands(run.rebind(step)) for run in runs), strict=True)
                self._issue(step, [self._bind(f"p{number}_{i}", each, values) for i, each in enumerate(variants)])
            self._drop()
        reports = []
        for run, given in zip(runs, values, strict=True):
            graph.replay(run.times, **given)
            reports.append(graph.report)
            self._observe(run)
        return reports

    def _bind(self, name, variants, values):
        default, *others = variants
        for given, other in zip(values, others, strict=True):
            if other != default:
                given[name] = self._value(other)
        return kfuse.Param(name, self._value(default)) if len(set(variants)) > 1 else self._value(default)

    def _operands(self, step):
        if isinstance(step, Fill):
            return [step.target, _scalar(self._program.buffers[step.target.buffer].dtype, step.s)]
        if isinstance(step, Copy | Discard | Read):
            return views_of(step)
        views, scalars = [*step.sources, step.target], [_scalar(step.kernel.dtype, step.s), step.k]
        if step.kernel.language == "numba":
            return [*views, *scalars]
        return [*map(Span, views), *scalars, *step.target.shape, *(each for view in views for each in _layout(view))]

    def _value(self, operand):
        if isinstance(operand, Span):
            return operand.of(self._arrays[operand.view.buffer])
        return operand.of(self._arrays[operand.buffer]) if isinstance(operand, View) else operand

    def _issue(self, step, values):
        if isinstance(step, Read):
            self.seen.append((step, values[0].numpy()))
        elif isinstance(step, Copy | Fill | Discard):
            getattr(self._queue, type(step).__name__.lower())(*values)
        else:
            self._queue.launch(compiled(step.kernel), *families.geometry(step), *values)

    def _drop(self):
        self._arrays = {number: each for number, each in self._arrays.items() if not self._is_dropped(number)}

    def _is_dropped(self, number):
        return self._program.buffers[number].dropped

    def _observe(self, run):
        for step in self._program.steps:
            self._state.apply(run.rebind(step))
        for number, array in self._arrays.items():
            if not self._is_dropped(number):
                defined = self._state.mask(number, array.size)
                self.seen.append((f"buffer {number} after {run}", np.where(defined, array.numpy(), 0)))
