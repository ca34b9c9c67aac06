"""Several steps of a time loop run in one kernel, on tiles that overlap. The CPU does not do that.

The values are integers, in which a wrong one never fades. No test depends on how deep the planner's passes are.
"""

import itertools
import json
import re

import numpy as np
import pytest
from numba import cuda as numba_cuda
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, each, floats, fused, gpu_fixture, ints, plane
from kfuse import Param
from kfuse.backends.device import Stream
from kfuse.fusion.emission import writer
from kfuse.fusion.schedule import loops
from kfuse.report.wording import size
from stores import tracing_stores

W, H, STEPS = 152, 75, 12  # several tiles along each axis
SOURCE = """
typedef unsigned T;
#define INSIDE (x > 0 && y > 0 && x < w - 1 && y < h - 1)
#define AT (y * w + x)
#define CROSS(a, at, row) (a[at - 1] + 3 * a[at + 1] + 5 * a[at - row] + 8 * a[at + row])
KERNEL mix(const T* a, T* b, T add, int w, int h) { XY; if (INSIDE) b[AT] = CROSS(a, AT, w) + add; }
KERNEL back(T* a, const T* b, int w, int h) { XY; if (INSIDE) a[AT] = b[AT]; }
KERNEL down(T* e, const T* m, int w, int h) { XY; if (x < w && y > 0 && y < h) e[AT] += 3 * m[AT] - m[AT - w]; }
KERNEL right(T* m, const T* e, int w, int h) { XY; if (x < w - 1 && y < h) m[AT] += 2 * e[AT + 1] - e[AT]; }
KERNEL heat(const float* a, float* b, float rate, int w, int h) {
    XY;
    if (INSIDE) b[AT] = a[AT] + rate * (a[AT - 1] + a[AT + 1] + a[AT - w] + a[AT + w] - 4 * a[AT]);
}
KERNEL ghosted(const T* a, T* b, int w, int h) {
    XY;
    int row = w + 2, at = (y + 1) * row + x + 1;
    if (x < w && y < h) b[at] = CROSS(a, at, row);
}
KERNEL coloured(T* a, int colour, int w, int h) { XY; if (INSIDE && (x + y) % 2 == colour) a[AT] += CROSS(a, AT, w); }
KERNEL source(T* a, int at, int step) { a[at] += step * step; }
KERNEL probe(const T* a, int at, T* log, int step) { log[step] = a[at]; }
KERNEL line(const T* a, T* b, int n) { ID; if (i > 1 && i < n - 1) b[i] = a[i - 2] + 3 * a[i] + 5 * a[i + 1]; }
KERNEL seven(const T* a, T* b, int w, int h, int d) {
    XY;
    int z = blockIdx.z, layer = w * h, at = z * layer + AT;
    if (INSIDE && z > 0 && z < d - 1) b[at] = CROSS(a, at, w) + 7 * a[at - layer] + 9 * a[at + layer];
}

__device__ int wrap(int at, int size) { return (at + size) % size; }
__device__ int clamp(int at, int size) { return max(min(at, size - 1), 0); }
__device__ int mirror(int at, int size) { return at < 0 ? -at : at >= size ? 2 * size - 2 - at : at; }
#define AROUND(edge) \\
    if (x < w && y < h) b[AT] = a[y * w + edge(x - 1, w)] + 3 * a[y * w + edge(x + 1, w)] \\
                              + 5 * a[edge(y - 1, h) * w + x] + 8 * a[edge(y + 1, h) * w + x]
KERNEL periodic(const T* a, T* b, int w, int h) { XY; AROUND(wrap); }
KERNEL clamped(const T* a, T* b, int w, int h) { XY; AROUND(clamp); }
KERNEL mirrored(const T* a, T* b, int w, int h) { XY; AROUND(mirror); }

KERNEL by_table(const T* a, T* b, T* other, int w, int h) { XY; if (INSIDE) b[AT] = other[CROSS(a, AT, w) & 63]; }
KERNEL counting(const T* a, T* b, T* other, int w, int h) { XY; if (INSIDE) atomicAdd(other, b[AT] = a[AT - w]); }
KERNEL where_odd(const T* a, T* b, T* other, int w, int h) { XY; if (INSIDE && a[AT] & 1) b[AT] = a[AT - w]; }
KERNEL far(const T* a, T* b, T* other, int w, int h) { XY; if (INSIDE) b[AT] = a[AT - 1] + a[(h - y) * w - x]; }
KERNEL trapping(const T* a, T* b, T* other, int w, int h) { XY; if (INSIDE && (b[AT] = a[AT - w]) == 5000) __trap(); }
KERNEL shuffling(const T* a, T* b, T* other, int w, int h) {
    XY;
    T beside = __shfl_xor_sync(~0u, INSIDE ? a[AT - w] : 0, 1);
    if (INSIDE) b[AT] = a[AT + w] + beside;
}
"""
NOT_TILED = "; the loop is not tiled: "


