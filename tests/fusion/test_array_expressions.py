"""Loops as array libraries launch them: one operation at a time, each with a temporary of its own."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from harness import cuda

N = 1 << 20
K = """
KERNEL add(const float* a, const float* b, float* out, int n) { ID; if (i < n) out[i] = a[i] + b[i]; }
KERNEL half(const float* a, float* out, int n) { ID; if (i < n) out[i] = 0.5f * a[i]; }
"""


def operations(queue):
    def call(name, *arrays, out=None):
        out = queue.empty(arrays[0].shape, np.float32) if out is None else out
        queue.launch(cuda(K)[name], -(-out.size // 128), min(out.size, 128), *arrays, out, out.size)
        return out

    return call


def test_the_centre_of_a_stencil_stays_with_its_own_step(queue):
    call, host = operations(queue), np.random.default_rng(0).random(N, np.float32)
    u, new = queue.array(host), queue.array(host)
    with queue.fusion() as region:
        for _ in range(3):
            call("add", call("half", u[1:-1]), call("add", u[2:], u[:-2]), out=new[1:-1])
            u, new = new, u
    for _ in range(3):
        host[1:-1] = np.float32(0.5) * host[1:-1] + (host[2:] + host[:-2])
    assert_array_equal(u.numpy(), host)
    assert [kernel.members for kernel in region.report.kernels] == [(0, 1, 2), (3, 4, 5), (6, 7, 8)]


def test_an_edge_does_not_part_a_sweep_from_its_readers(queue):
    call, host = operations(queue), np.random.default_rng(0).random(N, np.float32)
    u = queue.array(host)
    with queue.fusion() as region:
        call("half", u[-9:-1], out=u[:8])
        result = call("add", call("half", u[:-1]), u[1:])
    host[:8] = np.float32(0.5) * host[-9:-1]
    assert_array_equal(result.numpy(), np.float32(0.5) * host[:-1] + host[1:])
    assert any({1, 2} <= set(kernel.members) for kernel in region.report.kernels)


def three_fields(h, hu, hv, add, half, shifted):
    """Its kernel takes most of the work budget, and so many registers that a lighter one is tried."""

    def advance(q, along_x, along_y):
        mean = add(add(add(shifted(q, 64), shifted(q, -64)), shifted(q, 1)), shifted(q, -1))
        flow = add(add(add(shifted(along_x, 1), shifted(along_x, -1)), shifted(along_y, 64)), shifted(along_y, -64))
        return add(half(mean), half(flow))

    new = advance(h, hu, hv), advance(hu, add(half(hu), h), half(hv)), advance(hv, add(hv, h), add(half(hv), hu))
    return *new, add(add(new[1], new[0]), add(new[2], new[0]))


def a_flux_beside_a_result(h, hu, hv, add, half, shifted):
    """The flux joins the kernel of a result, whose threads then cannot be those of its readers."""
    result = add(h, hu)
    flux = add(add(h, hv), hu)
    return result, add(shifted(flux, 1), shifted(flux, -1))


@pytest.mark.parametrize("step", [three_fields, a_flux_beside_a_result])
def test_stencils_with_several_results_are_one_kernel(queue, step):
    call, hosts = operations(queue), list(np.random.default_rng(0).random((3, N), np.float32))

    def rolled(array, by):
        out = queue.empty_like(array)
        call("half", array[:-by], out=out[by:]), call("half", array[-by:], out=out[:by])
        return out

    arrays = list(map(queue.array, hosts))
    with queue.fusion() as region:
        results = step(*arrays, lambda *each: call("add", *each), lambda each: call("half", each), rolled)
    expected = step(*hosts, np.add, lambda each: each / 2, lambda each, by: np.roll(each / 2, by))
    assert_array_equal([each.numpy() for each in results], expected)
    assert len(region.report.kernels) == 1 or queue.device == "cpu"
