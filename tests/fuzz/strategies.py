"""Draws valid programs. In every choice the simplest comes first, since that is where shrinking leads."""

import dataclasses
import math
import random

from hypothesis import strategies as st

from fuzz import rules
from fuzz.families import DTYPES, FAMILIES, FORMULAS, GUARDS
from fuzz.programs import Buffer, Copy, Discard, Fill, Kernel, Launch, Program, Read, Run, View

LANGUAGES = ("cuda", "llvm", "numba")
MOST_LAUNCHES = 12
_EXTENTS = {
    1: [(8, 1, 2, 5, 31, 64, 100, 129, 256, 515, 1024, 1031, 4100)],
    2: [(2, 1, 3, 8, 17, 33), (8, 1, 3, 16, 33, 64, 70, 132)],
    3: [(2, 1, 3, 5), (2, 1, 4, 9), (8, 1, 5, 32, 37)],
}
_BLOCKS = {1: [(32,), (128,), (64,), (7,), (96,)], 2: [(8, 4), (32, 4), (3, 5), (64, 1)], 3: [(8, 2, 2), (32, 1, 3)]}
_COMMON = ("map", "map", "unary", "update")
_OTHER_FAMILIES = 7


class Palette:
    """The few kernels that a round of programs shares, since compiling one takes longer than running a program."""

    def __init__(self, seed):
        self._seed, chance = seed, random.Random(seed)
        self.rank = (1, 2, 1, 3, 2, 1, 1, 2)[seed % 8]  # planning takes longer with each axis
        self.dtype = chance.choice(DTYPES[:2] * 2 + DTYPES)
        self.other_dtype = chance.choice([each for each in DTYPES if each != self.dtype])
        others = [name for name, each in FAMILIES.items() if self.dtype in each.dtypes and name not in _COMMON]
        self.families = [*_COMMON, *chance.sample(others, _OTHER_FAMILIES)]

    def kernel(self, family, rank, dtype, source_dtype):
        chance = random.Random(f"{self._seed} {family} {rank} {dtype}")
        language, guard = chance.choice(LANGUAGES), chance.choice(("if", *GUARDS))
        index = "int32" if language == "numba" else chance.choice(("int32", "int32", "int64", "uint32"))
        formula, crosswise = chance.choice(FORMULAS), rank > 1 and chance.random() < 0.25
        return Kernel(family, language, rank, dtype, source_dtype, guard, index, formula, crosswise)


@st.composite
def programs(draw, palette):
    return _Builder(draw, palette).program()


@st.composite
def _together(draw, make):
    """Mark the choices that `make` draws as a unit, which shrinking can delete."""
    draw(st.none())
    return make()


