import contextlib
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse

LINE = [("slope", "f4"), ("offset", "f8")]
PTX_HEADER = ".version 8.0\n.target sm_75\n.address_size 64\n"
STORE_BITS = (
    PTX_HEADER
    + """
.visible .entry store(.param .b32 narrow, .param .b64 wide, .param .u64 out) {
    .reg .b32 %r; .reg .b64 %w, %p;
    ld.param.b32 %r, [narrow]; ld.param.b64 %w, [wide]; ld.param.u64 %p, [out];
    st.b64 [%p], %w; st.b32 [%p+8], %r;
    ret;
}"""
)


def mistakes(queue, program, x):
    """Yield what is changed in a good launch, and what the error then says."""
    yield {"kernel": "scale"}, "takes a kernel"
    yield {"args": (x, 2, x)}, r"scale\(float const\*, float, float\*, int\) takes 4 arguments, and was given 3"
    yield {"args": (x, 2, x, 1, 1)}, "was given 5"
    yield {"args": (np.zeros(3), 2, x, 1)}, r"argument 1 .* queue.array"
    yield {"args": (4096, 2, x, 1)}, "argument 1 .* not the int"
    yield {"args": (x[::2], 2, x, 1)}, "strides"
    yield {"args": (x[::-1], 2, x, 1)}, "strides"
    yield {"args": (x.view(np.uint8)[1:5].view(np.float32), 2, x, 1)}, "misaligned"
    for number in (x, "2", None, 1j):
        yield {"args": (x, number, x, 1)}, "argument 2 .* a real number"
    yield {"args": (x, 1e39, x, 1)}, "does not fit"
    for count in (1.0, np.float32(1), x):
        yield {"args": (x, 2, x, count)}, "argument 4 .* an integer"
    yield {"args": (x, 2, x, 2**31)}, "2147483648 does not fit"
    elsewhere = kfuse.Queue("sim:sm_80").zeros(1, np.float32)
    yield {"args": (elsewhere, 2, x, 1)}, "on 'sim:sm_80' cannot be used"
    for block in (0, 1025, (32, 33), (1, 1, 65)):
        yield {"block": block}, "a block has 1 to 1024 threads"
    for shape in (-1, 1.0, (), (1, 1, 1, 1), "1", None, x):
        yield {"grid": shape}, "grid must be"
        yield {"block": shape}, "block must be"
    yield {"grid": (1, 65536)}, "a grid has at most"
    yield {"kernel": program["bounded"], "block": 65, "args": (x,)}, "at most 64 threads"
    yield {"kernel": program["line"], "args": (np.zeros((), LINE), x)}, "align=True"
    yield {"kernel": program["line"], "args": ((1, 2), x)}, "a NumPy record of 16 bytes"
    yield {"kernel": program["narrow"], "args": (2**200, x)}, "does not fit"
    yield {"shared_bytes": 1 << 30}, "shared memory"
    yield {"shared_bytes": -1}, "shared_bytes must be"
    for after in ([1], 0, np.zeros(2), x):
        yield {"after": after}, "after= takes"


@pytest.mark.parametrize("region", [contextlib.nullcontext, kfuse.Queue.fusion], ids=["at once", "deferred"])
def test_a_bad_launch_raises_at_its_call_and_spoils_nothing(queue, program, launch, x, y, host, region):
    before = kfuse.stats().device_launches
    with region(queue):
        launch("scale", x, 2, y)
        for change, message in mistakes(queue, program, x):
            call = {"kernel": program["scale"], "grid": 1, "block": 1, "args": (x, 2, x, 1)} | change
            with pytest.raises(kfuse.LaunchError, match=message):
                queue.launch(call.pop("kernel"), call.pop("grid"), call.pop("block"), *call.pop("args"), **call)
        with pytest.raises(kfuse.LaunchError, match=r"no kernel 'scales'.* scale"):
            launch("scales", x, 2, y)
        launch("add", x, y, y)
    assert kfuse.stats().device_launches - before == (1 if region is kfuse.Queue.fusion else 2)
    assert_array_equal(y.numpy(), 3 * host)


def test_integers_reach_the_ends_of_their_types(queue, program):
    out = queue.empty(5, np.int64)
    queue.launch(program["scalars"], 1, 1, -128, np.int64(65535), -(2**63), 2**64 - 1, np.True_, out)
    assert out.numpy().tolist() == [-128, 65535, -(2**63), -1, 1]
    for arguments in ((128, 0, 0, 0, 0), (0, -1, 0, 0, 0), (0, 0, 2**63, 0, 0), (0, 0, 0, -1, 0), (0, 0, 0, 0, 2)):
        with pytest.raises(kfuse.LaunchError, match="does not fit"):
            queue.launch(program["scalars"], 1, 1, *arguments, out)


@pytest.mark.parametrize(
    ("value", "bits"),
    [(1, 0x3F80), (1 + 2**-8, 0x3F80), (1 + 2**-8 + 2**-40, 0x3F81), (2**70, 0x6280), (-np.inf, 0xFF80)],
)
def test_a_bfloat_is_rounded_once(queue, program, value, bits):
    out = queue.empty((), np.uint16)
    queue.launch(program["narrow"], 1, 1, value, out)
    assert int(out) == bits


def test_a_record_is_copied_by_the_call(queue, program):
    record, out = np.array((1.5, 4), np.dtype(LINE, align=True)), queue.empty(())
    with queue.fusion():
        queue.launch(program["line"], 1, 1, record, out)
        record["slope"] = 0
    assert float(out) == 7