@pytest.fixture(scope="module")
def k():
    return cuda(SOURCE)


device = gpu_fixture()


def grids(names, *shape):
    return {name: ints(*shape or (H, W), seed=seed).view(np.uint32) for seed, name in enumerate(names)}


def swapping(step, steps=STEPS):
    """Return the script that calls `step(t, old, new, **others)` with two buffers in turn."""

    def script(a, b, **others):
        for t in range(steps):
            step(t, *((b, a) if t % 2 else (a, b)), **others)

    return script


def mixing(queue, k, steps=STEPS):
    return swapping(lambda _, a, b: plane(queue, k["mix"], W, H, a, b, 1), steps)


def steps_in_tiles(report):
    return sum(kernel.steps for kernel in report.kernels if kernel.steps > 1)


def tiled(queue, script, **host):
    """Like `fused`, and insist that all of `STEPS` steps run in tiles."""
    result = fused(queue, script, **host)
    assert sum(kernel.steps for kernel in result.report.kernels) == STEPS, result.report
    assert result.report.scratch_bytes > 0
    return result


def test_swapped_buffers_keep_their_own_edges(queue, k):
    host = grids("ab")
    result = tiled(queue, mixing(queue, k), **host)
    for name, before in host.items():
        assert_array_equal(getattr(result, name)[[0, -1]], before[[0, -1]])
        assert_array_equal(getattr(result, name)[:, [0, -1]], before[:, [0, -1]])


def copying_back(queue, k):
    def script(a, work):
        for _ in range(STEPS):
            plane(queue, k["mix"], W, H, a, work, 1)
            plane(queue, k["back"], W, H, a, work)

    return script


def test_a_work_array_is_right_at_the_end_and_has_no_second_copy(queue, k):
    result = tiled(queue, copying_back(queue, k), **grids(["a", "work"]))
    assert_array_equal(result.work[1:-1, 1:-1], result.a[1:-1, 1:-1])
    assert result.report.scratch_bytes < 1.1 * result.a.nbytes
    assert result.report.eliminated_bytes == 0


def test_a_work_array_that_nobody_reads_is_eliminated(queue, k):
    result = tiled(queue, lambda a: copying_back(queue, k)(a, queue.empty_like(a)), **grids("a"))
    assert result.report.eliminated_bytes >= result.a[1:-1, 1:-1].nbytes


def updating(queue, k, e, m):
    plane(queue, k["down"], W, H, e, m)
    plane(queue, k["right"], W, H, m, e)


def test_updates_in_place(queue, k):
    def script(e, m):
        for _ in range(STEPS):
            updating(queue, k, e, m)

    tiled(queue, script, **grids("em"))


@pytest.mark.parametrize("edge", ["periodic", "clamped", "mirrored"])
def test_edges_that_read_the_grid_itself(queue, k, edge):
    tiled(queue, swapping(lambda _, a, b: plane(queue, k[edge], W, H, a, b)), **grids("ab"))


def test_one_dimension(queue, k):
    tiled(queue, swapping(lambda _, a, b: each(queue, k["line"], a.size, a, b)), **grids("ab", 3001))


def test_three_dimensions(queue, k):
    def step(_, a, b):
        queue.launch(k["seven"], (3, 6, 20), (16, 4), a, b, 40, 21, 20)

    tiled(queue, swapping(step), **grids("ab", 20, 21, 40))


def test_rows_of_n_plus_2_elements(queue, k):
    tiled(queue, swapping(lambda _, a, b: plane(queue, k["ghosted"], 128, 64, a, b)), **grids("ab", 66, 130))


def test_each_step_has_its_own_integer(queue, k):
    tiled(queue, swapping(lambda t, a, b: plane(queue, k["mix"], W, H, a, b, t * t % 11)), **grids("ab"))


def test_each_step_has_its_own_float_and_new_ones_need_no_new_kernel(queue, k):
    def compiles_with(rates):
        script = swapping(lambda t, a, b: plane(queue, k["heat"], W, H, a, b, rates[t]))
        tiled(queue, script, a=floats(H, W), b=floats(H, W, seed=1))
        return kfuse.stats().compiles

    assert compiles_with(0.1 * floats(STEPS)) == compiles_with(0.1 * floats(STEPS, seed=1))


