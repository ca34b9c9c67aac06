"""A program as plain data. Its `repr` is the Python that builds it."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np


def _brief(self):
    given = (each for each in dataclasses.fields(self) if getattr(self, each.name) != each.default)
    shown = (
        f"{each.name}=" * (each.default is not dataclasses.MISSING) + repr(getattr(self, each.name)) for each in given
    )
    return f"{type(self).__name__}({', '.join(shown)})"


def plain_data(cls):
    cls.__repr__ = _brief
    return dataclasses.dataclass(frozen=True, repr=False)(cls)


@plain_data
class Kernel:
    family: str
    language: str
    rank: int
    dtype: str
    source_dtype: str
    guard: str = "if"
    index: str = "int32"
    formula: str = "u + v"
    crosswise: bool = False
    """Whether neighbouring threads differ in the first axis, not the last."""


@plain_data
class Buffer:
    dtype: str
    start: str = "data"
    """Or "zeros", or "empty"."""
    dropped: bool = False


@plain_data
class View:
    buffer: int
    shape: tuple[int, ...]
    offset: int = 0
    steps: tuple[int, ...] = ()
    padding: int = 0
    transposed: bool = False

    def _frame(self):
        shape, steps = self.shape[:: -1 if self.transposed else 1], self.steps or (1,) * len(self.shape)
        frame = [(extent - 1) * abs(step) + 1 for extent, step in zip(shape, steps, strict=True)]
        frame[-1] += self.padding
        return frame, shape, steps

    @property
    def end(self):
        return self.offset + math.prod(self._frame()[0])

    def of(self, flat):
        """Return this view of a NumPy or a kfuse array."""
        frame, shape, steps = self._frame()
        view = flat[self.offset : self.end].reshape(*frame)[tuple(slice(None, None, step) for step in steps)]
        view = view[tuple(map(slice, shape))]
        return view.T if self.transposed else view

    def elements(self):
        return self.of(np.arange(self.end))


class Span(NamedTuple):
    """The dense stretch of a buffer that holds a view, which is what a plain pointer takes."""

    view: View

    def of(self, flat):
        return flat[self.view.offset : self.view.end]


@plain_data
class Launch:
    kernel: Kernel
    block: tuple[int, ...]
    target: View
    sources: tuple[View, ...]
    s: int = 1
    k: int = 0


@plain_data
class Copy:
    target: View
    source: View


@plain_data
class Fill:
    target: View
    s: int = 1


@plain_data
class Discard:
    target: View


@plain_data
class Read:
    source: View


@plain_data
class Run:
    """The steps, `times` over, in one region or one call of `replay`."""

    times: int = 1
    buffers: tuple[tuple[int, int], ...] = ()
    """Pairs of a buffer and the one that takes its place."""
    shift: int = 0
    """It is added to the offset of each view of those buffers."""
    s: int = 0
    k: int = 0
    """These two are added to each step's own."""

    def rebind(self, step):
        return dataclasses.replace(step, **{name: self._rebound(name, value) for name, value in vars(step).items()})

    def _rebound(self, name, value):
        if name == "sources":
            return tuple(self._rebound("source", each) for each in value)
        if isinstance(value, View) and (other := dict(self.buffers).get(value.buffer)) is not None:
            return dataclasses.replace(value, buffer=other, offset=value.offset + self.shift)
        return value + getattr(self, name) if name in ("s", "k") else value


@plain_data
class Program:
    buffers: tuple[Buffer, ...]
    steps: tuple[Launch | Copy | Fill | Discard | Read, ...]
    runs: tuple[Run, ...] = (Run(),)
    recorded: bool = False


def views_of(step):
    return [each for each in (*vars(step).values(), *getattr(step, "sources", ())) if isinstance(each, View)]


def as_test(program):
    """Return the text of a test file that runs one program."""
    steps = "".join(f"        {step},\n" for step in program.steps)
    return (
        "from fuzz.programs import Buffer, Copy, Discard, Fill, Kernel, Launch, Program, Read, Run, View\n"
        "from fuzz.running import check\n\n\n"
        "def test_found_program(queue):\n"
        f"    buffers = {program.buffers}\n"
        f"    steps = (\n{steps}    )\n"
        f"    check(queue, Program(buffers, steps, {program.runs}, recorded={program.recorded}))\n"
    )
