"""Numba kernels take every kind of argument, typed as Numba types it."""

import collections
import enum
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda
from numba.cuda import codegen, dispatcher
from numpy.testing import assert_array_equal

import kfuse
from frontends.numba_support import require_numbas_back_end, run
from kfuse.frontends.numba import Untakeable
from kfuse.interop.numba.arguments import form_of
from kfuse.interop.numba.launches import specialization_for

PARTICLE = np.dtype([("tag", np.int8), ("mass", np.float64), ("at", np.float32, 3)], align=True)
Step = collections.namedtuple("Step", "source factor")


class Mode(enum.IntEnum):
    KEEP = 3
    NEGATE = 7


class Side(enum.Enum):
    LEFT = 0.5
    RIGHT = 1.5


@cuda.jit
def double(x, out):
    if cuda.grid(1) == 0:
        for index in np.ndindex(x.shape):
            out[index] = 2 * x[index]


@cuda.jit
def store(value, out):
    out[0] = value


VIEWS = {
    "no axes": lambda a: a[1, 2, 3, 4, ...],
    "a row": lambda a: a[1, 2, 3],
    "a column": lambda a: a[1, 2, :, 3],
    "reversed": lambda a: a[0, 0, ::-1, ::-2],
    "transposed": lambda a: a[1].T,
    "a window": lambda a: a[:, 1:, 1:3, 2:],
    "new axes": lambda a: a[0, None, :, 1, None],
    "empty": lambda a: a[0, 0, :0],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_rank_and_layout(queue, view):
    host = np.arange(120, dtype=np.int32).reshape(2, 3, 4, 5)
    x, out, expected = queue.array(host), queue.zeros(host.shape, np.int32), np.zeros_like(host)
    queue.launch(double, 1, 1, view(x), view(out))
    view(expected)[...] = 2 * view(host)
    assert_array_equal(out.numpy(), expected)


@pytest.mark.parametrize("view", [*VIEWS.values(), lambda a: a[:1, :1, :1].T], ids=[*VIEWS, "both orders"])
def test_layouts_are_those_of_numpy(view):
    host = np.zeros((2, 3, 4, 5), np.int32)
    flags = view(host).flags
    expected = "C" if flags.c_contiguous else "F" if flags.f_contiguous else "A"
    assert form_of(view(kfuse.Queue("cpu").array(host)), "kernel").layout == expected


def test_an_array_knows_its_geometry(queue):
    @cuda.jit
    def describe(x, out):
        out[0], out[1], out[2] = x.size, x.itemsize, x.ndim
        out[3], out[4] = x.shape
        out[5], out[6] = x.strides

    x = queue.zeros((6, 10), np.int16)[::-2, :7]
    assert list(run(queue, describe, 1, 1, x, np.zeros(7, np.int64))) == [21, 2, 2, 3, 7, -40, 2]


NUMBERS = [True, -5, 2**63 + 1, 0.1, 1 - 2j, np.True_, np.int8(-3), np.uint16(65535), np.float32(0.1)]
NUMBERS += [np.float16(0.1), np.complex64(3 + 4j), np.datetime64("2020-02-29"), np.timedelta64(-90, "s")]


@pytest.mark.parametrize("number", NUMBERS, ids=repr)
def test_numbers_arrive_whole_the_first_time_and_the_second(queue, number):
    for _ in range(2):
        assert run(queue, store, 1, 1, number, np.zeros(1, np.asarray(number).dtype))[0] == number


def test_each_launch_is_typed_by_its_own_arguments(queue):
    @cuda.jit
    def halve(value, x, out):
        out[0] = value / 2 + x[1]

    x, out = queue.array(np.arange(8.0)), queue.zeros(1, np.float64)
    cases = [(3, x, 2.5), (2**63, x, 2.0**62), (3.5, x, 2.75), (np.int8(-2), x, 0), (3, x[::3], 4.5), (3, x[2:], 4.5)]
    cases += [(3, queue.array(np.arange(8, dtype=np.float32)), 2.5)]
    for value, view, expected in cases * 2:
        queue.launch(halve, 1, 1, value, view, out)
        assert out.item() == expected


def test_times_keep_their_units(queue):
    @cuda.jit
    def later(start, delay, out):
        out[0] = start[0] + delay

    start = np.array(["2021-01-01"], "M8[s]")
    for delay in (np.timedelta64(3, "s"), np.timedelta64(3, "h")):
        assert run(queue, later, 1, 1, start, delay, np.zeros(1, "M8[s]")) == start + delay


def test_tuples_hold_numbers_arrays_and_tuples(queue):
    @cuda.jit
    def mix(arrays, nested, nothing, step, out):
        i = cuda.grid(1)
        for array in arrays:
            out[i] += array[i]
        out[i] += nested[0] * nested[1][1] + len(nothing) + step.source[i] * step.factor

    a = np.arange(8.0)
    for _ in range(2):
        out = run(queue, mix, 1, 8, (a, a * a), (3, (True, 0.5)), (), Step(a, np.int8(-4)), np.zeros(8))
        assert_array_equal(out, a + a * a + 1.5 - 4 * a)


def test_enums(queue):
    @cuda.jit
    def choose(mode, side, out):
        out[0] = -side.value if mode == Mode.NEGATE else side.value + mode.value

    assert run(queue, choose, 1, 1, Mode.NEGATE, Side.LEFT, np.zeros(1)) == -0.5
    assert run(queue, choose, 1, 1, Mode.KEEP, Side.RIGHT, np.zeros(1)) == 4.5


def test_records_in_arrays_by_value_and_by_reference(queue):
    @cuda.jit
    def push(kick, total, particles):
        particle = particles[cuda.grid(1)]
        for axis in range(3):
            particle.at[axis] += kick.at[axis] * particle.mass
        particle["tag"] = kick.tag
        cuda.atomic.add(total.at, 1, particle.mass)

    host = np.zeros(4, PARTICLE)
    host["mass"] = [1, 2, 3, 4]
    kick, totals = np.array((-9, 0, (1, 2, 3)), PARTICLE)[()], queue.zeros(2, PARTICLE)
    pushed = run(queue, push, 1, 4, kick, totals[1], host)
    assert_array_equal(pushed["at"], np.outer(host["mass"], [1, 2, 3]))
    assert_array_equal(pushed["tag"], -9)
    assert_array_equal(totals.numpy()["at"], [[0, 0, 0], [0, 10, 0]])


def test_params_stand_anywhere_among_the_arguments(queue):
    @cuda.jit
    def advance(step, offset, out):
        i = cuda.grid(1)
        out[i] = step.source[i] * step.factor + offset

    a = np.arange(8.0)
    x, out = queue.array(a), queue.zeros(4, np.float64)
    with queue.record() as graph:
        queue.launch(advance, 1, 4, Step(kfuse.Param("x", x[:4]), 2.0), kfuse.Param("offset", 1.0), out)
    graph.replay()
    assert_array_equal(out.numpy(), 2 * a[:4] + 1)
    graph.replay(x=x[::-2], offset=5.0)
    assert_array_equal(out.numpy(), 2 * a[::-2] + 5)


@pytest.fixture
def eager_jit(monkeypatch):
    """Explicit signatures make Numba compile for a GPU and load the result at once. Neither is needed here."""
    require_numbas_back_end()
    monkeypatch.setattr(dispatcher, "get_current_device", lambda: SimpleNamespace(compute_capability=(9, 0)))
    monkeypatch.setattr(codegen.CUDACodeLibrary, "get_asm_str", lambda self: "")
    monkeypatch.setattr(dispatcher._Kernel, "bind", lambda self: None)
    return cuda.jit


def test_a_signature_converts_the_arguments(queue, eager_jit):
    @eager_jit("void(uint8, float32, UniTuple(complex64, 1), float64[:])")
    def convert(small, single, numbers, out):
        out[0], out[1], out[2] = small, single, numbers[0].real

    for _ in range(2):
        assert list(run(queue, convert, 1, 1, 257, 0.1, (3,), np.zeros(3))) == [1, np.float32(0.1), 3]
    if queue.device.startswith("cuda"):  # there the rest would go to Numba
        return
    with pytest.raises(Untakeable, match="uint8 where the argument is float64"):
        specialization_for(convert, (1.5, 0.1, (3,), queue.zeros(3, np.float64)))
    with pytest.raises(Untakeable, match=r"array\(float64, 1d, A\) where the argument is array\(float32"):
        specialization_for(convert, (1, 0.1, (3,), queue.zeros(3, np.float32)))


def test_the_best_of_several_signatures_is_chosen(queue, eager_jit):
    @eager_jit(["void(int32, float64[::1])", "void(float32, float64[::1])"])
    def widen(value, out):
        out[0] = value

    assert run(queue, widen, 1, 1, np.int16(-7), np.zeros(1)) == -7
    assert run(queue, widen, 1, 1, np.float32(0.5), np.zeros(1)) == 0.5
    for ambiguous_or_unfit in (0.5, 1j):
        with pytest.raises(kfuse.LaunchError, match="no one signature of widen"):
            run(queue, widen, 1, 1, ambiguous_or_unfit, np.zeros(1))


def test_what_numba_has_compiled_keeps_the_globals_it_saw(eager_jit):
    seen = 1

    @eager_jit("void(int64[::1])")
    def report(out):
        out[0] = seen

    seen = 2
    assert run(kfuse.Queue("cpu"), report, 1, 1, np.zeros(1, np.int64)) == 1


def test_recompiling_reads_the_globals_again():
    queue, seen = kfuse.Queue("cpu"), 1
    report = cuda.jit(lambda out: store(seen, out))
    assert run(queue, report, 1, 1, np.zeros(1)) == 1
    seen = 2
    assert run(queue, report, 1, 1, np.zeros(1)) == 1
    report.recompile()
    assert run(queue, report, 1, 1, np.zeros(1)) == 2


def test_a_launched_function_can_be_collected():
    kernel = cuda.jit(lambda out: None)
    run(kfuse.Queue("cpu"), kernel, 1, 1, np.zeros(1))
    alive = weakref.ref(kernel)
    del kernel
    gc.collect()
    assert alive() is None


def test_bad_arguments_are_named_and_nothing_runs():
    queue, other = kfuse.Queue("cpu"), kfuse.Queue("sim")
    out, raw = queue.zeros(1, np.float64), queue.zeros(32, np.uint8)
    queue.launch(store, 1, 1, 1, out)
    for args, message in [
        ((2,), r"store\(value, out\) takes 2 arguments, and was given 1"),
        ((2, np.zeros(1)), "on the host"),
        ((2**64, out), "does not fit in 64 bits"),
        ((-(2**63) - 1, out), "does not fit in 64 bits"),
        ((2, raw[1:9].view(np.float64)), "misaligned"),
        ((2, queue.zeros(2, "f8,u1")["f0"]), "misaligned"),
        ((2, other.zeros(1, np.float64)), "cannot be used by a queue on 'cpu'"),
    ]:
        with pytest.raises(kfuse.LaunchError, match=message):
            queue.launch(store, 1, 1, *args)
    assert out.item() == 1
