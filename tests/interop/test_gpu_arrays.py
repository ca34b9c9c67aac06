"""CuPy's and torch's arrays, in and out."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, each

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.gpu
N = 1 << 20
SOURCE = """
KERNEL scale(const float* x, float a, float* out, int n) { ID; if (i < n) out[i] = a * x[i]; }
KERNEL slowly_fill(float* out, float value, int n) {
    for (long long start = clock64(); clock64() - start < 20000000;) {}
    for (int i = threadIdx.x; i < n; i += blockDim.x) out[i] = value;
}
"""


@pytest.fixture
def queue():
    return kfuse.Queue("cuda")


def scale(queue, x, factor, out):
    return each(queue, cuda(SOURCE)["scale"], N, x, factor, out)


def slowly_fill(queue, out, value):
    queue.launch(cuda(SOURCE)["slowly_fill"], 1, 1024, out, value, N)


@pytest.mark.parametrize("opts_in", [False, True])
@pytest.mark.parametrize("stream", [None, "blocking", "non_blocking"])
def test_a_cupy_operation_between_two_launches_sees_the_right_values(opts_in, stream):
    with cupy.cuda.Stream(non_blocking=stream == "non_blocking") if stream else cupy.cuda.Stream.null as current:
        queue = kfuse.Queue("cuda", stream=current if opts_in else None)
        x = cupy.ones(N, np.float32)
        given = queue.array(x) if opts_in else x
        with queue.fusion():
            slowly_fill(queue, given, 3.0)
            if opts_in:
                queue.flush()
            x += 1
            scale(queue, given, 2.0, given)
        assert_array_equal(x.get(), 8)


def test_the_queue_waits_for_the_stream_that_produces_an_array(queue):
    producer, out = cupy.cuda.Stream(non_blocking=True), queue.zeros(N, np.float32)
    scale(queue, out, 1.0, out)
    with producer:
        x = cupy.zeros(N, np.float32)
        cupy.RawKernel('#define KERNEL extern "C" __global__ void\n#define ID int i = 0\n' + SOURCE, "slowly_fill")(
            (1,), (1024,), (x, np.float32(5), np.int32(N))
        )
        wrapped = queue.array(x)
    scale(queue, wrapped, 2.0, out)
    assert_array_equal(out.numpy(), 10)


@pytest.mark.parametrize("export", ["asarray", "from_dlpack"])
def test_an_export_is_ready_on_the_consumers_stream(queue, export):
    x = queue.zeros(N, np.float32)
    with cupy.cuda.Stream(non_blocking=True), queue.fusion():
        (cupy.zeros(N, np.float32) + 1).get()
        slowly_fill(queue, x, 4.0)
        assert_array_equal((getattr(cupy, export)(x) + 1).get(), 5)


def test_an_input_dropped_before_its_deferred_launch_is_read_whole(queue):
    out = queue.zeros(N, np.float32)
    with queue.fusion():
        scale(queue, queue.array(cupy.arange(N, dtype=np.float32)), 2.0, out)
        gc.collect()
        others = [cupy.full(N, -1, np.float32) for _ in range(3)]
    assert_array_equal(out.numpy(), 2 * np.arange(N, dtype=np.float32))
    assert all((other == -1).all() for other in others)


def test_wrapped_arrays_fuse_and_share_their_memory(queue):
    x, y = cupy.ones(N, np.float32), cupy.zeros(N, np.float32)
    with queue.fusion() as region:
        scale(queue, queue.array(x), 2.0, queue.array(y))
        scale(queue, queue.array(y), 3.0, queue.array(x))
    assert len(region.report.kernels) == 1
    assert_array_equal(x.get(), 6)
    assert cupy.asarray(queue.array(x[3:])).data.ptr == x.data.ptr + 12


def test_a_replay_takes_a_cupy_array(queue):
    x, other = cupy.ones(N, np.float32), cupy.full(N, 5, np.float32)
    with queue.record() as graph:
        field = kfuse.Param("field", x)
        scale(queue, field, 2.0, field)
    graph.replay(2)
    graph.replay(field=other)
    assert (float(x[-1]), float(other[-1])) == (4, 10)


def test_torch_tensors_go_in_and_out_under_another_stream(queue):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(N, device="cuda")
        x += 0
        with queue.fusion():
            slowly_fill(queue, x, 3.0)
            x += 1
            y = queue.empty(N, np.float32)
            scale(queue, queue.array(x), 2.0, y)
            assert (torch.from_dlpack(y) == 8).all()
        assert torch.from_dlpack(queue.array(x[::2])).data_ptr() == x.data_ptr()
    with pytest.raises(kfuse.LaunchError, match="detach"):
        queue.array(torch.ones(3, device="cuda", requires_grad=True))
    assert queue.array(torch.ones(3)).numpy().tolist() == [1, 1, 1]


def test_a_gpu_array_is_refused_by_a_queue_on_the_host():
    with pytest.raises(kfuse.LaunchError, match="ndarray cannot be used by a queue on 'cpu'"):
        kfuse.Queue("cpu").array(cupy.ones(3))
