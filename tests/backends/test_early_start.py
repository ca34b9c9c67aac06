import numpy as np
import pytest

import kfuse
from harness import cuda, each, floats
from kfuse.backends.cuda import early_start
from kfuse.backends.nvptx import codegen

SOURCE = """
KERNEL twice(const float* x, float* out, int n) { ID; if (i < n) out[i] = 2 * x[i]; }
KERNEL mix(const float* x, float* out, int n) { ID; if (i < n) out[i] = 0.25f * (x[i] + x[(i + n / 2) % n]); }
"""
N = 60_000


def test_the_early_form_waits_before_it_loads_and_has_no_read_only_load():
    queue = kfuse.Queue("sim")
    x, y = queue.array(floats(N)), queue.empty(N, np.float32)
    with queue.fusion() as region:
        each(queue, cuda(SOURCE)["twice"], N, x, y)
    (kernel,) = region.report.kernels
    early = early_start.waiting_by_itself(kernel.ptx)
    assert ".nc" in kernel.ptx and ".nc" not in early
    assert early.index("griddepcontrol.wait;") < early.index("\tld.")
    assert codegen.assemble(early, kernel.name, "sm_90")[1].registers


@pytest.mark.gpu
def test_short_kernels_that_start_early_see_all_that_the_last_one_wrote():
    queue, program, results = kfuse.Queue("cuda"), cuda(SOURCE), []
    for fuse in (False, True):
        x, y = queue.array(floats(N)), queue.empty(N, np.float32)
        with queue.record(fuse) as graph:
            for _ in range(20):
                each(queue, program["twice"], N, x, y)
                each(queue, program["mix"], N, y, x)
                x[:-1] = x[1:]
        graph.replay(50)
        results.append(x.numpy().tobytes())
    assert results[0] == results[1]
