"""Time loops of array expressions, in which each operation is a launch that writes a new array.

Tiles are forced, so that only legality can refuse them. The values are integers, which keep every wrong bit.
"""

import contextlib
import itertools
import random
from typing import NamedTuple

import numpy as np
import pytest

from fuzz.running_loops import forcing, is_tiled
from fuzz.time_loops import Tiles
from harness import cuda, gpu_fixture

pytestmark = pytest.mark.filterwarnings("error::kfuse.errors.InternalErrorWarning")

SHAPES = {1: (700,), 2: (37, 90), 3: (19, 18, 21)}
STEPS, BLOCK = 8, 128
C_TYPES = {"u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned", "u8": "unsigned long long"}
FORMULAS = {1: "MIX(a) + s", 2: "3 * MIX(a) + MIX(b) + s", 3: "5 * MIX(a) + 3 * MIX(b) - MIX(c) + s"}
MIX = "#define MIX(a) (a ^ 1u * a >> (8 * sizeof a - 3))"  # it needs the top bits, so that no load is narrowed

device = gpu_fixture()


class View(NamedTuple):
    """Some elements of a flat array, which dies with its last view."""

    array: object
    places: np.ndarray

    @property
    def shape(self):
        return self.places.shape

    def __getitem__(self, key):
        return View(self.array, self.places[key])


def kernel_for(formula, types, rank):
    """As in CuPy, the threads are numbered in one row. The last type is the result's."""
    names, axes = [*"abc"[: len(types) - 1], "out"], range(rank)
    parameters = "".join(
        f"{C_TYPES[of]}* {name}_, {''.join(f'int {name}{k}, ' for k in axes)}"
        for name, of in zip(names, types, strict=True)
    )
    sites = "".join(f"int x{k} = rest % n{k}; rest /= n{k}; " for k in reversed(axes[1:]))
    elements = "".join(f"auto& {name} = {name}_[{' + '.join(f'x{k} * {name}{k}' for k in axes)}]; " for name in names)
    return cuda(f"""{MIX}
    KERNEL operate({parameters}{"".join(f"unsigned n{k}, " for k in axes)}unsigned s, int n) {{
        ID; if (i >= n) return;
        unsigned rest = i; {sites} int x0 = rest;
        {elements} out = {formula};
    }}""")["operate"]


