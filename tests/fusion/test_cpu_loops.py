"""Fused kernels on the CPU: loops over rows of cells, which must suit the vectoriser."""

import re

import numpy as np
import pytest

import kfuse
from harness import cuda, each, floats, fused, groups
from kfuse.backends.host.lowering import lower
from kfuse.ir import jit, llvm, native
from kfuse.ir.printer import print_module

SOURCE = """
KERNEL centre(const float* x, const float* mean, float* out, int cols, int n) {
    ID; if (i < n) out[i] = x[i] - mean[i / cols];
}
KERNEL gain(const float* x, const float* by, float* out, int cols, int n) {
    ID; if (i < n) out[i] = x[i] * by[i % cols];
}
KERNEL frame(float* x, int cols, int n) { ID; if (i < n && (i % cols == 0 || i % cols == cols - 1)) x[i] = 5; }
"""


def run(n, cols):
    queue, program = kfuse.Queue("cpu"), cuda(SOURCE)

    def script(x, mean, by, out):
        t = queue.empty_like(x)
        each(queue, program["centre"], n, x, mean, t, cols)
        each(queue, program["frame"], n, t, cols)
        each(queue, program["gain"], n, t, by, out[:n], cols)

    return fused(queue, script, x=floats(n), mean=floats(n // cols + 1), by=floats(cols), out=np.ones(n + cols, "f4"))


@pytest.mark.parametrize(("n", "cols"), [(1, 3), (999, 7), (999, 600), (5000, 33), (30_011, 257), (50_000, 9001)])
def test_every_cell_runs_and_no_other(n, cols):
    result = run(n, cols)
    row, column = np.divmod(np.arange(n), cols)
    centred = np.where((column == 0) | (column == cols - 1), 5, result.x - result.mean[row])
    assert groups(result) == [[0, 1, 2]]
    assert np.array_equal(result.out, np.concatenate([centred * result.by[column], np.ones(cols)]))


def test_the_interior_is_vectorised_without_masks():
    (kernel,) = run(200_000, 1000).report.kernels
    text = print_module(lower(llvm.read(kernel.llvm_ir), checked=False).module)
    optimized = native.transform(text, jit.host_machine(), native.Pipeline(level=3, vectorize=True))
    assert re.search(r"\bstore <\d+ x float>", optimized)
