from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, each
from kfuse.backends.cuda.local_memory import LocalMemory
from kfuse.backends.device import Call, Executable
from kfuse.backends.nvptx.resources import Resources

SOURCE = """
template <int WORDS> __device__ void histogram(int* x, int i) {
    int bins[WORDS];
    #pragma unroll 1
    for (int k = 0; k < WORDS; k++) bins[k] = k;
    x[i] = bins[x[i] % WORDS] + 1;
}
KERNEL roomy(int* x, int n) { ID; if (i < n) histogram<1024>(x, i); }
KERNEL vast(int* x, int n) { ID; if (i < n) histogram<130000>(x, i); }
KERNEL flip(const int* x, int* out, int n) { ID; if (i < n) out[i] = x[(int)(n - 1.0f - i)]; }
KERNEL hold(volatile int* gate) { for (long long start = clock64(); !*gate && clock64() - start < 1ll << 33;) {} }
"""
N = 256


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_report_says_what_the_driver_reserves(queue):
    x = queue.zeros(N, np.int32)
    with queue.fusion() as region:
        each(queue, cuda(SOURCE)["roomy"], N, x)
    assert_array_equal(x.numpy(), 1)
    (kernel,) = region.report.kernels
    assert kernel.local_bytes >= 4096 and region.report.reserved_bytes // kernel.local_bytes in range(16_384, 1 << 20)
    assert "iB of local memory" in str(region.report)


@pytest.fixture
def driver():
    state = SimpleNamespace(frame=1024, most=8192, growths=[])

    def set_limit(_, frame):
        state.growths.append(frame)
        state.frame = frame if frame <= state.most else state.frame
        return (cu.CUresult.CUDA_SUCCESS if frame <= state.most else cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)

    def succeed(*values):
        return lambda *_: (cu.CUresult.CUDA_SUCCESS, *values)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cu, "cuCtxGetLimit", lambda _: (0, state.frame))
        patch.setattr(cu, "cuCtxSetLimit", set_limit)
        patch.setattr(cu, "cuMemGetInfo", succeed(1 << 30, 1 << 31))
        for name in ("cuCtxSynchronize", "cuMemPoolTrimTo"):
            patch.setattr(cu, name, succeed())
        context = SimpleNamespace(call=lambda _, function, *arguments: function(*arguments)[-1])
        state.memory = LocalMemory(context, 1 << 18, None)
        yield state


def calls(*frames):
    return [Call(Executable(f"k{frame}", Resources("", 32, 0, frame)), (1, 1, 1), (1, 1, 1), 0, 0) for frame in frames]


def test_the_pool_grows_once_for_the_largest_frame(driver):
    for frames in ((0, 512), (2048, 4096, 0), (4096,)):
        driver.memory.reserve(calls(*frames))
    assert driver.growths == [4096]


def test_a_frame_that_does_not_fit_is_named(driver):
    with pytest.raises(kfuse.DeviceError, match=r"k16384 has 16,384 bytes .* 4.0 GiB .* 1.0 GiB are free"):
        driver.memory.reserve(calls(64, 16384))


@pytest.mark.gpu
def test_no_replay_after_the_first_waits_for_the_gpu():
    """A kernel holds the GPU until the host has got past the replays, or gives up after seconds."""
    queue, other, program = kfuse.Queue("cuda"), cu.cuStreamCreate(1)[1], cuda(SOURCE)
    x, y, gate = queue.zeros(N, np.int32), queue.zeros(N, np.int32), queue.array(np.ones(1, np.int32))
    with queue.record() as graph:
        each(queue, program["roomy"], N, x)
        each(queue, program["flip"], N, x, y)
    graph.replay()
    queue.launch(program["hold"], 1, 1, gate)
    queue.fill(gate, 0).wait()
    address = gate.__cuda_array_interface__["data"][0]
    held = queue.launch(program["hold"], 1, 1, gate)
    assert not held.done
    for _ in range(10):
        graph.replay()
    assert not held.done
    cu.cuMemcpyHtoDAsync(address, np.ones(1, np.int32), 4, other)
    assert_array_equal(y.numpy(), 11)


@pytest.mark.gpu
def test_a_kernel_that_cannot_fit_is_refused_and_the_others_run():
    queue, program = kfuse.Queue("cuda"), cuda(SOURCE)
    ballast, x, y = queue.array(np.zeros(1)), queue.zeros(N, np.int32), queue.zeros(N, np.int32)
    if cu.cuMemGetInfo()[2] > 128 << 30:  # room for the largest frame that a kernel may have
        ballast = queue.zeros(20 << 30, np.uint8)
    assert ballast[0].item() == 0
    with pytest.raises(kfuse.DeviceError, match="vast has 520,000 bytes of local memory"), queue.fusion():
        each(queue, program["vast"], N, x)
        each(queue, program["roomy"], N, y)
    assert_array_equal(y.numpy(), 1)