class Library:
    """As much of an array library as these loops need."""

    def __init__(self, queue):
        self.queue, self._random = queue, np.random.default_rng(0)

    def given(self, shape, of="u4"):
        data = self._random.integers(0, np.iinfo(of).max, np.prod(shape), of)
        return View(self.queue.array(data), np.arange(data.size).reshape(shape))

    def empty(self, shape, of="u4"):
        places = np.arange(np.prod(shape)).reshape(shape)
        return View(self.queue.empty(places.size, of), places)

    def __call__(self, *operands, out=None, of="u4", s=1, formula=None):
        out = out or self.empty(np.broadcast_shapes(*(each.shape for each in operands)), of)
        views, arguments, size = (*operands, out), [], out.places.size
        for view in views:
            places = np.broadcast_to(view.places, out.shape)
            arguments += view.array[int(places.flat[0]) :], *(each // places.itemsize for each in places.strides)
        types = tuple(f"u{view.array.dtype.itemsize}" for view in views)
        kernel = kernel_for(formula or FORMULAS[len(operands)], types, len(out.shape))
        self.queue.launch(kernel, -(-size // BLOCK), BLOCK, *arguments, *out.shape, s, size)
        return out

    def roll(self, view, shift, axis):
        out, before, cut = self.empty(view.shape, view.array.dtype), (slice(None),) * axis, shift % view.shape[axis]
        self(view[*before, :-cut], out=out[*before, cut:], formula="a")
        self(view[*before, -cut:], out=out[*before, :cut], formula="a")
        return out

    def cross(self, view, **settings):
        """Return the inner sites' new values, from a neighbour on each side."""
        rank = len(view.shape)
        total = self(inner(view), **settings)
        for axis in range(rank):
            sides = (inner(view, [step * (k == axis) for k in range(rank)]) for step in (-1, 1))
            total = self(total, self(*sides, **settings), **settings)
        return total


def inner(view, shift=(), margin=1):
    pairs = itertools.zip_longest(view.shape, shift, fillvalue=0)
    return view[tuple(slice(margin + step, extent - margin + step) for extent, step in pairs)]


def outcome(queue, program, tiles=None, replays=0):
    """Return "tiled", or why not. `program(xp)` makes arrays, yields, launches, and yields those to compare."""
    results = []
    with forcing(tiles or Tiles(depth=4)):
        for fuse in (False, True):
            with contextlib.closing(program(Library(queue))) as parts:
                next(parts)
                with (queue.record if replays else queue.fusion)(fuse) as region:
                    kept = next(parts)
                if replays:
                    graph = region
                    with queue.fusion(fuse) as region:
                        graph.replay(replays)
                results.append([each.array.numpy().tobytes() for each in kept])
    assert [k for k, (plain, fused) in enumerate(zip(*results, strict=True)) if plain != fused] == []
    details = (refusal.detail.partition("; the loop is not tiled: ")[2] for refusal in region.report.refusals)
    return "tiled" if is_tiled(region.report) else next(filter(None, details), "no loop")


def looping(step, rank=2, steps=STEPS):
    """`step(xp, u, t)` updates `u`, and may return arrays that the program then keeps."""

    def program(xp):
        u = xp.given(SHAPES[rank])
        yield
        yield [u, *(each for t in range(steps) for each in step(xp, u, t) or ())]

    return program


def relax(xp, u, t):
    xp(inner(u), xp.cross(u), out=inner(u), s=t)


@pytest.mark.parametrize(("rank", "planes"), [(1, 0), (2, 0), (3, 0), (3, 14)])
def test_an_update_in_place_through_temporaries(queue, rank, planes):
    assert outcome(queue, looping(relax, rank, 4), Tiles(2, planes, narrowing=2, overlap=6)) == "tiled"


def test_two_arrays_in_turn(queue):
    def program(xp):
        u, new = xp.given(SHAPES[2]), xp.given(SHAPES[2])
        yield
        for _ in range(STEPS):
            xp(xp.cross(u), out=inner(new))
            u, new = new, u
        yield u, new

    assert outcome(queue, program) == "tiled"


def test_a_flux_that_is_read_at_two_shifts(queue):
    def step(xp, u, t):
        flux = xp(u[:, 1:], u[:, :-1])
        xp(u[:, 1:-1], xp(flux[:, 1:], flux[:, :-1]), out=u[:, 1:-1])

    assert outcome(queue, looping(step)) == "tiled"


def test_temporaries_of_other_types_that_are_updated_in_place(queue):
    def step(xp, u, t):
        wide = xp(xp(u[2:], of="u1"), u[:-2], of="u8")
        xp(wide, xp(u[1:-1], of="u2"), out=wide)
        xp(wide, out=u[1:-1])

    assert outcome(queue, looping(step, 1)) == "tiled"


@pytest.mark.parametrize("rank", [1, 2])
def test_periodic_shifts_by_two_copies(queue, rank):
    def step(xp, u, t):
        xp(xp.roll(u, 1, 0), xp.roll(u, -1, rank - 1), out=u)

    assert outcome(queue, looping(step, rank)) == "tiled"


def test_temporaries_on_the_edges(queue):
    def step(xp, u, t):
        xp(xp(inner(u, (1, 0)), inner(u, (0, -1))), out=inner(u))
        xp(xp(u[1:2], u[2:3]), out=u[:1])
        xp(xp(u[:, -2:-1]), out=u[:, -1:])

    assert outcome(queue, looping(step)) == "tiled"


def keeping(steps):
    def step(xp, u, t):
        total = xp(u[2:], u[:-2])
        xp(u[1:-1], xp(total), out=u[1:-1])
        return [total] * (t in steps)

    return looping(step, 1, 12)


def test_the_last_steps_temporary_is_stored_if_it_is_kept(queue):
    assert outcome(queue, keeping({11})) == "tiled"


@pytest.mark.parametrize("steps", [[0], [5], [10], [3, 7, 11], range(12)], ids=str)
def test_temporaries_that_some_steps_keep(queue, steps):
    outcome(queue, keeping(steps))


@pytest.mark.parametrize(("read", "wanted"), [(STEPS - 2, "is kept"), (STEPS - 1, "tiled")])
def test_a_temporary_that_is_read_after_the_loop_and_then_dropped(queue, read, wanted):
    def program(xp):
        u, totals = xp.given(SHAPES[1]), []
        yield
        for _ in range(STEPS):
            totals.append(xp(u[2:], u[:-2]))
            xp(totals[-1], out=u[1:-1])
        later = xp(totals[read][::-1])
        totals.clear()
        yield u, later

    assert outcome(queue, program).endswith(wanted)


@pytest.mark.parametrize(("part", "wanted"), [(slice(None), "tiled"), (slice(-1), "is kept")])
def test_temporaries_that_are_discarded(queue, part, wanted):
    def program(xp):
        u, totals = xp.given(SHAPES[1]), [xp.given((698,)) for _ in range(STEPS)]
        yield
        for total in totals:
            xp(xp(u[2:], u[:-2], out=total), out=u[1:-1])
            queue.discard(total.array[part])
        yield u, *(View(each.array[-1:], None) for each in totals if part.stop)

    assert outcome(queue, program).endswith(wanted)


@pytest.mark.parametrize("written", [slice(1, None), slice(None, None, 2), None], ids=["but one", "half", "none"])
def test_older_arrays_that_are_read_and_dropped_one_by_one(queue, written):
    """What a step does not write of its array differs from step to step."""

    def program(xp):
        u, older = xp.given(SHAPES[1]), [xp.given((698,)) for _ in range(STEPS)]
        yield
        while older:
            if written:
                xp(u[2:][written], out=older[-1][written])
            xp(xp(u[:-2], older.pop()), out=u[1:-1])
        yield [u]

    assert outcome(queue, program) != "tiled"


def test_a_step_that_hands_a_new_array_to_the_next(queue):
    def program(xp):
        u, last = xp.given(SHAPES[1]), xp.given((698,))
        yield
        for _ in range(STEPS):
            last = xp(last, u[2:])
            xp(xp(last, u[:-2]), out=u[1:-1])
        yield u, last

    assert outcome(queue, program) == "tiled"


def renewing(step, rank=1, kept=(), steps=12):
    """`step(xp, u, t)` returns the next `u`. The program keeps those of some steps, and the first is step -1."""

    def program(xp):
        u, others = xp.given(SHAPES[rank]), []
        yield
        for t in range(steps):
            others += [u] * (t - 1 in kept)
            u = step(xp, u, t)
        yield u, *others

    return program


def rolled(xp, u, t):
    return xp(u, xp.roll(u, 1, 0), xp.roll(u, -1, len(u.shape) - 1), s=t)


@pytest.mark.parametrize(("rank", "steps"), [(1, 12), (1, 13), (2, 11)])
def test_a_new_array_at_every_step(queue, rank, steps):
    assert outcome(queue, renewing(rolled, rank, steps=steps)) == "tiled"


def test_a_copy_that_becomes_the_next_array(queue):
    def step(xp, u, t):
        xp(u[2:], u[:-2], out=(new := xp(u, formula="a"))[1:-1])
        return new

    assert outcome(queue, renewing(step)) == "tiled"


@pytest.mark.parametrize("kept", [{-1}, {0}, {1}, {6}, {9}, {10}], ids=str)
def test_new_arrays_that_some_steps_keep(queue, kept):
    outcome(queue, renewing(rolled, kept=kept))


@pytest.mark.parametrize(("read", "wanted"), [(0, "use whole"), (699, "use whole"), (700, "tiled")])
def test_a_first_array_that_is_smaller_than_the_later_ones(queue, read, wanted):
    """The first step reads only a part of it, or none."""

    def program(xp):
        seed = xp.given((max(read, 1),))
        yield
        u = View(xp(seed).array, np.arange(700))
        xp(seed, out=seed)
        for t in range(12):
            start = xp(u, s=t, formula=f"s || i < {read} ? MIX(a) : i")
            u = xp(start)
            xp(start[2:], start[:-2], out=u[1:-1])
        del start
        yield [u]

    assert outcome(queue, program).endswith(wanted)


def test_a_new_array_that_the_next_step_updates(queue):
    def step(xp, u, t):
        xp(u[1:2], out=u[:1], s=t)
        return rolled(xp, u, t)

    outcome(queue, renewing(step))


def test_older_arrays_of_which_each_step_writes_a_part(queue):
    def program(xp):
        u, *older = (xp.given(SHAPES[1]) for _ in range(13))
        yield
        while older:
            xp(xp(u[2:], u[:-2]), out=older[-1][1:-1])
            u = older.pop()
        yield [u]

    assert outcome(queue, program) != "tiled"


def test_a_temporary_that_is_read_backwards(queue):
    def step(xp, u, t):
        total = xp(u[2:], u[:-2])
        xp(total, total[::-1], out=u[1:-1])

    assert outcome(queue, looping(step, 1)) != "tiled"


@pytest.mark.parametrize("launches", [1, 2])
def test_a_batch_that_starts_and_ends_within_a_step(queue, launches):
    def program(xp):
        u, held = xp.given(SHAPES[1]), []

        def steps():
            while True:
                held[:] = [xp(u[2:], u[:-2])]
                yield
                held.append(xp(held[0], u[1:-1]))
                yield
                xp(*held, out=u[1:-1])
                yield

        each_launch = steps()
        list(itertools.islice(each_launch, launches))
        yield
        list(itertools.islice(each_launch, 3 * STEPS))
        yield u, *held

    assert outcome(queue, program) == "tiled"


@pytest.mark.parametrize(("steps", "replays"), [(1, 9), (STEPS, 2)])
def test_a_recorded_graph(queue, steps, replays):
    outcome(queue, looping(relax, 1, steps), replays=replays)


def with_a_series(use, length=64):
    """`use(xp, total, series, t)` returns the inner sites' new values."""

    def program(xp):
        u, series = xp.given(SHAPES[1]), xp.given((length,))
        yield
        for t in range(STEPS):
            xp(use(xp, xp(u[2:], u[:-2]), series, t), out=u[1:-1])
        yield u, series

    return program


@pytest.mark.parametrize("places", [range(STEPS), range(63, 0, -7), [5, 5, 63, 0, 5, 2, 2, 4]], ids=str)
def test_a_value_from_a_series(queue, places):
    assert outcome(queue, with_a_series(lambda xp, total, series, t: xp(total, series[places[t] :][:1]))) == "tiled"


@pytest.mark.parametrize("last", [8, 9])
def test_a_window_that_slides_through_every_alignment(queue, last):
    def use(xp, total, series, t):
        return xp(total, series[last - STEPS + 1 + t :][:698])

    assert outcome(queue, with_a_series(use, 698 + last)) == "tiled"


def test_a_series_that_is_read_where_the_data_say(queue):
    def use(xp, total, series, t):
        return xp(total, series[STEPS - t :][:1], formula="a + (&b)[a % 7]")

    assert outcome(queue, with_a_series(use)) != "tiled"


def test_a_window_that_leaves_its_series_where_it_is_not_read(queue):
    """Only the last step's window lies within the series. The mask lets no step read beyond the end."""

    def program(xp):
        u, series = xp.given(SHAPES[1]), xp.given((698,))
        mask = View(queue.array((np.arange(698) < 600).astype("u4")), series.places)
        yield
        for t in range(STEPS):
            window = View(series.array, series.places + 10 * (STEPS - 1 - t))
            xp(xp(xp(u[2:], u[:-2]), mask, window, formula="b ? a + c : a"), series, out=u[1:-1])
        yield [u]

    assert outcome(queue, program) != "tiled"


def test_a_series_that_the_loop_writes_ahead(queue):
    def use(xp, total, series, t):
        xp(total[5:6], out=series[3:4])
        return xp(total, series[t : t + 1])

    assert outcome(queue, with_a_series(use)) != "tiled"


@pytest.mark.parametrize(
    "formula", ["a + b + (&b == &c)", "a + b + (unsigned)(&c - &b)", "(size_t)&b % 16 ? a + b : a + c"]
)
def test_a_kernel_that_looks_at_a_moving_pointer(queue, formula):
    def use(xp, total, series, t):
        return xp(total, series[t + 1 : t + 2], series[STEPS:][:1], formula=formula)

    outcome(queue, with_a_series(use))


class RandomLoop:
    """Its steps are alike, since each draws its operations from the same seed."""

    def __init__(self, seed):
        self.seed, draw = seed, random.Random(seed)
        self.rank, self.margin = draw.choice((1, 1, 2, 2, 2, 3)), draw.choice((1, 1, 2))
        self.shape = tuple(extent + draw.randrange(8) for extent in SHAPES[self.rank])
        self.of, self.steps = draw.choice(("u4", "u4", "u8", "u2")), draw.randint(4, 9)
        self.swaps, self.replays = draw.random() < 0.25, draw.choice((0, 0, 0, 0, 2))
        self.kept = draw.choice(((), (), [self.steps - 1], [self.steps - 1], [draw.randrange(self.steps)]))
        planes = draw.choice((0, 11, 14, 32)) if self.rank == 3 else 0
        self.tiles = Tiles(draw.randint(1, 4), planes, draw.choice((1, 2, 4, 4)), seed, overlap=6)

    def __call__(self, xp):
        arrays = [xp.given(self.shape, self.of) for _ in range(2)]
        series, kept = xp.given((self.shape[0] + 2 * self.steps, *self.shape[1:]), self.of), []
        yield
        for t in range(self.steps):
            kept += _RandomStep(self, xp, arrays, series[t * (1 + self.seed % 2) :], t).run() * (t in self.kept)
            arrays = arrays[:: -1 if self.swaps else 1]
        yield *arrays, *kept


class _RandomStep:
    def __init__(self, loop, xp, arrays, series, t):
        self._loop, self._xp, self._arrays, self._series, self._t = loop, xp, arrays, series, t
        self._draw, self._made = random.Random(-loop.seed - 1), []

    def run(self):
        """Return some of its temporaries."""
        loop, draw = self._loop, self._draw
        for target in self._arrays[: 1 if loop.swaps else draw.choice((1, 1, 2))]:
            is_whole = draw.random() < 0.2
            box = [(margin := loop.margin * (not is_whole), extent - margin) for extent in loop.shape]
            self._update(target, box, draw.choice((1, 2, 2, 3)))
            for _ in range(draw.choice((0, 0, 1, 2))):
                axis = draw.randrange(loop.rank)
                edge = draw.choice((0, loop.shape[axis] - 1, loop.shape[axis] // 2))
                self._update(target, [(edge, edge + 1) if k == axis else ends for k, ends in enumerate(box)], 1)
        return draw.sample(self._made, min(2, len(self._made)))

    def _update(self, target, box, depth):
        out = _within(target, box)
        self._xp(*[out] * self._draw.randrange(2), self._temporary(box, depth), out=out)

    def _temporary(self, box, depth):
        draw, loop, xp = self._draw, self._loop, self._xp
        settings = {"of": draw.choice((loop.of, loop.of, loop.of, "u1", "u8")), "s": draw.choice((1, self._t))}
        axis, kind = draw.randrange(loop.rank), draw.choice(("flux", "in place", "parts", "roll", *["plain"] * 4))
        (low, high), before = box[axis], (slice(None),) * axis
        if kind == "flux" and depth > 1 and low > 0:
            wider = self._temporary([*box[:axis], (low - 1, high), *box[axis + 1 :]], depth - 1)
            made = xp(wider[*before, 1:], wider[*before, :-1], **settings)
        elif kind == "in place" and depth > 1:
            made = self._temporary(box, depth - 1)
            part = (*before, slice(draw.choice((0, 0, 1)) * (high - low > 1), None))
            xp(made[part], self._slice(box)[part], out=made[part])
        elif kind == "parts" and high - low > 4:
            made, cut = xp.empty([high - low for low, high in box], settings["of"]), draw.choice((1, -1, 3))
            for part in ((*before, slice(cut)), (*before, slice(cut, None))):
                xp(self._slice(box)[part], out=made[part])
        elif kind in ("roll", "flux") and high - low == loop.shape[axis]:
            rolled = self._temporary(box, depth - 1) if depth > 1 else self._slice(box)
            made = xp.roll(rolled, draw.choice((-1, 1, 2)), axis)
        else:
            first = self._temporary(box, depth - 1) if depth > 1 else self._slice(box)
            made = xp(first, *(self._operand(box, depth - 1) for _ in range(draw.choice((0, 1, 1, 1, 2)))), **settings)
        self._made.append(made)
        return made

    def _operand(self, box, depth):
        kind = self._draw.choice(("value", "window", *["slice", "temporary"] * 3))
        if kind in ("value", "window"):
            return _within(self._series, box if kind == "window" else [(0, 1)] * len(box))
        return self._temporary(box, depth) if depth and kind == "temporary" else self._slice(box)

    def _slice(self, box):
        margin, shifted = self._loop.margin, []
        for (low, high), extent in zip(box, self._loop.shape, strict=True):
            step = self._draw.randint(-min(low, margin), min(extent - high, margin))
            shifted.append((low + step, high + step))
        return _within(self._arrays[self._draw.choice((0, 0, 1)) ^ self._loop.swaps], shifted)


def _within(view, box):
    return view[tuple(slice(*ends) for ends in box)]


def test_a_flux_that_starts_before_the_first_site(queue):
    def step(xp, v, t):
        flux = xp.empty((v.shape[0] - 1,))
        xp(v[1:-1], out=flux[1:])
        xp(v[1:2], out=flux[:1], s=t)
        xp(v[1:-1], xp(flux[1:], flux[:-1]), out=v[1:-1])

    assert outcome(queue, looping(step, 1)) == "tiled"


def test_fluxes_that_start_before_the_first_row_and_column_and_are_kept(queue):
    def program(xp):
        u, v = xp.given(SHAPES[2]), xp.given(SHAPES[2])
        yield
        for t in range(STEPS):
            across, down = xp(u[1:-1, 1:], s=t), xp(u[1:, 1:-1], s=t)
            xp(inner(v), xp(across[:, 1:], across[:, :-1]), xp(down[1:], down[:-1]), out=inner(v))
        yield v, across, down

    assert outcome(queue, program) == "tiled"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 2, 3, 4, 6, 9, 14, 20, 27, 28, 40])
def test_a_random_loop(queue, seed):
    loop = RandomLoop(seed)
    assert outcome(queue, loop, loop.tiles, loop.replays) == "tiled"
