"""Numba's device arrays on cpu and sim."""

import gc
import os
import subprocess
import sys
import weakref

import numpy as np
import pytest
from numba import cuda
from numpy.testing import assert_allclose, assert_array_equal

import kfuse
from kfuse.backends.registry import default_is_on_the_host

pytestmark = pytest.mark.filterwarnings("ignore:.*Grid size", "ignore:.*Host array")
STANDS_IN = default_is_on_the_host()
PAIR = np.dtype([("count", np.int32), ("total", np.float64)], align=True)


@pytest.fixture(params=["cpu", "sim"])
def device(request, monkeypatch):
    if not STANDS_IN:
        pytest.skip("Numba has a GPU in this process")
    monkeypatch.setenv("KFUSE_DEVICE", request.param)
    return request.param


@cuda.jit
def scale(x, factor, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = factor * x[i]


def test_arrays_are_made_before_a_region_and_read_after_it(device):
    x = cuda.to_device(host := np.arange(1000.0))
    t, y = cuda.device_array_like(x), cuda.device_array(1000)
    with kfuse.fuse() as region:
        scale[4, 256](x, 2.0, t)
        scale[4, 256](t, 3.0, y)
    assert_array_equal(y.copy_to_host(), 6 * host)
    assert_array_equal(t.copy_to_host(), 2 * host)
    assert (region.queue.device.partition(":")[0], len(region.report.kernels)) == (device, 1)


def test_a_repeated_launch_with_a_tuple_of_arrays_is_not_checked_in_full(device, monkeypatch):
    @cuda.jit
    def add(y, term):
        y[cuda.grid(1)] += term[0][cuda.grid(1)] * term[1]

    x, y = cuda.to_device(np.arange(64.0)), cuda.to_device(np.zeros(64))
    with kfuse.fuse() as region:
        add[1, 64](y, (x, 2.0))
        monkeypatch.setattr(region.queue._scheduler, "submit", None)
        add[1, 64](y, (x, 3.0))
        monkeypatch.undo()
    assert_array_equal(y.copy_to_host(), 5 * np.arange(64))


def test_launches_outside_a_region_run_at_once(device):
    x, out = cuda.to_device(np.ones(300)), np.zeros(300)
    scale[2, 256](x, 2.0, x)
    scale.forall(300)(x, 3.0, out)
    cuda.synchronize()
    assert_array_equal(out, 6)


@pytest.mark.parametrize("order", "CF")
def test_an_array_keeps_its_layout(device, order):
    host = np.arange(12, dtype=np.int16).reshape(3, 4).copy(order)
    for array in cuda.to_device(host), cuda.device_array_like(host), cuda.device_array((3, 4), np.int16, order=order):
        assert (array.shape, array.strides, array.dtype) == (host.shape, host.strides, host.dtype)
        assert (array.size, array.ndim, len(array)) == (12, 2, 3)
        array.copy_to_device(host + 1)
        assert_array_equal(array.copy_to_host(np.empty_like(host)), host + 1)


def test_views_share_their_memory(device):
    array = cuda.to_device(host := np.arange(24.0).reshape(4, 6))
    assert (array[2, 3], array[-1][-2], array.reshape(-1)[7], array.ravel()[23]) == (15, 22, 7, 23)
    assert_array_equal(array[1:3, ::2].copy_to_host(), host[1:3, ::2])
    with kfuse.fuse():
        scale[1, 4](array[:, 1], 10.0, array[:, 2])
        scale[1, 6](array[0], 2.0, array.reshape(2, 12)[1, 6:])
    host[:, 2] = 10 * host[:, 1]
    host[3] = 2 * host[0]
    assert_array_equal(array, host)


def test_assignment(device):
    array, host = cuda.to_device(np.zeros((3, 4))), np.zeros((3, 4))
    for each in array, host:
        each[1, 2] = 5
        each[:, 0] = 1.5
        each[2] = np.arange(4.0)
        each[0, 1:] = each[2, :3]
    assert_array_equal(array.copy_to_host(), host)


def test_copies_keep_their_place_among_deferred_launches(device):
    x, y = cuda.to_device(np.ones(8)), cuda.device_array(8)
    with kfuse.fuse() as region:
        scale[1, 8](x, 2.0, x)
        fresh = cuda.to_device(np.full(8, 7.0))
        assert region.report.launches == 0
        y.copy_to_device(x)
        scale[1, 8](x, 3.0, x)
        assert x[0] == 6
        scale[1, 8](x, 1.0, fresh)
        x.copy_to_device(np.zeros(8))
    assert [each[7] for each in (x, y, fresh)] == [0, 2, 6]
    assert region.report.early_submissions == {"Numba's write": 2, "Numba's read": 1}


def test_streams_and_pinned_arrays(device):
    stream, host = cuda.stream(), cuda.pinned_array(8)
    host[:] = 1
    x = cuda.to_device(host, stream=stream)
    y = cuda.device_array_like(x, stream=cuda.default_stream())
    with kfuse.fuse() as region, stream.auto_synchronize():
        scale[1, 8, stream](x, 2.0, y)
        scale[1, 8, stream](y, 2.0, y)
    scale[1, 8, stream](y, 2.0, y)
    y.copy_to_host(host, stream=stream)
    stream.synchronize()
    assert_array_equal(host, 8)
    assert (len(region.report.kernels), region.report.early_submissions) == (1, {"Numba's synchronisation": 1})


def test_records_scalars_and_empty_arrays(device):
    @cuda.jit
    def tally(record, step):
        record.total += step[()]

    records, empty = cuda.to_device(np.ones(3, PAIR)), cuda.to_device(np.zeros(0))
    records[1]["count"] = 4
    tally[1, 1](records[1], cuda.to_device(1.5))
    scale[1, 1](empty, 2.0, empty)
    assert records.copy_to_host().tolist() == [(1, 1), (4, 2.5), (1, 1)]
    assert (records[1]["total"], empty.copy_to_host().shape) == (2.5, (0,))


def test_numbas_reduction_and_kfuses_calls_take_them(device):
    x, queue = cuda.to_device(np.arange(100.0)), kfuse.Queue()
    assert cuda.reduce(lambda a, b: a + b)(x) == 4950
    queue.fill(x[:50], 1.0)
    queue.launch(scale, 1, 128, x, 2.0, x)
    assert (x[49], queue.array(x)[50].item()) == (2, 100)


def test_they_are_recorded_but_not_read_meanwhile(device):
    x = cuda.to_device(np.ones(4))
    with kfuse.Queue().record() as graph:
        scale[1, 4](x, 2.0, x)
        with pytest.raises(kfuse.LaunchError, match="cannot be read while a graph is recorded"):
            x.copy_to_host()
    graph.replay(3)
    assert x[3] == 8


def test_mistakes_are_named(device):
    x = cuda.to_device(np.ones(4))
    with pytest.raises(IndexError):
        x[4]
    with pytest.raises(ValueError, match="incompatible shape"):
        x.copy_to_device(np.ones(5))
    with pytest.raises(kfuse.LaunchError, match="KFUSE_DEVICE"), kfuse.Queue("sim:sm_80").fusion():
        scale[1, 4](x, 2.0, x)
    assert cuda.is_cuda_array(x) and not hasattr(x, "__cuda_array_interface__")  # a GPU cannot use the address


def test_a_dropped_array_gives_its_memory_back(device):
    x = cuda.to_device(np.ones(4))
    scale[1, 4](x, 2.0, x)
    allocation = weakref.ref(kfuse.Queue().array(x)._view.start.allocation)
    del x
    gc.collect()
    assert allocation() is None


FRONT = """
import numpy as np
from numba import cuda

@cuda.jit
def flux(u, f):
    i = cuda.grid(1)
    if i < u.size - 1:
        f[i] = u[i + 1] - u[i]

@cuda.jit
def advance(u, f, rates):
    i = cuda.grid(1)
    if 0 < i < u.size - 1:
        u[i] += rates[0] * (f[i] - f[i - 1])

import kfuse
u, f, rates = cuda.to_device(np.arange(200.0) % 7), cuda.device_array(200), np.array([0.2])
def loop(steps):
    for _ in range(steps):
        flux[2, 128](u, f)
        advance[2, 128](u, f, rates)
loop(2)
with kfuse.fuse() as region:
    loop(6)
assert not region.report.early_submissions
print(*u.copy_to_host())
"""


def run_python(script, **settings):
    environment = {name: value for name, value in os.environ.items() if name != "KFUSE_DEVICE"} | settings
    command = [sys.executable, "-c", script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True, env=environment).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("first", "name"), [("import kfuse", "sim"), ("", "cpu")])
