"""Finalisers during another library's capture, and per-thread default streams."""

import gc
import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver as cu

import kfuse
from harness import environment_with_kfuse
from kfuse.backends.cuda.driver import checked, explicit_stream


def test_default_streams_get_a_handle_that_means_the_same_everywhere():
    assert [int(explicit_stream(each)) for each in (None, 0, 1, 2, 4096)] == [1, 1, 1, 1, 4096]


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [0, 1], ids=["blocking", "non-blocking"])
@pytest.mark.parametrize("is_the_queues", [False, True])
def test_dropping_things_breaks_no_capture(flags, is_the_queues):
    cupy, first = pytest.importorskip("cupy"), kfuse.Queue("cuda")
    stream = checked(cu.cuStreamCreate(flags), "create a stream")
    queue = kfuse.Queue("cuda", stream=int(stream)) if is_the_queues else first
    program = kfuse.Program.from_cuda("__global__ void k(int* x) { *x = 7; }")
    held = [program, queue.array(np.zeros(4, np.int32)), queue.array(cupy.zeros(4, np.int32))]
    with queue.record() as graph:
        for array in held[1:]:
            queue.launch(program["k"], 1, 1, array)
    graph.replay().wait()
    checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL), "capture")
    del held, program, graph, array
    gc.collect()
    gc.collect()
    captured = checked(cu.cuStreamEndCapture(stream), "end the capture")
    assert checked(cu.cuGraphGetNodes(captured, 0), "count nodes") == 0
    assert queue.array(np.arange(3)).numpy().tolist() == [0, 1, 2]


PER_THREAD = """
import sys, numpy as np, kfuse
from concurrent.futures import ThreadPoolExecutor
source = "__global__ void k(int* x) { for (auto t = clock64(); clock64() - t < 1e8;); ++*x; }"
slow = kfuse.Program.from_cuda(source)["k"]
queue, other = kfuse.Queue("cuda", stream=int(sys.argv[1])), ThreadPoolExecutor(1)
x = queue.array(np.zeros(1, np.int32))
other.submit(queue.launch, slow, 1, 1, x).result()
print(x.item())
with queue.record() as graph:
    for _ in range(2):
        queue.launch(slow, 1, 1, x)
other.submit(graph.replay).result()
print(x.item())
"""


@pytest.mark.gpu
@pytest.mark.parametrize(("stream", "setting"), [("0", "1"), ("2", "0")])
def test_a_read_follows_another_threads_launch_on_a_default_stream(stream, setting):
    environment = environment_with_kfuse() | {"CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM": setting}
    assert subprocess.check_output([sys.executable, "-c", PER_THREAD, stream], env=environment).split() == [b"1", b"3"]
