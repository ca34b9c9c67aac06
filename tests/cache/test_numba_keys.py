"""A Numba kernel is reused only while all that its compiler read is unchanged. Each `define` stands for a new run."""

import enum
import math
import types

import numpy as np
import pytest

import kfuse

cuda = pytest.importorskip("numba.cuda")
source = pytest.importorskip("kfuse.frontends.numba.source")

CALLEE = "@cuda.jit(device=True)\ndef callee():\n    return {}\n"


@pytest.fixture
def run(monkeypatch):
    """Return what a kernel stores, and whether Numba compiled it."""
    compiled, compile_for = [], source.compile_for
    monkeypatch.setattr(source, "compile_for", lambda *given: compiled.append(given) or compile_for(*given))
    monkeypatch.setattr("kfuse.frontends.numba.keys.is_numba_extended", lambda: False)  # as other tests may have

    def run(kernel, dtype=np.float64):
        compiled.clear()
        queue = kfuse.Queue("cpu")
        queue.launch(kernel, 1, 1, out := queue.zeros(1, dtype))
        return out.item(), bool(compiled)

    return run


def define(expression, before="", options="", **names):
    names |= {"cuda": cuda, "np": np, "math": math, "enum": enum, "types": types, "__name__": "user"}
    exec(f"{before}\n@cuda.jit({options})\ndef kernel(out):\n    out[0] = {expression}\n", names)
    return names["kernel"]


@pytest.mark.parametrize(
    ("expression", "before"),
    [
        ("callee()", CALLEE),
        ("outer()", CALLEE + "@cuda.jit(device=True)\ndef outer():\n    return callee()"),
        ("callee()", "G = {}\n" + CALLEE.format("G")),
        ("callee()", "@cuda.jit(device=True)\ndef callee(x={}):\n    return x"),
        ("callee()", "def make(x):\n    return cuda.jit(device=True)(lambda: x)\ncallee = make({})"),
        ("m.callee()", CALLEE + "m = types.ModuleType('m'); m.callee = callee"),
        ("m.n.G", "m = types.ModuleType('m'); m.n = types.ModuleType('n'); m.n.G = {}"),
        ("(lambda: G)()", "G = {}"),
        ("G[cuda.threadIdx.x + 2000]", "G = np.zeros(4000); G[2000] = {}"),
        ("np.float32(G[1][0]) * math.cos(0.0)", "G = (1.5, (np.int8({}),))"),
        ("G.A.value", "class G(enum.Enum):\n    A = {}"),
        ("f(1, 2)", "f = [None, min, max][{}]"),
    ],
)
def test_an_edit_to_what_a_kernel_reads_misses(run, expression, before):
    outcomes = [run(define(expression, before.format(value))) for value in (1, 2, 1)]
    assert outcomes == [(1, True), (2, True), (1, False)]


def test_code_types_and_options_are_part_of_the_key(run):
    assert [run(define("2.5")), run(define("2.5")), run(define("3.5"))] == [(2.5, True), (2.5, False), (3.5, True)]
    assert run(define("2.5"), np.int64) == (2, True)
    assert run(define("2.5", options="fastmath=True")) == (2.5, True)


@pytest.mark.parametrize(
    ("expression", "before"),
    [
        ("callee()", "import numba\n@numba.njit\ndef callee():\n    return {}"),
        (
            "callee()",
            "m = types.ModuleType('m'); m.G = {}\n@cuda.jit\ndef callee():\n    alias = m\n    return alias.G",
        ),
    ],
)
def test_what_cannot_be_described_is_compiled_every_time(run, expression, before):
    assert [run(define(expression, before.format(value))) for value in (1, 2, 1)] == [(1, True), (2, True), (1, True)]


def two_callers(run, later):
    """Return their results, when a global of their callee is 1 for the first and `later` for the second."""
    first = define("callee()", "G = 1\n" + CALLEE.format("G"))
    names = first.py_func.__globals__
    values = [run(first)[0]]
    names["G"] = later
    return [*values, run(define("10 * callee()", callee=names["callee"]))[0]]


@pytest.mark.filterwarnings("error:a global that")
def test_a_run_in_which_a_callee_misses_its_first_values_warns(run):
    assert two_callers(run, later=1) == [1, 10]
    with pytest.warns(RuntimeWarning, match="a global that callee reads has changed"):
        assert two_callers(run, later=2) == [1, 20]
    assert two_callers(run, later=2) == [1, 10]


@pytest.mark.filterwarnings("error:a global that")
def test_a_callee_keeps_the_values_that_it_was_first_compiled_with(run):
    assert [two_callers(run, later=2), two_callers(run, later=2)] == [[1, 10]] * 2
    assert run(define("10 * callee()", "G = 2\n" + CALLEE.format("G"))) == (20, True)


def test_a_callee_that_two_kernels_share_does_not_stop_hits(run):
    for compiles in (True, False):
        first = define("callee()", CALLEE.format(1))
        second = define("2 * callee()", callee=first.py_func.__globals__["callee"])
        assert [run(first), run(second)] == [(1, compiles), (2, compiles)]


def test_recompiling_takes_the_new_values(run):
    kernel = define("G", G=1)
    assert run(kernel) == (1, True)
    kernel.py_func.__globals__["G"] = 2
    assert run(kernel) == (1, False)
    kernel.recompile()
    assert run(kernel) == (2, True)
