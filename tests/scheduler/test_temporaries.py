"""Which arrays reach memory, and that a cached plan is used only where it is right."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse


class Ledger:
    """Watches a queue's allocations."""

    def __init__(self, stream, monkeypatch):
        self.sizes, self.live = [], set()
        self._allocate, self._free = stream.allocate, stream.free
        monkeypatch.setattr(stream, "allocate", self.allocate)
        monkeypatch.setattr(stream, "free", self.free)

    def allocate(self, nbytes):
        address = self._allocate(nbytes)
        self.sizes.append(nbytes)
        self.live.add(address)
        return address

    def free(self, address):
        self.live.discard(address)
        self._free(address)


@pytest.fixture
def ledger(queue, x, y, monkeypatch):
    y.numpy()  # so that it has its memory already
    return Ledger(queue._scheduler.stream, monkeypatch)


@pytest.fixture
def axpy(queue, launch):
    """Compute `out = a * x + x` in a region, and return the report and what `keep` makes of the temporary."""

    def run(a, x, out, keep=lambda _: None):
        with queue.fusion() as region:
            product = queue.empty_like(x)
            launch("scale", x, a, product)
            launch("add", product, x, out)
            kept = keep(product)
            del product
        return region.report, kept

    return run


def test_a_dropped_temporary_is_never_allocated(axpy, ledger, x, y, host):
    report, _ = axpy(2, x, y)
    assert (report.eliminated_bytes, ledger.sizes) == (x.nbytes, [])
    assert_array_equal(y.numpy(), 3 * host)


def test_a_discarded_array_is_not_allocated_and_can_be_used_again(queue, axpy, launch, ledger, x, y, host):
    report, product = axpy(2, x, y, keep=lambda product: queue.discard(product) or product)
    assert (report.eliminated_bytes, ledger.sizes) == (x.nbytes, [])
    launch("add", x, y, product)
    assert_array_equal(product.numpy(), 4 * host)


@pytest.mark.parametrize("part", [np.s_[100:], np.s_[1::2], np.s_[:0], np.s_[::-2]])
def test_discarding_a_view_keeps_the_rest(queue, axpy, x, y, host, part):
    _, product = axpy(2, x, y, keep=lambda product: queue.discard(product[part]) or product)
    assert_array_equal(np.delete(product.numpy(), part), np.delete(2 * host, part))


def test_a_write_after_a_discard_is_kept(queue, launch, x, y, host):
    with queue.fusion():
        launch("scale", x, 2, y)
        queue.discard(y)
        launch("scale", x, 3, y)
    assert_array_equal(y.numpy(), 3 * host)


def test_a_temporary_of_zeros_is_read_as_zeros(queue, launch, x, y, host):
    with queue.fusion():
        total = queue.zeros_like(x)
        launch("add", total, x, total)
        launch("add", total, x, y)
        del total
    assert_array_equal(y.numpy(), 2 * host)


def test_a_temporary_whose_address_escaped_is_stored(queue, program, launch, x, y, host):
    slot = queue.empty(1, np.uint64)
    with queue.fusion():
        hidden = queue.empty_like(x)
        launch("scale", x, 2, hidden)
        queue.launch(program["keep"], 1, 1, hidden, slot)
        launch("follow", slot, y)
        del hidden
    assert_array_equal(y.numpy(), 2 * host)


def test_memory_is_freed_with_its_last_view(queue, ledger, host):
    array = queue.array(host)
    view = array[5:]
    del array
    assert len(ledger.live) == 1
    del view
    assert not ledger.live


def test_a_temporary_between_two_kernels_is_freed(queue, launch, ledger, x, y, host):
    with queue.fusion() as region:
        doubled = queue.empty_like(x)
        launch("scale", x, 2, doubled)
        launch("mirror", doubled, y)
        del doubled
    assert len(region.report.kernels) == 2
    assert (ledger.sizes, ledger.live) == ([x.nbytes], set())
    assert_array_equal(y.numpy(), 2 * (host + host[::-1]))


def test_a_repeated_block_compiles_once(axpy, x, y, host):
    axpy(1, x, y)
    before, expected = kfuse.stats(), 2 * host
    for a in (0.5, -3.0, 0.0, 7):
        x, y, expected = y, x, np.float32(a) * expected + expected
        axpy(a, x, y)
    after = kfuse.stats()
    assert (after.compiles, after.plan_hits) == (before.compiles, before.plan_hits + 4)
    assert after.device_launches == before.device_launches + 4
    assert_array_equal(y.numpy(), expected)


def test_a_live_temporary_does_not_hit_the_plan_that_dropped_it(axpy, x, y, host):
    axpy(2, x, y)
    report, view = axpy(2, x, y, keep=lambda product: product[3:])
    assert report.eliminated_bytes == 0
    assert_array_equal(view.numpy(), 2 * host[3:])


def test_overlap_does_not_hit_the_plan_of_separate_arrays(queue, launch, host):
    def run(written, read):
        source, out = queue.array(host[:100]), queue.empty(100, np.float32)
        with queue.fusion() as region:
            launch("scale", source, 2, written)
            launch("scale", read, 3, out)
        return len(region.report.kernels), out.numpy()

    a = queue.array(host)
    kernels, out = run(a[:100], a[:100])
    assert kernels == 1
    assert_array_equal(out, 6 * host[:100])
    a = queue.array(host)
    assert_array_equal(run(a[:100], queue.array(host)[1:101])[1], 3 * host[1:101])
    a = queue.array(host)
    assert_array_equal(run(a[:100], a[1:101])[1], [*(6 * host[1:100]), 3 * host[100]])


def test_a_dropped_array_is_stored_for_a_reader_in_another_kernel(queue, launch, x, y, host):
    with queue.fusion() as region:
        t = queue.empty_like(x)
        launch("scale", x, 2.0, t)
        launch("add", t, x, x)
        launch("mirror", t, y)
        del t
    assert [kernel.members for kernel in region.report.kernels] == [(0, 1), (2,)]
    assert_array_equal(y.numpy(), 2 * (host + host[::-1]))
