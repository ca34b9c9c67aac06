"""Valid time loops that strain what tiles assume. Tiles are forced, so that only legality can refuse them."""

import numpy as np
import pytest
from numba import cuda as numba_cuda

from fuzz.running_loops import forcing
from fuzz.time_loops import Tiles
from harness import cuda, each, fused, gpu_fixture, ints, plane
from kfuse.fusion.halos import halos_of
from kfuse.fusion.schedule import loops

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


device = gpu_fixture()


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


def with_a_term(queue, statements):
    """`statements` add to `term`. They may use the step's number `t`, a `radius` of 2, and a `table` of indices."""
    kernel = cuda(f"""{PRELUDE} KERNEL forced(const T* a, T* b, const T* table, int t, int radius, int w, int h) {{
        XY;
        if (x < 2 || y < 2 || x >= w - 2 || y >= h - 2) return;
        T term = CROSS(a, AT, w);
        {statements};
        b[AT] = term;
    }}""")["forced"]

    def step(t, a, b, table):
        plane(queue, kernel, W, H, *in_turn(t, a, b), table, t, 2)

    return decision(queue, step, grids("ab") | {"table": grids(["table"], 64)["table"] % 64}, Tiles(4, narrowing=4))


@pytest.mark.parametrize(
    "statements",
    [
        "for (int k = 1; k <= radius; k++) term += k * (a[AT - k] + a[AT + k * w])",
        "term += table[table[(x - 2 + t) % 64]]",
        "for (int k = 0; k != (x - 2) % 5; k++) term = term * term + t",  # endless to the left of the guard
        "T own[3] = {a[AT], a[AT - 1], 5}; own[(y - 2) % 3] += 7; term += own[t % 3]",
    ],
    ids=["unrolled loop", "look-up", "loop", "local array"],
)
def test_what_the_loops_values_do_not_steer_runs_in_tiles(queue, statements):
    assert with_a_term(queue, statements) == [4, 4]


@pytest.mark.parametrize(
    ("statements", "what"),
    [
        ("term += table[a[AT] & 63]", "an index"),
        ("if (a[AT] & 1) term += table[table[t]]", "an index"),
        ("T own[2] = {a[AT] & 63, 1}; own[x & 1] ^= 2; term += table[own[t & 1]]", "an index"),
        ("T own[3] = {1, 2, 3}; own[t % 3] = 9; term += own[a[AT] % 3]", "an access to a local array or a table"),
        ("for (T k = a[AT] & 63; k > 1; k /= 3) term += k", "a loop"),
    ],
)
def test_nonsense_steers_no_address_and_no_loop(queue, statements, what):
    assert with_a_term(queue, statements) == f"in forced, {what} depends on an array that the loop writes"


def test_a_row_that_is_never_written_is_nonsense_at_a_tiles_end_too(queue):
    k = cuda(f"""{PRELUDE} KERNEL inlet(T* a, const T* table, int n) {{
        ID;
        if (i > 0 && i < n - 1) a[n + i] += table[a[i + 1] - (i + 1)];
    }}""")

    def step(_, a, b, table):
        plane(queue, k["mix"], W, H, a, b)
        plane(queue, k["back"], W, H, a, b)
        each(queue, k["inlet"], W, a, table)

    host = grids("ab") | grids(["table"], 64)
    host["a"][0] = np.arange(W)
    assert decision(queue, step, host) == "in inlet, an index depends on an array that the loop writes"


def test_a_store_that_may_be_to_a_local_array_is_not_left_to_one_tile(queue):
    @numba_cuda.jit
    def source(a, log, flags, t):
        own = numba_cuda.local.array(2, np.uint32)
        own[0], own[1] = 1, 2
        (log if flags[0] else own)[t & 1] = t + 7
        a[20, 28] = own[0] + own[1]

    def step(t, a, b, log, flags):
        for name in ("mix", "back"):
            plane(queue, cuda(PRELUDE)[name], W, H, a, b)
        queue.launch(source, 1, 1, a, log, flags, t)

    host = grids("ab") | {name: np.zeros(2, np.uint32) for name in ("log", "flags")}
    assert decision(queue, step, host).endswith("follows a pointer that may or may not be to a local array")


def test_a_source_with_a_sine(queue):
    k = cuda(f"{PRELUDE} KERNEL source(T* a, int at, int t) {{ a[at] += (T)(100 + 99 * sinf(1e5f * t)); }}")

    def step(t, a, b):
        plane(queue, k["mix"], W, H, *in_turn(t, a, b))
        queue.launch(k["source"], 1, 1, in_turn(t, a, b)[1], 20 * W + 70, t)

    assert decision(queue, step, grids("ab")) == [4, 4]


