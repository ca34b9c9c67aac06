import numpy as np
from numpy.testing import assert_array_equal

import kfuse
from harness import PRELUDE


def test_a_stored_plan_is_not_taken_for_another_grid(queue):
    program = kfuse.Program.from_cuda(PRELUDE + "KERNEL bump(int* x) { ID; x[i] += 1; }")
    for blocks in (2, 3):
        x = queue.zeros(256, np.int32)
        with queue.fusion():
            for _ in range(2):
                queue.launch(program["bump"], blocks, 64, x)
        assert_array_equal(x.numpy(), 2 * (np.arange(256) < 64 * blocks))