def test_a_source_and_a_probe_run_within_the_tiles(queue, k):
    def script(e, m, log):
        for t in range(STEPS):
            updating(queue, k, e, m)
            queue.launch(k["source"], 1, 1, m, 40 * W + 70, t)
            queue.launch(k["probe"], 1, 1, e, 42 * W + 68, log, t)

    assert tiled(queue, script, **grids("em"), log=np.zeros(STEPS, np.uint32)).log.all()


@pytest.mark.parametrize("steps", [3, 13, 99])
def test_an_odd_number_of_steps_ends_in_the_right_buffer(queue, k, steps):
    report = fused(queue, mixing(queue, k, steps), **grids("ab")).report
    assert sum(kernel.steps for kernel in report.kernels) == steps
    assert steps < 8 or steps_in_tiles(report) > 0.8 * steps


@pytest.mark.parametrize("sweeps", [24, 25])
def test_sweeps_whose_colour_is_an_argument(queue, k, sweeps):
    def script(a):
        for sweep in range(sweeps):
            plane(queue, k["coloured"], W, H, a, sweep % 2)

    assert steps_in_tiles(fused(queue, script, **grids("a")).report) == 24


@numba_cuda.jit
def relax(a, b, rate):
    x, y = numba_cuda.grid(2)
    if 0 < x < a.shape[0] - 1 and 0 < y < a.shape[1] - 1:
        b[x, y] = a[x, y] + rate * (a[x - 1, y] + a[x + 1, y] + a[x, y - 1] + a[x, y + 1])


def test_a_numba_loop_whose_first_index_is_the_threads_x(queue):
    script = swapping(lambda t, a, b: queue.launch(relax, (10, 19), (8, 8), a, b, np.float32(t / 50)))
    tiled(queue, script, a=floats(H, W), b=floats(H, W, seed=1))


@pytest.mark.parametrize("device", ["sim"])
def test_tiles_write_no_byte_that_the_launches_leave_alone(queue, k):
    """Another stream may be filling the rest, so storing the old value would be wrong too."""
    arrays = {name: queue.array(data) for name, data in grids(["a", "work"]).items()}
    with tracing_stores() as was_stored, queue.fusion() as region:
        copying_back(queue, k)(**arrays)
    assert steps_in_tiles(region.report) == STEPS
    for array in arrays.values():
        assert_array_equal(was_stored(array), np.pad(np.ones((H - 2, W - 2), bool), 1))


# Reports


def test_the_report_has_the_steps_and_the_scratch_in_each_form(queue, k):
    report = tiled(queue, copying_back(queue, k), **grids(["a", "work"])).report
    assert [position for kernel in report.kernels for position in kernel.members] == list(range(2 * STEPS))
    assert all(kernel.member_names == ("mix", "back") * kernel.steps for kernel in report.kernels)
    data = json.loads(json.dumps(report.to_dict()))
    assert [kernel["steps"] for kernel in data["kernels"]] == [kernel.steps for kernel in report.kernels]
    assert data["scratch_bytes"] == report.scratch_bytes
    assert f" {report.kernels[0].steps} steps of mix + back " in str(report)
    assert f"time loops borrow {size(report.scratch_bytes)} for second copies" in str(report)


@pytest.mark.parametrize(("device", "steps"), [("sim", 1), ("cpu", STEPS)])
def test_without_tiles_a_kernel_is_one_step_and_nothing_is_borrowed(queue, k, steps):
    report = fused(queue, mixing(queue, k, steps), **grids("ab")).report
    assert ([kernel.steps for kernel in report.kernels], report.scratch_bytes) == ([1] * steps, 0)
    assert not re.search("steps of|borrow|tiled", str(report))


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("by_table", "in by_table, an index depends on an array that the loop writes"),
        ("counting", "counting has an atomic on other"),
        ("where_odd", "whether where_odd reads a depends on data"),
        ("far", r"far reads a more than \d+ sites from its own"),
        ("trapping", "trapping can print or abort"),
        ("shuffling", "shuffling has .*shfl"),
    ],
)
def test_a_refusal_says_why_the_loop_is_not_tiled(queue, k, name, why):
    script = swapping(lambda _, a, b, other: plane(queue, k[name], W, H, a, b, other), 6)
    report = fused(queue, script, **grids("ab"), **grids(["other"], 64)).report
    assert (steps_in_tiles(report), report.scratch_bytes) == (0, 0)
    (detail,) = (refusal.detail for refusal in report.refusals if NOT_TILED in refusal.detail)
    assert re.search(NOT_TILED + why, detail)
    assert detail in str(report)


