"""The emulated PTX instructions, against exact rational arithmetic and their documented errors."""

import ctypes
import itertools
import math
import platform
from fractions import Fraction

import numpy as np
import pytest

from backends.harness import Probe
from kfuse.backends.host import runtime

REGISTERS = {"f4": ("float", "f"), "f8": ("double", "d"), "2": ("i16", "h"), "4": ("i32", "r"), "8": ("i64", "l")}
MODES = ("rn", "rz", "rm", "rp")


def register(dtype):
    return REGISTERS.get(dtype.str[1:]) or REGISTERS[str(dtype.itemsize)]


def execute(device, instruction, dtype, *inputs):
    """Run one instruction on each element. The odd length reaches both a vector loop and its remainder."""
    result = np.zeros(len(inputs[0]), dtype)
    (returns, output), registers = register(result.dtype), [register(array.dtype) for array in inputs]
    body = "".join(
        f"%p{n} = getelementptr {of}, ptr %in{n}, i32 %i\n %v{n} = load {of}, ptr %p{n}\n"
        for n, (of, _) in enumerate(registers)
    )
    template = f"{instruction} {', '.join(f'${n}' for n in range(len(inputs) + 1))};"
    constraints = ",".join([f"={output}", *(letter for _, letter in registers)])
    operands = ", ".join(f"{of} %v{n}" for n, (of, _) in enumerate(registers))
    body += f'%r = call {returns} asm "{template}", "{constraints}"({operands})\n'
    body += f"%out = getelementptr {returns}, ptr %result, i32 %i\n store {returns} %r, ptr %out"
    probe = Probe(device, ", ".join(["ptr %result", *(f"ptr %in{n}" for n in range(len(inputs)))]), body)
    block = max(size for size in range(1, 1025) if len(result) % size == 0)
    probe(len(result) // block, block, result, *map(np.ascontiguousarray, inputs))
    return result


def assert_same(actual, expected):
    expected = np.array(expected, actual.dtype)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual) | np.isnan(actual), np.signbit(expected) | np.isnan(expected))


def rounded(exact, dtype, mode):
    info, size = np.finfo(dtype), abs(exact)
    if size == 0:
        return 0.0
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent - (Fraction(2) ** exponent > size), info.minexp) - info.nmant)
    truncates = mode in ("rz", "rm" if exact > 0 else "rp")
    size = (round if mode == "rn" else math.floor if truncates else math.ceil)(size / unit) * unit
    if size > Fraction(float(info.max)):
        size = info.max if truncates else math.inf
    return float(size) if exact > 0 else -float(size)


def samples(dtype, count):
    """Return `count` operands: every combination of the extremes, then random numbers of similar sizes."""
    info = np.finfo(dtype)
    edges = [1.5, -3, info.max, -info.max, info.smallest_subnormal, -info.smallest_normal * 1.25]
    random = np.random.default_rng(0).normal(size=(101, count))
    return np.array([*itertools.product(edges, repeat=count), *random], dtype).T


