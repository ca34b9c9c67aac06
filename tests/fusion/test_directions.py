import pytest

import kfuse
from kfuse.fusion.analysis.directions import forward_arrays
from kfuse.fusion.analysis.summary import summary_of


@pytest.mark.parametrize(
    ("value", "inputs"),
    [
        ("table[t]", {3}),
        ("table[t * n + threadIdx.x + 2] + table[0]", {3, 4}),
        ("table[t - 1]", None),
        ("table[n - t]", None),
        ("table[t] + table[-t]", None),
        ("table[index[t]]", None),
    ],
)
def test_an_array_is_forward_if_no_index_can_be_negative_unless_an_input_is(value, inputs):
    source = f"__global__ void k(const int* table, const int* index, int* x, int t, int n) {{ *x = {value}; }}"
    kernel = kfuse.Program.from_cuda(source)["k"]
    declared = [each.argument for each in kernel.body.inputs]
    found = forward_arrays(summary_of(kernel)).get(declared.index(0))
    assert (found and {declared[k] for k in found}) == inputs
