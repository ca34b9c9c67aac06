"""A fault says where to look: on sim the kernel, the thread and the array, and on a GPU the launches under way."""

import subprocess
import sys

import numpy as np
import pytest
from cuda.bindings import driver as cu

import kfuse
from harness import cuda, each, environment_with_kfuse
from kfuse.backends.cuda import driver, recent_launches

SOURCE = """
KERNEL take(const int* table, const int* at, int* out, int n) { ID; if (i < n) out[i] = table[at[i]]; }
KERNEL put(const int* at, double* out, int n) { ID; if (i < n) out[at[i]] = 1; }
KERNEL bump(int* x, int n) { ID; if (i < n) x[i] += 1; }
KERNEL twice(const int* in, int* out, int n) { ID; if (i < n) out[i] = 2 * in[i]; }
KERNEL follow(int** pointers, int* out) { *out = **pointers; }
KERNEL signal_after_barrier(volatile int* flag) {
    if (threadIdx.x == 3) while (!*flag);
    __syncthreads();
    *flag = 1;
}
KERNEL grid_barrier(int* arrived) {
    if (threadIdx.x == 0) { atomicAdd(arrived, 1); while (atomicAdd(arrived, 0) < gridDim.x); }
    __syncthreads();
}
KERNEL signal_late(volatile int* flag, volatile int* work, int n) {
    if (threadIdx.x == 0) while (!*flag);
    if (threadIdx.x == 32) { for (int k = 0; k < n; k++) *work = k; *flag = 1; }
}
KERNEL keep_raising(int* most, int n) { for (int k = 0; k < n; k++) atomicMax(most, k & 1); }
"""


@pytest.fixture
def k():
    return cuda(SOURCE)


@pytest.fixture
def sim_queue():
    with kfuse.Queue("sim") as queue:
        yield queue


@pytest.mark.parametrize("index", [10, -1, 2**28, -(2**28)])
def test_a_stray_read_names_its_array_however_far_it_goes(sim_queue, k, index):
    at, table, out = sim_queue.array(np.int32([0, 1, index])), *(sim_queue.zeros(10, np.int32) for _ in range(2))
    message = rf"take, thread \(2, 0, 0\).* table\[{index}\] of take, .* 40 bytes, which holds table\[0\] to table\[9\]"
    with pytest.raises(kfuse.DeviceError, match=message):
        each(sim_queue, k["take"], 3, table, at, out)


def test_indices_count_from_the_view(sim_queue, k):
    message = r"write of 8 bytes.* out\[6\] of put, .* out\[-4\] to out\[5\]"
    with pytest.raises(kfuse.DeviceError, match=message), sim_queue.fusion():
        each(sim_queue, k["put"], 1, sim_queue.array(np.int32([6])), sim_queue.zeros(10, np.float64)[4:])


@pytest.mark.parametrize("n", [100, 1 << 20])
def test_a_fused_kernel_names_its_members(sim_queue, k, n):
    x, short, out = (sim_queue.zeros(size, np.int32) for size in (n, n - 1, n))
    message = rf"\(fused from bump, twice\), thread .* in\[{n - 1}\] of twice, .* in\[0\] to in\[{n - 2}\]"
    with pytest.raises(kfuse.DeviceError, match=message), sim_queue.fusion():
        each(sim_queue, k["bump"], n, out)
        each(sim_queue, k["twice"], n, short, out)
        each(sim_queue, k["twice"], n, out, x)


def test_a_replay_names_the_array(sim_queue, k):
    with sim_queue.record() as graph:
        each(sim_queue, k["twice"], 9, sim_queue.zeros(8, np.int32), out := sim_queue.zeros(9, np.int32))
    with pytest.raises(kfuse.DeviceError, match=r"in\[8\] of twice"):
        graph.replay()
    assert out.size == 9


def test_no_array_is_blamed_for_a_pointer_from_memory(sim_queue, k):
    with pytest.raises(kfuse.DeviceError, match=r"at 0x0, outside every live allocation$"), sim_queue.fusion():
        sim_queue.launch(k["follow"], 1, 1, sim_queue.zeros(1, np.uint64), sim_queue.zeros(1, np.int32))


@pytest.mark.parametrize(("name", "thread"), [("signal_after_barrier", 3), ("grid_barrier", 0)])
def test_a_wait_that_cannot_end_is_reported(sim_queue, k, name, thread):
    with pytest.raises(kfuse.DeviceError, match=rf"{name}, thread \({thread}, 0, 0\).* can never be passed"):
        sim_queue.launch(k[name], 2, 64, sim_queue.zeros(1, np.int32))


def test_long_work_is_not_taken_for_such_a_wait(sim_queue, k):
    flag, work, most = (sim_queue.zeros(1, np.int32) for _ in range(3))
    sim_queue.launch(k["signal_late"], 1, 64, flag, work, 300_000)
    sim_queue.launch(k["keep_raising"], 1, 1, most, 300_000)
    assert (flag.item(), work.item(), most.item()) == (1, 299_999, 1)


def test_the_drivers_error_names_the_latest_launches_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(cu, "cuGetErrorString", lambda _: (0, b"it failed"))
    monkeypatch.setattr(recent_launches, "_BY_STREAM", type(recent_launches._BY_STREAM)())
    launched = recent_launches.launches_on(1, None)
    launched.extend([("first", "second"), ("first",)])
    with pytest.raises(kfuse.DeviceError, match=r"ILLEGAL_ADDRESS\)\. .*: first; second\. "):
        driver.checked((cu.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,), "finish")
    with pytest.raises(kfuse.DeviceError, match=r"OUT_OF_MEMORY\)$"):
        driver.checked((cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY,), "allocate")
    launched.extend([("step",)] * 10_000)
    assert len(launched) == recent_launches.MOST_SUBMISSIONS
    assert ": step; earlier ones. " in recent_launches.name_recent_launches()


FAULTY = '''
import sys, numpy as np, kfuse
k = kfuse.Program.from_cuda("""
    __global__ void innocent(int* x) { x[threadIdx.x] = 1; }
    __global__ void bump(int* x) { x[threadIdx.x] += 1; }
    __global__ void follow(int** pointers) { **pointers = 1; }""")
queue = kfuse.Queue(sys.argv[2])
x, null = queue.zeros(32, np.int32), queue.zeros(1, np.uint64)
queue.launch(k["innocent"], 1, 32, x)
queue.wait()
try:
    with queue.record() if sys.argv[1] == "graph" else queue.fusion() as block:
        queue.launch(k["bump"], 1, 32, x)
        queue.launch(k["follow"], 1, 1, null)
    if sys.argv[1] == "graph":
        block.replay()
    queue.wait()
except kfuse.DeviceError as error:
    print(error, flush=True)
'''


@pytest.mark.parametrize("device", ["sim", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", ["region", "graph"])
def test_a_fault_names_the_launches_since_the_last_wait(device, way):
    """In a process of its own, since a fault ends the GPU's context."""
    command = [sys.executable, "-c", FAULTY, way, device]
    done = subprocess.run(command, env=environment_with_kfuse(), capture_output=True, text=True, timeout=120)
    assert "follow" in done.stdout, done.stderr
    assert "innocent" not in done.stdout
    assert device == "sim" or "Launched since the last wait" in done.stdout