@pytest.mark.parametrize(("sources", "across"), [("1, last = w - 2", 0), ("w - 2, last = 1", 2)], ids=["walls", "ring"])
def test_a_boundary_kernel_widens_the_halo_once(queue, monkeypatch, sources, across):
    k = cuda(f"""{PRELUDE} KERNEL ghosts(T* a, int w, int h) {{
        int first = {sources}; ID;
        if (i < h) a[i * w] = a[i * w + first], a[i * w + w - 1] = a[i * w + last];
    }}""")
    found = []
    monkeypatch.setattr(loops, "halos_of", lambda loop: found.append(halos_of(loop)) or found[-1])

    def step(_, a, b):
        queue.launch(k["ghosts"], 1, 64, a, W, H)
        plane(queue, k["mix"], W, H, a, b)
        plane(queue, k["back"], W, H, a, b)

    assert decision(queue, step, grids("ab")) == [4, 4]
    assert found[0][6] == ((6, 6), (6 + across, 6 + across))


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


@pytest.mark.parametrize(("first", "second", "gap"), [(W * H + 3, 1, 1), (1, 2, 2)], ids=["misaligned", "interleaved"])
def test_two_fields_in_one_allocation(queue, first, second, gap):
    kernel = cuda(f"""{PRELUDE} KERNEL spread(const T* a, T* b, int gap, int w, int h) {{
        XY;
        if (INSIDE) b[gap * AT] = a[gap * (AT - 1)] + 3 * a[gap * (AT + w)];
    }}""")["spread"]

    def step(t, both):
        plane(queue, kernel, W, H, *in_turn(t, both[first:], both[second:]), gap)

    assert decision(queue, step, grids(["both"], 2 * W * H + 3)) == [4, 4]


@pytest.mark.parametrize(("w", "h"), [(2, 2), (1, 50), (70, 2), (5, 7)])
def test_a_torus_that_is_smaller_than_the_halo(queue, w, h):
    kernel = cuda(f"""{PRELUDE} KERNEL around(const T* a, T* b, int w, int h) {{
        XY;
        int above = (y + h - 1) % h, below = (y + 1) % h;
        if (x < w && y < h) b[AT] = a[y * w + (x + 1) % w] + 3 * a[above * w + x] + 5 * a[below * w + x];
    }}""")["around"]
    assert decision(queue, lambda t, a, b: plane(queue, kernel, w, h, *in_turn(t, a, b)), grids("ab", h, w)) == [4, 4]


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2, 3, 4])
def test_tiles_that_stream_with_a_work_array_a_source_and_a_probe(queue, depth):
    """The last pass is shallower than its code, and stores the work array. Some tiles lie far from every edge."""
    k = cuda(f"""{PRELUDE}
    #define XYZ XY; int z = blockIdx.z, layer = w * h, at = z * layer + AT; if (!INSIDE || z < 1 || z > d - 2) return
    KERNEL flux(const T* a, T* f, int w, int h, int d) {{ XYZ; f[at] = 3 * a[at + layer + w] + a[at - layer - 1]; }}
    KERNEL gather(T* a, const T* f, int w, int h, int d) {{ XYZ; a[at] += 5 * f[at - layer] + f[at + 1]; }}
    KERNEL poke(T* a, int at, T* log, int t) {{ log[t] = a[at] += t; }}
    """)
    (d, h, w), steps = (44, 44, 72), 4 * depth - (depth > 1)

    def step(t, a, f, log):
        for name in ("flux", "gather"):
            queue.launch(k[name], (5, 11, d), (16, 4), a, f, w, h, d)
        queue.launch(k["poke"], 1, 1, a, (38 * h + 20) * w + 30, log, t)

    host, tiles = grids("af", d, h, w) | grids(["log"], steps), Tiles(depth, planes=14, narrowing=4)
    assert decision(queue, step, host, tiles, steps) == [depth] * 3 + [max(depth - 1, 1)]


@pytest.mark.parametrize("test", ["a < b", "a == first", "(size_t)a & 256"])
def test_a_kernel_that_looks_at_addresses_sees_its_arrays_own(queue, test):
    """Every other pass reads the second copies instead."""
    body = f"XY; if (INSIDE) b[AT] = CROSS(a, AT, w) + (({test}) ? 7 : 1);"
    kernel = cuda(f"{PRELUDE} KERNEL looks(const T* a, T* b, const T* first, int w, int h) {{ {body} }}")["looks"]
    start, results = grids("a", 2, H, W)["a"], []
    both = queue.array(start)
    for fuse in (False, True):
        queue.copy(both, queue.array(start))
        with forcing(Tiles(depth=4)), queue.fusion(fuse) as region:
            for t in range(STEPS):
                plane(queue, kernel, W, H, *in_turn(t, both[0], both[1]), both[0])
        results.append(both.numpy())
    np.testing.assert_array_equal(*results)
    assert [kernel.steps for kernel in region.report.kernels] == [4, 4]
