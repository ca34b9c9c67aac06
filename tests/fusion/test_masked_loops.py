"""Time loops in which data, or an integer that changes, decides whether a site is written."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fuzz.running_loops import forcing, guessing
from fuzz.time_loops import Tiles
from harness import cuda, each, fused, gpu_fixture, ints, plane
from stores import tracing_stores

pytestmark = pytest.mark.filterwarnings("error::kfuse.errors.InternalErrorWarning")

W, H, STEPS = 300, 60, 8  # some tiles lie far from every edge
SOURCE = """
typedef unsigned T;
#define INSIDE (x > 0 && y > 0 && x < w - 1 && y < h - 1)
#define AT (y * w + x)
#define CROSS(a) (a[AT - 1] + 3 * a[AT + 1] + 5 * a[AT - w] + 8 * a[AT + w])
#define STEP(name) KERNEL name(const T* a, T* b, const T* mask, int t, int w, int h)
STEP(by_mask) { XY; if (INSIDE && mask[AT] & 1) b[AT] = CROSS(a); }
STEP(by_value) { XY; if (INSIDE && a[AT - 1] & 2) b[AT] = CROSS(a); }
STEP(by_window) { XY; if (INSIDE && y > t % 3 * 5) b[AT] = CROSS(a); }
STEP(only_at_first) { XY; if (INSIDE && t < 2 && mask[AT] & 1) b[AT] = CROSS(a); }
STEP(by_the_mask_alone) { XY; if (x < w && y < h && mask[AT]) b[AT] = CROSS(a); }
STEP(small) { XY; if (INSIDE) b[AT] = CROSS(a) >> 9 & 1; }
STEP(in_turns) { XY; if (INSIDE && a[AT] == t % 2) b[AT] = CROSS(b); }
STEP(by_parity) { XY; if (INSIDE && (x + y) % 2 == t % 2 && a[AT] & 1) b[AT] = CROSS(b); }
STEP(two_sites) {
    XY;
    if (INSIDE && !a[AT]) b[AT] = 7;
    if (INSIDE && a[AT + 1]) ((T*)mask)[AT + 1] += b[AT + 1];
}
STEP(by_rows) { XY; if (INSIDE && y < t) b[AT] = CROSS(a); }
STEP(copy_rows) { XY; if (INSIDE && y < t) b[AT] = a[AT]; }
KERNEL inlet(T* b, const T* mask, int n) { ID; if (i < n && mask[i] & 1) b[i] = mask[i]; }
"""

device = gpu_fixture()


@pytest.fixture
def k():
    """New kernels, since a device would keep the plans that another test has forced."""
    return cuda.__wrapped__(SOURCE)


def grids():
    return {name: ints(H, W, seed=seed).view(np.uint32) for seed, name in enumerate(["a", "b", "mask"])}


def swapping(queue, kernel, after=lambda b, mask: None):
    def script(a, b, mask):
        for t in range(STEPS):
            plane(queue, kernel, W, H, a, b, mask, t)
            after(b, mask)
            a, b = b, a

    return script


def passes(queue, script, host):
    with forcing(Tiles(depth=1, narrowing=2)), guessing():
        return [kernel.steps for kernel in fused(queue, script, **host).report.kernels]


@pytest.mark.parametrize("name", ["by_mask", "by_value", "by_window", "only_at_first"])
def test_a_masked_stencil_is_tiled(queue, k, name):
    assert passes(queue, swapping(queue, k[name]), grids()) == [2] * 4


def test_a_field_that_is_masked_only_at_an_edge_comes_home_whole(queue, k):
    """Inner tiles overwrite it unread, and with many zeros."""
    script = swapping(queue, k["small"], lambda b, mask: each(queue, k["inlet"], W, b, mask))
    assert passes(queue, script, grids()) == [2] * 4


@pytest.mark.parametrize(("name", "is_tiled"), [("by_parity", True), ("in_turns", False), ("two_sites", False)])
def test_threads_that_update_in_place_must_be_apart_by_their_indices(queue, k, name, is_tiled):
    def script(a, b, mask):
        for t in range(STEPS):
            plane(queue, k[name], W, H, a, b, mask, t % 2)

    with forcing(Tiles(depth=1)), guessing():
        report = fused(queue, script, **grids() | {"a": np.indices((H, W), np.uint32).sum(0, np.uint32) % 2}).report
    assert bool(report.scratch_bytes) == is_tiled
    assert is_tiled or f"not tiled: only data keeps the threads of {name} apart" in str(report)


@pytest.mark.parametrize("device", ["sim"])
def test_no_site_that_the_mask_spares_is_stored(queue, k):
    """Another stream may be filling it."""
    host = grids()
    arrays = {name: queue.array(data) for name, data in host.items()}
    with forcing(Tiles(depth=2)), guessing(), tracing_stores() as was_stored, queue.fusion() as region:
        swapping(queue, k["by_mask"])(**arrays)
    assert [kernel.steps for kernel in region.report.kernels] == [4, 4]
    for name in "ab":
        assert_array_equal(was_stored(arrays[name]), np.pad(host["mask"][1:-1, 1:-1] & 1 > 0, 1))


def test_an_array_that_may_end_early_is_not_loaded(queue, k):
    with forcing(Tiles(depth=2)):
        report = fused(queue, swapping(queue, k["by_mask"]), **grids()).report
    assert not report.scratch_bytes
    assert re.search(r"not tiled: whether by_mask writes \w+ depends on data", str(report))


def test_a_new_array_does_not_get_the_spared_sites_of_the_one_before(queue, k):
    def script(a, b, mask):
        old, *news = (queue.array(ints(H, W, seed=seed).view(np.uint32)) for seed in range(3, 4 + STEPS))
        for t in range(STEPS):
            plane(queue, k["by_mask"], W, H, old, old := news.pop(), mask, t)
        queue.copy(b, old)

    assert set(passes(queue, script, grids())) == {1}


def test_a_mask_that_keeps_reads_within_their_array_is_obeyed(queue, k):
    host = grids() | {"mask": np.pad(np.ones((H - 2, W - 2), np.uint32), 1)}
    assert passes(queue, swapping(queue, k["by_the_mask_alone"]), host) == [1] * STEPS


def test_replays_in_a_row_keep_within_arrays_that_are_shorter_than_their_grid(queue, k):
    """The plan of one replay knows each step's rows, but that of several does not."""
    results = []
    for fuse in (False, True):
        a, b, mask = map(queue.array, grids().values())
        with guessing(), queue.record(fuse) as graph:
            for rows in range(H - 8, H):
                plane(queue, k["by_rows"], W, 2 * H, a, b, mask, rows)
                plane(queue, k["copy_rows"], W, 2 * H, b, a, mask, rows)
        with forcing(Tiles(depth=2)), guessing():
            graph.replay(12)
        results.append(a.numpy())
    assert_array_equal(*results)
