import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import cuda, each

SOURCE = """
#include <cooperative_groups.h>
KERNEL bump(int* x, int by, int n) { ID; if (i < n) x[i] += by; }
KERNEL reverse(int* x, int by, int n) {
    ID;
    int other = x[n - 1 - i];
    cooperative_groups::this_grid().sync();
    x[i] = other + by;
}"""
N = 128 * 64


@pytest.mark.gpu
@pytest.mark.parametrize("manner", ["at once", "region", "graph"])
def test_a_grid_waits_for_itself_between_fused_launches(manner):
    queue, program = kfuse.Queue("cuda"), cuda(SOURCE)
    x = queue.array(np.arange(N, dtype=np.int32))
    with queue.record() if manner == "graph" else queue.fusion(manner == "region") as block:
        for name in ("bump", "bump", "reverse", "bump", "bump"):
            each(queue, program[name], N, x, kfuse.Param(name, 1))
    if manner == "graph":
        block.replay(reverse=0)
        x[:] = np.arange(N, dtype=np.int32)
        block.replay()
    assert_array_equal(x.numpy(), np.arange(N)[::-1] + 5)
    assert len(block.report.kernels) == (5 if manner == "at once" else 3)


@pytest.mark.gpu
def test_a_grid_that_cannot_be_resident_is_refused_at_its_launch():
    queue = kfuse.Queue("cuda")
    with queue.fusion(), pytest.raises(kfuse.LaunchError, match=r"holds \d+ of its blocks at a time, not 65536"):
        each(queue, cuda(SOURCE)["reverse"], 1 << 23, queue.empty(1 << 23, np.int32), 0)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_it_needs_a_gpu(queue):
    with pytest.raises(kfuse.CompileError, match=r"without a GPU: .*whole grid"):
        each(queue, cuda(SOURCE)["reverse"], N, queue.empty(N, np.int32), 0)
