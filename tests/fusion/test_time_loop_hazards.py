"""Valid time loops that strain what tiles assume. Tiles are forced, so that only legality can refuse them."""

import numpy as np
import pytest

from fuzz.running_loops import forcing
from fuzz.time_loops import Tiles
from harness import cuda, each, fused, ints, plane

pytestmark = pytest.mark.filterwarnings("error::kfuse.errors.InternalErrorWarning")

W, H, STEPS = 152, 45, 8
PRELUDE = """
typedef unsigned T;
#define INSIDE (x > 0 && y > 0 && x < w - 1 && y < h - 1)
#define AT (y * w + x)
#define CROSS(a, at, row) (a[at - 1] + 3 * a[at + 1] + 5 * a[at - row] + 8 * a[at + row])
KERNEL mix(const T* a, T* b, int w, int h) { XY; if (INSIDE) b[AT] = CROSS(a, AT, w); }
KERNEL back(T* a, const T* b, int w, int h) { XY; if (INSIDE) a[AT] = b[AT]; }
"""


@pytest.fixture(params=["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def grids(names, *shape):
    return {name: ints(*shape or (H, W), seed=seed).view(np.uint32) for seed, name in enumerate(names)}


def in_turn(t, a, b):
    return (b, a) if t % 2 else (a, b)


def decision(queue, step, host, tiles=None, steps=STEPS):
    """Run `step(t, **arrays)` in a loop that must keep its bits. Return the steps of each pass, or why it has none."""

    def script(**arrays):
        for t in range(steps):
            step(t, **arrays)

    with forcing(tiles or Tiles(depth=4)):
        report = fused(queue, script, **host).report
    if report.scratch_bytes:
        return [kernel.steps for kernel in report.kernels]
    return "".join(refusal.detail.partition("; the loop is not tiled: ")[2] for refusal in report.refusals)


@pytest.mark.parametrize("term", ["a[AT] / y", "a[AT] % x", "(int)a[AT] / (w - 1 - x)", "__clz(x) + (a[AT] >> h % y)"])
def test_an_operation_that_only_a_guard_makes_defined(queue, term):
    """Tiles also compute where the guard fails, and drop the result."""
    body = f"XY; if (INSIDE) b[AT] = CROSS(a, AT, w) + {term};"
    kernel = cuda(f"{PRELUDE} KERNEL radial(const T* a, T* b, int w, int h) {{ {body} }}")["radial"]
    assert decision(queue, lambda t, a, b: plane(queue, kernel, W, H, *in_turn(t, a, b)), grids("ab")) == [4, 4]


@pytest.mark.parametrize("pair", [(1, 149), (149, 1)])  # either tile may run first
@pytest.mark.parametrize(("place", "outcome"), [("0", "the accesses of pick to out fit no grid"), ("i", [4, 4])])
def test_an_output_that_another_thread_stores_in_each_step(queue, pair, place, outcome):
    """No launch has a race. But tiles keep no order, so the last step's store might not be the last."""
    k = cuda(f"""{PRELUDE} KERNEL pick(const T* a, const int* tags, T* out, int tag, int n) {{
        ID;
        if (i < n && tags[i] == tag) out[{place}] = a[3 * n + i];
    }}""")

    def step(t, a, b, out, tags):
        plane(queue, k["mix"], W, H, a, b)
        plane(queue, k["back"], W, H, a, b)
        each(queue, k["pick"], W, a, tags, out, pair[t % 2])

    host = grids("ab") | grids(["out"], W) | {"tags": np.arange(W, dtype=np.int32)}
    assert decision(queue, step, host) == outcome


def test_neighbours_that_suggest_rows_of_no_length(queue):
    kernel = cuda(f"""{PRELUDE} KERNEL echo(const T* a, T* b, int n) {{
        ID;
        if (i < n - 81) b[i] = a[i + 20] + 3 * a[i + 27] + 5 * a[i + 54] + 7 * a[i + 81];
    }}""")["echo"]
    why = decision(queue, lambda t, a, b: each(queue, kernel, a.size, *in_turn(t, a, b)), grids("ab", 3000))
    assert why.startswith("echo reads a more than")