def test_none_is_a_null_pointer(queue, program, x, y):
    with queue.fusion():
        queue.launch(program["optional"], 1, 1, None, y)
        queue.launch(program["optional"], 1, 1, x[4:], y[1:])
    assert y[:2].numpy().tolist() == [-1, 5]


def test_untyped_bits_take_a_numpy_float_of_their_size(queue):
    store, out = kfuse.Program.from_ptx(STORE_BITS)["store"], queue.zeros((), [("wide", "f8"), ("narrow", "f4")])
    queue.launch(store, 1, 1, np.float32(1.5), np.float64(-2.5), out)
    assert out.item() == (-2.5, 1.5)
    for narrow, wide in ((np.float64(1), 0), (1.5, 0), (0, np.float32(1)), (0, 1.5)):
        with pytest.raises(kfuse.LaunchError, match=r"or a numpy\.float"):
            queue.launch(store, 1, 1, narrow, wide, out)


def test_an_address_passed_as_bits_keeps_its_array_in_memory(queue, launch, x, y, host):
    store, slot = kfuse.Program.from_ptx(STORE_BITS)["store"], queue.empty(2, np.uint64)
    with queue.fusion():
        hidden = queue.empty_like(x)
        launch("scale", x, 2, hidden)
        queue.launch(store, 1, 1, 0, hidden, slot)
        launch("follow", slot, y)
        del hidden
    assert_array_equal(y.numpy(), 2 * host)


def test_a_grid_of_no_blocks_does_nothing(queue, program, x, y):
    before = kfuse.stats()
    event = queue.launch(program["scale"], (4, 0), np.int64(64), x, 2, y, y.size)
    event.wait()
    assert event.done
    assert kfuse.stats().device_launches == before.device_launches
    assert not y.numpy().any()


def test_an_event_is_done_once_its_launch_has_run(queue, launch, x, y):
    with queue.fusion() as region:
        first, second = launch("scale", x, 2, y), launch("add", x, y, y)
        assert not first.done
        first.wait()
        third = launch("add", x, y, y)
        second.wait()
        assert (first.done, second.done, third.done) == (True, True, False)
    third.wait()
    assert third.done
    assert region.report.early_submissions == {"a wait": 1}


def test_after_orders_launches_that_share_nothing(queue, launch, x, y):
    a, b = queue.zeros_like(x), queue.zeros_like(x)
    with queue.fusion() as region:
        launch("scale", x, 2, a)
        event = launch("mirror", a, b)
        launch("scale", x, 3, y, after=[event])
    kernel_of = {member: index for index, kernel in enumerate(region.report.kernels) for member in kernel.members}
    assert kernel_of[0] < kernel_of[1] <= kernel_of[2]


def test_after_submits_another_queues_launch(queue, launch, x, y):
    other = kfuse.Queue("sim:sm_80")
    with other.fusion():
        event = other.fill(other.empty(3), 1)
        launch("scale", x, 2, y, after=event)
        assert event.done


def test_a_repeated_launch_with_everyday_arguments_takes_the_quick_way(queue, launch, x, y, host, monkeypatch):
    launch("scale", x, 2.0, y)
    monkeypatch.setattr("kfuse.scheduler.queue.lay_out", None)
    launch("scale", x, 3.0, y)
    assert_array_equal(y.numpy(), 3 * host)


@pytest.mark.parametrize("spell", [lambda extent: extent, lambda extent: (extent,), lambda extent: iter([extent])])
def test_a_grid_that_the_user_changes_is_read_at_each_launch(queue, program, x, y, host, spell):
    class Extent:
        blocks = 1

        def __index__(self):
            return self.blocks

    extent = Extent()
    for extent.blocks in (1, 1, 2):
        queue.launch(program["scale"], spell(extent), 64, x, 2.0, y, y.size)
    assert_array_equal(y.numpy(), 2 * host * (np.arange(200) < 128))


@pytest.mark.parametrize(
    ("position", "fits", "beyond"),
    [(0, (-128, 127), (-129, 128)), (1, (0, 65535), (-1, 65536)), (2, (-(2**63), 2**63 - 1), (-(2**63) - 1, 2**63))],
)
def test_a_repeated_launch_checks_its_integers_as_the_first_did(queue, program, position, fits, beyond):
    out = queue.zeros(5, np.int64)

    def launch(value):
        queue.launch(program["scalars"], 1, 1, *(value if k == position else 1 for k in range(3)), 2**64 - 1, True, out)

    for value in (1, *fits):
        launch(value)
        assert out.numpy()[[position, 3]].tolist() == [value, -1]
    for value in beyond:
        with pytest.raises(kfuse.LaunchError, match="does not fit"):
            launch(value)


def test_a_repeated_launch_checks_its_floats_and_its_grid_as_the_first_did(queue, program, x, y, host):
    for factor in (2.0, -1.0, float("inf"), float("nan")):
        queue.launch(program["scale"], (4,), 64, x, factor, y, x.size)
        np.testing.assert_array_equal(y.numpy(), np.float32(factor) * host)
    for grid, factor in ((4,), 1e39), ((4.0,), 1.0):
        with pytest.raises(kfuse.LaunchError):
            queue.launch(program["scale"], grid, 64, x, factor, y, x.size)


def test_repeated_launches_leak_no_references(queue, launch, x, y):
    def counts():
        for _ in range(100):
            launch("scale", x, factor, y)
        return list(map(sys.getrefcount, (x, x._pointer, x._pointer.allocation, factor, queue._scheduler)))

    factor = 1.25
    assert counts() == counts()