def test_a_script_runs_whichever_is_imported_first(first, name):
    u = np.arange(200.0) % 7
    for _ in range(8):
        u[1:-1] += 0.2 * np.diff(u, 2)
    assert_allclose(np.array(run_python(first + FRONT, KFUSE_DEVICE=name).split(), float), u, rtol=1e-13)


UNTOUCHED = """
import kfuse
from numba import cuda
from kfuse.backends.cuda.driver import gpu_count
from kfuse.interop.numba import private
places = private.CALL, private.FOR_ALL, private.SYNCHRONIZE, *private.LAUNCHES, *private.READS
print(any(getattr(*each).__code__.co_filename == private.__file__ for each in places), gpu_count.cache_info().currsize)
"""


@pytest.mark.parametrize("settings", [{"KFUSE_DEVICE": "cuda"}, pytest.param({}, marks=pytest.mark.gpu)])
def test_where_the_default_is_a_gpu_importing_neither_hooks_numba_nor_starts_the_driver(settings):
    assert run_python(UNTOUCHED, **settings) == "False 0\n"


WRAPPED = """
import kfuse
from numba import cuda
from kfuse.interop.numba import entries, private
setattr(*private.CALL, lambda *_: print("wrapped"))
entries.on_opening(is_forwarded=True)
getattr(*private.CALL)(None, (), None)
"""


def test_a_wrapper_of_numbas_launch_from_before_the_first_region_stays():
    assert run_python(WRAPPED, KFUSE_DEVICE="cuda") == "wrapped\n"