EXACT = {
    "add": (2, sum),
    "mul": (2, math.prod),
    "div": (2, lambda v: v[0] / v[1]),
    "fma": (3, lambda v: v[0] * v[1] + v[2]),
}


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("operation", EXACT)
def test_directed_arithmetic_is_exact(cpu, operation, dtype, mode):
    count, exactly = EXACT[operation]
    inputs = samples(dtype, count)
    exact = [exactly([Fraction(float(value)) for value in row]) for row in inputs.T]
    expected = [-0.0 if value == 0 and mode == "rm" else rounded(value, dtype, mode) for value in exact]
    assert_same(execute(cpu, f"{operation}.{mode}.f{np.finfo(dtype).bits}", dtype, *inputs), expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_directed_square_roots_bracket_the_root(host, dtype):
    x = np.array([2, 3, 4, 1e-40, 1e30], dtype)
    low, high = (execute(host, f"sqrt.{mode}.f{np.finfo(dtype).bits}", dtype, x) for mode in ("rm", "rp"))
    for below, value, above in zip(low.tolist(), x.tolist(), high.tolist(), strict=True):
        assert Fraction(below) ** 2 <= value <= Fraction(above) ** 2
    assert_same(high, np.where(x == 4, 2, np.nextafter(low, dtype(np.inf))))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("types", "target", "source"),
    [
        ("f32.f64", np.float32, np.float64),
        ("f16.f64", np.float16, np.float64),
        ("f16.f32", np.float16, np.float32),
        ("f32.s32", np.float32, np.int32),
        ("f32.u64", np.float32, np.uint64),
        ("f64.s64", np.float64, np.int64),
    ],
)
def test_conversions_round_once(cpu, types, target, source, mode):
    if np.issubdtype(source, np.integer):
        info = np.iinfo(source)
        edges = [0, 1, info.min, info.min + 1, info.max, info.max // 2 + 2, (info.max + 1) // 4 + 2**24 + 1]
        x = np.array([*edges, *np.random.default_rng(0).integers(info.min, info.max, 100, source)], source)
    else:
        near_ties = np.array([1 + 2**-11 + 2**-40, 1 + 2**-11, 65519.9, 65520, 2**-25, 2**-25 + 2**-60, 3e-6], source)
        x = np.concatenate([samples(source, 1)[0], near_ties])
    expected = [rounded(Fraction(value), target, mode) for value in x.tolist()]
    assert_same(execute(cpu, f"cvt.{mode}.{types}", target, x), expected)


TINY, INF, NAN = 1e-40, math.inf, math.nan


@pytest.mark.parametrize(
    ("instruction", "inputs", "expected"),
    [
        ("mul.rn.ftz.f32", [[TINY, -1e-20, 2], [1e10, 1e-20, 3]], [0.0, -0.0, 6]),
        ("add.rn.sat.f32", [[0.25, 2, -1, NAN, -0.0], [0.25, 0, 0, 0, -0.0]], [0.5, 1, 0.0, 0.0, 0.0]),
        ("cvt.ftz.f32.f32", [[-TINY, 1, NAN]], [-0.0, 1, NAN]),
        ("cvt.rpi.ftz.f32.f32", [[TINY, 0.5, -0.5]], [0.0, 1, -0.0]),
        ("min.ftz.f32", [[NAN, -TINY, 0.0], [2, 1, -0.0]], [2, -0.0, -0.0]),
        ("max.NaN.ftz.f32", [[NAN, 1], [2, 3]], [NAN, 3]),
        ("max.xorsign.abs.f32", [[-5, -1], [2, -3]], [-5, 3]),
        ("div.approx.f32", [[1, INF, 6], [2.0**127, 2.0**127, 2]], [0.0, NAN, 3]),
        ("ex2.approx.f32", [[-INF, INF, NAN, 0, 10, -149, 128]], [0.0, INF, NAN, 1, 1024, 2.0**-149, INF]),
        ("ex2.approx.ftz.f32", [[-127, -126]], [0.0, 2.0**-126]),
        ("lg2.approx.f32", [[-1, -0.0, INF, NAN, 1, 8, 2.0**-140]], [NAN, -INF, INF, NAN, 0.0, 3, -140]),
        ("rsqrt.approx.ftz.f32", [[TINY, -0.0, -1, INF, 4]], [INF, -INF, NAN, 0.0, 0.5]),
        ("sin.approx.f32", [[-0.0, INF]], [-0.0, NAN]),
        ("tanh.approx.f32", [[-0.0, INF, -INF, NAN]], [-0.0, 1, -1, NAN]),
    ],
)
def test_special_values(host, instruction, inputs, expected):
    assert_same(execute(host, instruction, np.float32, *np.array(inputs, np.float32)), expected)


@pytest.mark.parametrize(
    ("instruction", "dtype", "expected"),
    [
        ("cvt.rzi.s32.f32", np.int32, [2, -2, 2**31 - 1, -(2**31), 0]),
        ("cvt.rmi.s16.f32", np.int16, [2, -3, 2**15 - 1, -(2**15), 0]),
        ("cvt.rpi.u32.f32", np.uint32, [3, 0, 2**32 - 1, 0, 0]),
        ("cvt.rni.s64.f32", np.int64, [2, -2, 2**32, -(2**63), -(2**63)]),
    ],
)
def test_conversion_to_integers_saturates(host, instruction, dtype, expected):
    assert execute(host, instruction, dtype, np.array([2.5, -2.5, 2**32, -INF, NAN], np.float32)).tolist() == expected


@pytest.mark.skipif(platform.machine() != "x86_64", reason="passes a half in the low bits of a float's register")
def test_the_half_conversions_for_processors_that_have_none():
    symbols, signature = runtime.symbols(checked=False), ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float)
    widen, narrow = signature(symbols["__extendhfsf2"]), signature(symbols["__truncsfhf2"])
    codes = np.arange(1 << 16, dtype=np.uint32)
    halves = codes.astype(np.uint16).view(np.float16).astype(np.float32)
    assert_same(np.array([widen(code) for code in codes.view(np.float32).tolist()], np.float32), halves)
    finite = halves[np.isfinite(halves)]
    x = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, finite * 1.0003, [65520, -INF, NAN]], dtype=np.float32)
    with np.errstate(over="ignore"):
        assert_same(np.array([narrow(value) for value in x.tolist()], np.float32).view(np.float16)[::2], x)


def test_packed_halves(host):
    a, b = np.array([[0.5, 3, -2, 6e-8], [0.25, 1, 1, 1]], np.float16).view(np.uint32)
    assert_same(execute(host, "mul.rn.ftz.sat.f16x2", np.uint32, a, b).view(np.float16), [0.125, 1, 0.0, 0.0])
    high, low = np.array([[1e9], [-1]], np.float32)
    assert_same(execute(host, "cvt.rn.relu.satfinite.f16x2.f32", np.uint32, high, low).view(np.float16), [0.0, 65504])


@pytest.mark.parametrize(
    ("operation", "exactly", "x", "relative", "absolute"),
    [
        ("ex2", np.exp2, np.linspace(-126, 127.9, 10_001), 2**-22.5, 0),
        ("lg2", np.log2, np.geomspace(1e-44, 1e38, 10_001), 2**-22, 0),
        ("sin", np.sin, np.linspace(-100, 100, 10_001), 0, 2**-22),
        ("cos", np.cos, np.linspace(-100, 100, 10_001), 0, 2**-22),
        ("tanh", np.tanh, np.linspace(-10, 10, 10_001), 2**-16, 0),
        ("rsqrt", lambda x: x**-0.5, np.geomspace(1e-44, 1e38, 10_001), 2**-22.9, 0),
    ],
)
def test_approximations_are_close_and_the_same_vectorised_or_not(cpu, sim, operation, exactly, x, relative, absolute):
    x = x.astype(np.float32)
    result = execute(cpu, f"{operation}.approx.f32", np.float32, x)
    np.testing.assert_allclose(result, exactly(x.astype(np.float64)), rtol=relative, atol=absolute)
    assert_same(execute(sim, f"{operation}.approx.f32", np.float32, x), result)
