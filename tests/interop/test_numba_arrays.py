"""Numba's device arrays and streams, and the kernels that run through Numba."""

import gc
import runpy
import threading
import time
import weakref

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda
from numba.cuda.random import create_xoroshiro128p_states, xoroshiro128p_uniform_float32
from numpy.testing import assert_array_equal

import harness
import kfuse

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*Grid size", "ignore:.*Host array")]
N = 1 << 16
BLOCKS = N // 256
SOURCE = """
KERNEL add_one(float* x, int n) { ID; if (i < n) x[i] += 1; }
KERNEL dawdle() { for (long long start = clock64(); clock64() - start < 40000000;) {} }
"""


@cuda.jit
def scale(x, factor, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = factor * x[i]


checked_scale = cuda.jit(debug=True, opt=False)(scale.py_func)


@pytest.fixture(autouse=True)
def _numpy_as_numba_knows_it():
    vars(np).setdefault("row_stack", np.vstack)


def unordered_stream():
    """Return a stream that CUDA does not order with the default one."""
    cuda.current_context()
    return cuda.external_stream(int(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)[1]))


@pytest.fixture(params=["default", "unordered"])
def queue(request):
    with kfuse.Queue("cuda", stream=unordered_stream() if request.param == "unordered" else None) as opened:
        yield opened


@pytest.fixture(params=["default", "blocking", "unordered"])
def stream(request):
    return {"default": cuda.default_stream, "blocking": cuda.stream, "unordered": unordered_stream}[request.param]()


def ones():
    made = cuda.to_device(np.ones(N, np.float32))
    cuda.synchronize()
    return made


def double(x, stream=0):
    scale[BLOCKS, 256, stream](x, np.float32(2), x)


def dawdle(queue):
    """Keep a queue's stream busy, so that whatever does not wait for it overtakes it."""
    queue.launch(harness.cuda(SOURCE)["dawdle"], 1, 1)


def twice(test):
    """Compiling and loading wait for the GPU, and would hide a missing order the first time."""
    test()
    test()