# Scratch memory


def in_a_region(queue, script, **arrays):
    with queue.fusion() as region:
        script(**arrays)
    return region.report


def replayed(queue, script, **arrays):
    with queue.record() as graph:
        script(**arrays)
    graph.replay()
    return graph.report


def by(run, queue, script, host):
    """Return the report of a run that leaves the bits of the launches as written."""
    plain, arrays = ({name: queue.array(data) for name, data in host.items()} for _ in range(2))
    with queue.fusion(False):
        script(**plain)
    report = run(queue, script, **arrays)
    for name in host:
        assert_array_equal(arrays[name].numpy(), plain[name].numpy(), name)
    return report


@pytest.mark.parametrize("run", [in_a_region, replayed])
def test_without_scratch_the_loop_runs_as_written_and_is_tiled_again_later(queue, k, monkeypatch, run):
    with monkeypatch.context() as patch:
        patch.setattr(Stream, "borrow_scratch", lambda *_: False)
        report = by(run, queue, mixing(queue, k), grids("ab"))
    assert (len(report.kernels), report.scratch_bytes) == (STEPS, 0)
    assert re.search("no room for .* of second copies", str(report))
    assert steps_in_tiles(by(run, queue, mixing(queue, k), grids("ab"))) == STEPS


def test_independent_loops_take_turns_with_the_scratch(queue, k):
    """A CUDA graph would run kernels with no edge between them at the same time."""

    def script(a, b, c, d):
        mixing(queue, k)(a, b)
        mixing(queue, k)(c, d)

    report = by(replayed, queue, script, grids("abcd"))
    assert steps_in_tiles(report) == 2 * STEPS
    assert list(report.edges) == list(itertools.pairwise(range(len(report.kernels))))


def limit_memory(queue, monkeypatch, room):
    """Let the queue's stream allocate only so many more bytes."""
    stream, live = queue._scheduler.stream, {}
    allocate, free = stream.allocate, stream.free

    def limited(nbytes):
        if sum(live.values()) + nbytes > room:
            raise kfuse.DeviceError("out of memory")
        live[address := allocate(nbytes)] = nbytes
        return address

    monkeypatch.setattr(stream, "allocate", limited)
    monkeypatch.setattr(stream, "free", lambda address: (live.pop(address, None), free(address)))