class _Builder:
    def __init__(self, draw, palette):
        self._draw, self._palette = draw, palette
        self._shape = tuple(map(self._pick, _EXTENTS[palette.rank]))
        self._buffers = [Buffer(palette.dtype), Buffer(palette.dtype)]
        self._buffers += [self._buffer(each) for each in (palette.dtype, palette.dtype, palette.other_dtype)]
        self._homes = [self._view(number, self._shape, plain=self._usually()) for number in range(len(self._buffers))]
        self._state, self._steps, self._latest = rules.Definedness(self._buffers), [], self._homes[0]

    def _pick(self, choices):
        return choices[self._draw(st.integers(0, len(choices) - 1))]

    def _usually(self, odds=4):
        return self._pick([True] * odds + [False])

    def _buffer(self, dtype):
        return Buffer(dtype, self._pick(("data", "empty", "empty", "zeros")), dropped=self._pick((False, True)))

    def program(self):
        recorded = not self._usually()
        while self._draw(_together(lambda: self._grow(may_read=not recorded))):
            pass
        program = Program(tuple(self._buffers), tuple(self._steps), recorded=recorded)
        for _ in range(self._pick((1, 2) if recorded else (0,) * 7 + (1,))):
            longer = dataclasses.replace(program, runs=(*program.runs, self._run()))
            program = longer if rules.is_valid(longer) else program
        return program

    def _grow(self, *, may_read):
        """Add a command, or return False at the program's end."""
        count = sum(not isinstance(each, Discard | Read) for each in self._steps)
        goes_on = self._pick((False, True, True))  # drawn even if unused, so that all commands are laid out alike
        if count >= MOST_LAUNCHES or (count >= 2 and not goes_on):
            return False
        self._command(has_room_to_fill=count + 1 < MOST_LAUNCHES)
        if not self._usually(5):
            self._add(Discard(self._operand(self._pick(range(1, len(self._buffers))), self._shape)))
        if may_read and not self._usually(15) and self._state.holds(self._latest):
            self._add(Read(self._latest))
        return True

    def _run(self):
        kept = [number for number, each in enumerate(self._buffers[:-1]) if not each.dropped]
        one, other = self._pick(kept), self._pick(kept)
        buffers = self._pick(((), ((one, other),), ((one, other), (other, one))))
        shift = self._pick((0, 0, 1, 4)) if buffers else 0
        return Run(self._pick((1, 1, 2, 3)), buffers, shift, self._pick((0, 1)), self._pick((0, 0, 0, 1)))

    def _add(self, step):
        self._steps.append(step)
        self._state.apply(step)
        if not isinstance(step, Discard | Read):
            self._latest = step.target

    def _view(self, buffer, shape, *, plain):
        if plain:
            return View(buffer, shape)
        steps = () if self._usually(1) else tuple(self._pick((1, -1, -1, 2, -2)) for _ in shape)
        offset = self._pick((0, 1, 2, 3, 4, shape[-1], math.prod(shape) // 2, math.prod(shape)))
        if len(shape) == 1:
            return View(buffer, shape, offset, steps)
        return View(buffer, shape, offset, steps, self._pick((0, 0, 1, 4)), transposed=not self._usually())

    def _operand(self, buffer, shape):
        """Launches fuse where they see a buffer alike, so most take its home view."""
        home = self._homes[buffer]
        if not self._usually(6):
            return self._view(buffer, shape, plain=False)
        return dataclasses.replace(home, shape=shape) if len(shape) == len(home.shape) else View(buffer, shape)

    def _source(self, shape):
        """Return a view that holds values, most often of what was written last."""
        buffer = self._latest.buffer if self._usually(2) else self._pick(range(len(self._buffers)))
        view = self._operand(buffer, shape)
        return view if self._state.holds(view) else self._operand(0, shape)  # buffer 0 is never discarded

    def _dtype(self, view):
        return self._buffers[view.buffer].dtype

    def _command(self, *, has_room_to_fill):
        palette, name = self._palette, self._pick([*self._palette.families, "copy", "fill"])
        smaller = (*self._shape[:-1], max(1, self._shape[-1] - 3))
        flat = (math.prod(self._shape),) if name in ("map", "copy", "fill") else self._shape
        shape = self._pick([self._shape] * 10 + [smaller, flat])
        target = self._operand(self._pick((1, 2, 3, 2, 3, 0)), shape)
        source = self._source(shape)
        if name == "fill":
            return self._add(Fill(target, self._pick((1, 0, 3))))
        if self._dtype(source) != palette.dtype:
            name = "convert"
        elif name == "convert":
            target = self._operand(len(self._buffers) - 1, shape)
        elif name == "copy":
            return self._add(Copy(target, source))
        sources = [source, *(self._source(shape) for _ in FAMILIES[name].sources[1:])]
        sources = tuple(each if self._dtype(each) == self._dtype(source) else View(0, shape) for each in sources)
        kernel = palette.kernel(name, len(shape), self._dtype(target), self._dtype(source))
        block, s, k = self._pick(_BLOCKS[len(shape)]), self._pick((1, 2, 3, 7)), self._pick((0, 1, 1, 2, 5))
        launch = Launch(kernel, block, target, sources, s, k)
        if rules.races(launch):
            free = next(each for each in (2, 3, 1) if all(each != view.buffer for view in sources))
            launch = dataclasses.replace(launch, target=self._operand(free, shape))
        if not self._state.allows(launch):
            self._add(Fill(launch.target))
            if not has_room_to_fill:
                return None
        return self._add(launch)