def test_launches_on_device_arrays_and_their_slices_fuse(queue):
    x = ones()
    with queue.fusion() as region:
        double(x[: N // 2])
        extra = cuda.to_device(np.zeros(4))
        assert cuda.is_cuda_array(x)
        double(x)
        harness.each(queue, harness.cuda(SOURCE)["add_one"], N, x)
    assert_array_equal(x.copy_to_host(), np.repeat([5, 3], N // 2))
    assert_array_equal(extra.copy_to_host(), 0)
    assert not region.report.early_submissions
    assert len(region.report.kernels) < region.report.launches == 3


def test_reads_and_writes_see_the_launches_before_them(queue):
    x, y = ones(), ones()

    @twice
    def _():
        with queue.fusion():
            x.copy_to_device(np.ones(N, np.float32))
            dawdle(queue)
            double(x)
            assert x[7] == 2
            double(x)
            y.copy_to_device(x)
            double(x)
            x[0] = 100
            double(x)
            dawdle(queue)
            double(y)
        assert_array_equal(x.copy_to_host()[:2], [200, 16])
        assert_array_equal(y.copy_to_host(), 8)


def test_launches_on_a_stream_fuse_and_keep_its_order(queue, stream):
    x, host, busy = ones(), cuda.pinned_array(N, np.float32), kfuse.Queue("cuda", stream=stream)

    @twice
    def _():
        host[:] = 3
        with queue.fusion() as region:
            dawdle(busy)
            x.copy_to_device(host, stream=stream)
            double(x, stream)
            double(x, stream)
        dawdle(queue)
        with queue.fusion():
            double(x, stream)
            x.copy_to_host(host, stream=stream)
            stream.synchronize()
            assert_array_equal(host, 24)
        assert len(region.report.kernels) == 1


class Handle(int):
    """`add_callback` in numba-cuda 0.30.4 asks a handle for this, which its own handles lack."""

    value = property(int)


def test_events_and_callbacks_come_after_pending_launches(queue, stream):
    x, called, (start, end) = ones(), [], (cuda.event(), cuda.event())

    @twice
    def _():
        with queue.fusion():
            start.record(stream)
            dawdle(queue)
            double(x, stream)
            end.record(stream)
            end.synchronize()
            assert start.elapsed_time(end) > 10
            began = time.perf_counter()
            dawdle(queue)
            type(stream)(Handle(stream.handle)).add_callback(lambda *_: called.append(time.perf_counter()))
            stream.synchronize()
            assert called.pop() - began > 0.01


def test_a_launch_on_another_thread_comes_in_order(queue):
    x = ones()
    with queue.fusion() as region:
        harness.each(queue, harness.cuda(SOURCE)["add_one"], N, x)
        thread = threading.Thread(target=double, args=(x,))
        thread.start()
        thread.join()
        harness.each(queue, harness.cuda(SOURCE)["add_one"], N, x)
    assert_array_equal(x.copy_to_host(), 5)
    assert region.report.early_submissions == {"Numba's own launch": 1}


def test_a_replay_waits_for_numbas_write(queue):
    x, source, busy = ones(), ones(), kfuse.Queue("cuda")
    with queue.record() as graph:
        double(x)

    @twice
    def _():
        dawdle(busy)
        x.copy_to_device(source)
        graph.replay()
        assert_array_equal(x.copy_to_host(), 2)


def test_a_dropped_input_is_read_whole_and_then_freed(queue):
    y = ones()
    with queue.fusion():  # compiling leaves Numba's own cycles, which hold that launch's arrays
        scale[BLOCKS, 256](y, np.float32(1), y)
    gc.disable()
    try:
        with queue.fusion():
            x = cuda.to_device(np.full(N, 3, np.float32))
            memory = weakref.ref(x.gpu_data)
            scale[BLOCKS, 256](x, np.float32(2), y)
            del x
            assert memory() is not None
        cuda.synchronize()
        assert memory() is None
    finally:
        gc.enable()
    assert_array_equal(y.copy_to_host(), 6)


def test_an_export_submits_and_later_launches_run_at_once(queue):
    cupy, x = pytest.importorskip("cupy"), ones()
    with queue.fusion() as region:
        dawdle(queue)
        double(x)
        alias = cupy.asarray(x)
        alias += 1
        double(x)
        assert_array_equal(alias.get(), 6)
    assert [refusal.reason for refusal in region.report.refusals].count(kfuse.Reason.FOREIGN_ARRAY) == 1


@pytest.mark.parametrize("wrap", [lambda x: x, cuda.as_cuda_array], ids=["bare", "wrapped"])
def test_a_cupy_operation_between_two_launches_sees_the_right_values(queue, wrap):
    x = pytest.importorskip("cupy").ones(N, np.float32)
    with queue.fusion():
        double(wrap(x))
        x += 1
        double(wrap(x))
        assert_array_equal(x.get(), 6)


def test_a_launch_on_a_cupy_array_is_left_to_numba_and_comes_after_what_is_pending(queue):
    y, x = pytest.importorskip("cupy").zeros(N, np.float32), ones()
    with queue.fusion() as region:
        dawdle(queue)
        double(x)
        scale[BLOCKS, 256](x, np.float32(3), y)
        assert_array_equal(y.get(), 6)
    last = region.report.refusals[-1]
    assert (last.reason, "cupy.ndarray" in last.detail) == (kfuse.Reason.FOREIGN_ARRAY, True)


@pytest.mark.parametrize("make", [cuda.managed_array, cuda.mapped_array])
def test_memory_that_the_host_can_read_runs_at_once(queue, make):
    x = make(1024, np.float32)
    x[:] = 1
    with queue.fusion() as region:
        double(x)
        queue.launch(scale, 4, 256, x, np.float32(2), x)
        assert region.report.launches == 2
        cuda.synchronize()
        assert_array_equal(np.asarray(x), 4)


def test_random_states_and_vectorize_agree_with_numba(queue):
    @cuda.jit
    def draw(states, out):
        out[cuda.grid(1)] = xoroshiro128p_uniform_float32(states, cuda.grid(1))

    @cuda.vectorize(["float32(float32, float32)"], target="cuda")
    def add(a, b):
        return a + b

    def script():
        draw[2, 32](create_xoroshiro128p_states(64, seed=1), out := cuda.device_array(64, np.float32))
        return add(out, cuda.as_cuda_array(cuda.to_device(np.ones(1, np.float32)))).copy_to_host()

    with queue.fusion() as region:
        caught = script()
    assert_array_equal(caught, script())
    assert region.report.launches == 2


def test_numbas_reads_and_writes_cannot_be_recorded(queue):
    x = ones()
    with queue.record() as graph:
        scale[BLOCKS, 256](cuda.to_device(np.full(N, 3, np.float32)), np.float32(2), x)
        x[0] = 7
        with pytest.raises(kfuse.LaunchError, match="cannot be read while a graph is recorded"):
            x.copy_to_host()
        with pytest.raises(kfuse.LaunchError, match=r"use queue\.copy"):
            x.copy_to_device(np.zeros(N, np.float32))
    assert_array_equal(x.copy_to_host(), 1)
    graph.replay()
    assert_array_equal(x.copy_to_host()[:2], [7, 6])


def test_what_kfuse_cannot_take_runs_through_numba_in_order(queue):
    x, y, host = ones(), queue.empty(N, np.float32), np.zeros(N, np.float32)
    with queue.fusion() as region:
        double(x)
        checked_scale[BLOCKS, 256](x, np.float32(3), y)
        queue.launch(checked_scale, BLOCKS, 256, y, np.float32(5), y)
        double(y)
        checked_scale[BLOCKS, 256](y, np.float32(1), host)
        assert_array_equal(host, 60)
    outside = [each.detail for each in region.report.refusals if each.reason is kfuse.Reason.FOREIGN_KERNEL]
    assert len(outside) == 3
    assert "debug=True" in outside[0]


def test_what_kfuse_cannot_take_is_recorded(queue):
    factors, x = cuda.to_device(np.float32([3])), ones()

    @cuda.jit
    def scale_by_global(x):
        x[cuda.grid(1)] *= factors[0]

    with queue.record() as graph:
        double(x)
        scale_by_global[BLOCKS, 256](x)
        double(x)
    assert_array_equal(x.copy_to_host(), 1)
    graph.replay(2)
    assert_array_equal(x.copy_to_host(), 144)


def test_numbas_errors_come_through(queue):
    @cuda.jit(debug=True, opt=False)
    def complain(x):
        if x[0] == 2:
            raise IndexError("two")

    x = ones()
    with queue.fusion():
        double(x)
        with pytest.raises(IndexError, match="two"):
            complain[1, 1](x)
        with pytest.raises(Exception, match="CUDA_ERROR_INVALID_VALUE"):
            scale[1, 2048](x, np.float32(2), x)


def test_a_cached_kernel_keeps_the_globals_that_numba_saved(queue, tmp_path):
    path, out = tmp_path / "saved.py", np.zeros(1)
    path.write_text("from numba import cuda\n@cuda.jit(cache=True)\ndef put(out):\n    out[0] = VALUE\n")
    for value in (1, 2):
        kernel = runpy.run_path(str(path), {"VALUE": value}, "__main__")["put"]
        with queue.fusion() as region, pytest.warns(match="Host array used"):
            kernel[1, 1](out)
        assert (out[0], region.report.refusals) == (1, [])


def test_a_queue_on_the_cpu_refuses_device_arrays():
    with kfuse.Queue("cpu").fusion(), pytest.raises(kfuse.LaunchError, match="cannot be used by a queue on 'cpu'"):
        double(ones())