@pytest.mark.parametrize("run", [in_a_region, replayed])
@pytest.mark.parametrize("has_room_for_both", [False, True])
def test_scratch_never_takes_the_room_of_the_programs_arrays(queue, k, monkeypatch, run, has_room_for_both):
    def script(a, b, late):
        mixing(queue, k)(a, b)
        queue.launch(k["probe"], 1, 1, a, W + 1, late, 0)

    host = grids("ab")
    wanted = fused(queue, script, **host, late=np.zeros(1, np.uint32))
    arrays, scratch = {name: queue.array(data) for name, data in host.items()}, wanted.report.scratch_bytes
    limit_memory(queue, monkeypatch, 2 * scratch - (not has_room_for_both))
    late = queue.empty(scratch // 4, np.uint32)  # it has no memory until a kernel needs it
    assert run(queue, script, **arrays, late=late).scratch_bytes == scratch * has_room_for_both
    assert_array_equal(arrays["a"].numpy(), wanted.a)
    assert_array_equal(late[:1].numpy(), wanted.late)
    if has_room_for_both:
        assert not queue.zeros(scratch, np.uint8).numpy().any()  # the scratch has been given back


# Graphs of a few steps


def replays(queue, record, host, times, **params):
    """Return the report of some replays, which leave the same bits as those of a graph that is not fused."""
    results = []
    for fuse in (False, True):
        arrays = {name: queue.array(data) for name, data in host.items()}
        with queue.record(fuse) as graph:
            record(**arrays)
        with queue.fusion() as region:
            graph.replay(times, **params)
        results.append([array.numpy() for array in arrays.values()])
    assert_array_equal(*results)
    return region.report


@pytest.mark.parametrize(("steps", "times"), [(1, 8), (1, 9), (2, 0), (2, 1), (2, 7), (2, 8), (2, 55)])
def test_replays_in_a_row_are_tiled(queue, k, steps, times):
    record = mixing(queue, k, 2) if steps == 2 else lambda a, b: updating(queue, k, a, b)
    report = replays(queue, record, grids("ab"), times)
    assert report.launches == 2 * times
    assert times < 8 or steps_in_tiles(report) >= steps * times / 2


@pytest.mark.parametrize("times", [1, 7, 8, 55])
@pytest.mark.parametrize("kind", ["fixed", "list", "range"])
def test_replays_with_params_are_tiled(queue, k, kind, times):
    def record(a, b):
        plane(queue, k["mix"], W, H, a, b, Param("first", 0))
        plane(queue, k["mix"], W, H, b, a, Param("second", 0))

    first = {"fixed": 3, "list": [t * t % 11 for t in range(times)], "range": range(times)}[kind]
    report = replays(queue, record, grids("ab"), times, first=first, second=5)
    assert report.launches == 2 * times
    assert times < 8 or steps_in_tiles(report) >= times


def test_replays_whose_probe_takes_the_steps_number_are_tiled(queue, k):
    def record(a, work, log):
        plane(queue, k["mix"], W, H, a, work, 1)
        plane(queue, k["back"], W, H, a, work)
        queue.launch(k["probe"], 1, 1, a, 42 * W + 68, log, Param("step", 0))

    host = grids(["a", "work"]) | {"log": np.zeros((H, W), np.uint32)}
    assert steps_in_tiles(replays(queue, record, host, 150, step=range(150))) == 144


@pytest.mark.parametrize("steps", [2, 6])
def test_a_refusal_says_why_replays_are_not_tiled(queue, k, steps):
    record = swapping(lambda _, a, b, other: plane(queue, k["where_odd"], W, H, a, b, other), steps)
    for _ in range(2):  # the second graph finds the plans of the first
        report = replays(queue, record, grids(["a", "b", "other"]), 12)
        (detail,) = {refusal.detail for refusal in report.refusals if NOT_TILED in refusal.detail}
        assert detail.partition(NOT_TILED)[2] == "whether where_odd reads a depends on data"


def test_replays_on_other_arrays_are_right(queue, k):
    host = grids("abc")
    wanted = fused(queue, mixing(queue, k, 24), a=host["c"], b=host["b"])
    a, b, c = map(queue.array, host.values())
    with queue.record() as graph:
        mixing(queue, k, 2)(Param("a", a), b)
    graph.replay(12, a=c)
    assert_array_equal([a.numpy(), b.numpy(), c.numpy()], [host["a"], wanted.b, wanted.a])


# KFUSE_VERIFY


@pytest.mark.parametrize("run", [in_a_region, replayed])
def test_verifying_lets_a_tiled_loop_pass(device, k, monkeypatch, run):
    monkeypatch.setenv("KFUSE_VERIFY", "1")
    queue = kfuse.Queue(device)
    assert steps_in_tiles(by(run, queue, copying_back(queue, k), grids(["a", "work"]))) == STEPS


@pytest.mark.usefixtures("plans_here")
def test_verifying_catches_a_stale_work_array(monkeypatch):
    monkeypatch.setenv("KFUSE_VERIFY", "1")
    monkeypatch.setattr(loops, "_kept", lambda *_: ())
    queue, k = kfuse.Queue("sim"), cuda(f"{SOURCE}// stale")  # new kernels have no plans yet
    with pytest.raises(kfuse.Error, match=r"fusing mix \+ back .* changes byte \d+ of back's b"):
        by(in_a_region, queue, copying_back(queue, k), grids(["a", "work"]))


@pytest.mark.usefixtures("plans_here")
def test_each_tile_is_dumped_once(monkeypatch):
    stages = []
    monkeypatch.setattr(writer, "dump", lambda _kernel, stage, _code: stages.append(stage))
    queue, k = kfuse.Queue("sim"), cuda(f"{SOURCE}// dumped")  # new kernels have no plans yet
    by(in_a_region, queue, copying_back(queue, k), grids(["a", "work"]))
    assert stages.count("fuse.1-clean_up.ll") == stages.count("fuse.0-merge.ll") > 0


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_struct_after_four_bytes_is_read_at_its_aligned_offset(queue):
    """A table of scalars is such a struct. In PTX it is an array of bytes, whose type does not say its alignment."""
    source = """struct Table { double rows[3]; };
    KERNEL pick(double* out, int row, Table table) { *out = table.rows[row]; }"""
    out, table = queue.zeros(1, np.float64), np.array(([1.5, 2.5, 3.5],), [("rows", "f8", 3)])[()]
    queue.launch(cuda(source)["pick"], 1, 1, out, 1, table)
    assert out.item() == 2.5
