"""CUDA's maths library, which leans on the approximate and directed instructions, on every device."""

import numpy as np
import pytest
from scipy import special

X = np.geomspace(1e-3, 30, 333)
EXACT = {
    "sqrt(x)": np.sqrt,
    "(x + 1) / x": lambda x: (x + 1) / x,
    "rint(x)": np.rint,
    "round(x)": lambda x: np.floor(x + 0.5),
    "floor(-x)": lambda x: np.floor(-x),
    "fmod(x, real(0.375))": lambda x: np.fmod(x, 0.375),
    "ldexp(x, -9)": lambda x: x / 512,
    "(int)(x * -16)": lambda x: np.trunc(x * -16),
}
CLOSE = {
    "exp(-x)": lambda x: np.exp(-x),
    "exp2(x)": np.exp2,
    "expm1(x)": np.expm1,
    "log(x)": np.log,
    "log2(x)": np.log2,
    "log1p(x)": np.log1p,
    "pow(x, real(-2.5))": lambda x: x**-2.5,
    "rsqrt(x)": lambda x: x**-0.5,
    "cbrt(x)": np.cbrt,
    "hypot(x, real(3))": lambda x: np.hypot(x, 3),
    "sin(x)": np.sin,
    "cos(x)": np.cos,
    "tan(x)": np.tan,
    "atan2(x, real(-2))": lambda x: np.arctan2(x, -2),
    "asin(x / 32)": lambda x: np.arcsin(x / 32),
    "sinh(x)": np.sinh,
    "tanh(x)": np.tanh,
    "erf(x)": special.erf,
    "erfc(x / 16)": lambda x: special.erfc(x / 16),
}
HUGE_ANGLE = {"sin(x * real(1ull << 60))": lambda x: np.sin(x * 2.0**60)}


def evaluate(run, expressions, x, options=()):
    stores = "".join(f"out[{row * x.size} + I] = {text};" for row, text in enumerate(expressions))
    real = "float" if x.dtype == np.float32 else "double"
    source = f"using real = {real}; KERNEL(const real* in, real* out) {{ real x = in[I]; {stores} }}"
    run(source, 1, x.size, x, out := np.zeros((len(expressions), x.size), x.dtype), options=options)
    return dict(zip(expressions, out, strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "options"), [(np.float32, ()), (np.float32, ("-ftz=true",)), (np.float64, ())])
def test_precise_functions(run, dtype, options):
    x, close = X.astype(dtype), CLOSE | HUGE_ANGLE
    results = evaluate(run, EXACT | close, x, options)
    for text, function in EXACT.items():
        np.testing.assert_array_equal(results[text], function(x), text)
    for text, function in close.items():
        np.testing.assert_allclose(results[text], function(x.astype("f8")), 6 * np.finfo(dtype).eps, err_msg=text)


def test_fast_functions(run):
    x = (X / 32).astype(np.float32)
    results = evaluate(run, CLOSE, x, ("--use_fast_math",))
    for text, function in CLOSE.items():
        np.testing.assert_allclose(results[text], function(x.astype("f8")), 1e-3, 2e-6, err_msg=text)


@pytest.mark.parametrize("flushes", [False, True])
def test_subnormal_numbers_are_flushed_only_on_request(run, flushes):
    x = np.array([1e-40, 1e-20, 2], np.float32)
    results = evaluate(run, ["x * x", "x + x", "x > 0"], x, ("-ftz=true",) if flushes else ())
    expected = [[0, 0, 4], [0, *(x + x)[1:]], [0, 1, 1]] if flushes else [x * x, x + x, [1, 1, 1]]
    np.testing.assert_array_equal(list(results.values()), np.array(expected, np.float32))
