"""Addresses inside a struct are like any others."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, floats
from kfuse import Param

N = 512
SOURCE = """
struct View { float* data; long long size; };
struct Job { char tag; View in, out; float factor; float* unused; };
struct Many { float* planes[3]; };
KERNEL twice(View x, View y) { ID; if (i < y.size) y.data[i] = x.data ? 2 * x.data[i] : -1; }
KERNEL scale(Job job) { ID; if (i < job.out.size) job.out.data[i] = job.factor * job.in.data[i] + job.tag; }
KERNEL pick(Many many, int which, float* out) { ID; out[i] = many.planes[which][i]; }
KERNEL backwards(View end, float* out) { ID; out[i] = end.data[-1 - i]; }
KERNEL stash(View x, float** slot) { *slot = x.data; }
KERNEL follow(float** slot, float* out) { ID; out[i] = (*slot)[i]; }
"""
View = collections.namedtuple("View", "data size")


@pytest.fixture
def run(queue):
    return lambda name, *args: queue.launch(cuda(SOURCE)[name], *((1, 1) if name == "stash" else (4, 128)), *args)


@pytest.fixture
def host():
    return floats(N)


def address_of(array):
    return (
        array.__cuda_array_interface__["data"][0]
        if hasattr(array, "__cuda_array_interface__")
        else np.from_dlpack(array).ctypes.data
    )


def record(array, shift=0):
    return np.array((address_of(array) + shift, N), "u8,i8")[()]


def test_arrays_in_tuples_fuse_and_are_eliminated(queue, run, x, y, host):
    for factor in (2.0, 0.5, 4.0):
        with queue.fusion() as region:
            t = queue.empty_like(x)
            run("twice", View(x, N), (t, N))
            run("scale", (1, (t, N), View(y, N), factor, None))
            del t
        assert (len(region.report.kernels), region.report.eliminated_bytes) == (1, x.nbytes)
        assert_array_equal(y.numpy(), np.float32(factor) * (2 * host) + 1)


def test_a_repeated_tuple_takes_the_quick_way_and_a_null_field_is_told_apart(queue, run, x, y, host, monkeypatch):
    for source in (x, None):
        run("twice", (source, N), (y, N))
    monkeypatch.setattr("kfuse.scheduler.queue.lay_out", None)
    run("twice", (x[1:], N), (y, N - 1))
    assert_array_equal(y.numpy(), [*2 * host[1:], -1])


def test_a_param_in_a_tuple_is_replaced(queue, run, x, y, host):
    with queue.record() as graph:
        run("scale", (0, (Param("source", x), N), (y, N), Param("factor", 1.0), y))
    graph.replay(factor=4.0)
    assert_array_equal(y.numpy(), 4 * host)
    graph.replay(source=queue.array(-host))
    assert_array_equal(y.numpy(), -host)


@pytest.mark.parametrize("name", ["pick", "stash"])
def test_an_array_that_a_kernel_reaches_unseen_is_stored(queue, run, x, y, host, name):
    with queue.fusion():
        t = queue.empty_like(x)
        run("twice", (x, N), (t, N))
        if name == "pick":
            run("pick", ((x, t, None),), 1, y)
        else:
            run("stash", (t, N), slot := queue.empty(1, np.uint64))
            run("follow", slot, y)
        del t
    assert_array_equal(y.numpy(), 2 * host)


def test_addresses_in_records_fuse(queue, run, x, y, host):
    t = queue.zeros_like(x)
    records = [record(each) for each in (x, t, y)]
    for _ in range(2):
        with queue.fusion() as region:
            run("twice", *records[:2])
            run("twice", *records[1:])
        assert len(region.report.kernels) == 1
    assert_array_equal(y.numpy(), 4 * host)


@pytest.mark.parametrize("device", ["cpu"])
def test_an_address_that_only_seems_to_belong_to_an_array_fuses_nothing(queue, run, x, y, host, monkeypatch):
    monkeypatch.setattr(type(queue._scheduler.device), "can_reach", lambda *_: True)
    memory = np.zeros(2 * N, np.float32)
    halves = (
        type("Foreign", (), {"__cuda_array_interface__": each.__array_interface__})() for each in np.split(memory, 2)
    )
    first, second = map(queue.array, halves)
    end, whole = record(second), record(first)  # the end of the first array is the start of the second
    for _ in range(2):
        memory[:] = 0
        with queue.fusion():
            run("twice", (x, N), whole)
            run("backwards", end, y)
        assert_array_equal(y.numpy(), 2 * host[::-1])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (lambda x: (x,), "2"),
        (lambda x: (x, 1.5), "size"),
        (lambda x: (x[::2], N), "field x.data, which is a view with strides"),
        (lambda x: (x, 2**63), "field x.size, which .* does not fit"),
    ],
)
def test_a_bad_tuple_names_its_field(run, x, y, value, message):
    with pytest.raises(kfuse.LaunchError, match=f"argument 1 of twice .*{message}"):
        run("twice", value(x), (y, N))
