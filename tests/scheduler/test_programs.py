"""What a program costs, and that dropping it frees it."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kfuse
from harness import PRELUDE, each
from scheduler.background import settle

N, REPEATS = 300, 17


def adding(amount):
    return kfuse.Program.from_cuda(f"""{PRELUDE}
    __device__ int amount = {amount};
    KERNEL add(int* x, float unused, int n) {{ ID; if (i < n) x[i] += amount + {amount} - {amount - 1} - 1; }}""")


def traces_of(queue, program):
    """Return weak references to a program, the memory of its variable, and its loaded code."""
    launcher = program["add"]._per_device[queue._scheduler.device]
    variable = queue.variable(program, "amount", np.int32)._view.start.allocation
    code = [] if launcher.still_to_compile() else [launcher.compiled_for(1).executable]
    return [weakref.ref(each) for each in (program, program["add"].body, variable, *code)]


def test_dropping_a_program_frees_its_plans_code_and_variables(queue):
    program, x = adding(3), queue.zeros(N, np.int32)
    each(queue, program["add"], N, x, 0.0)
    for _ in range(REPEATS):
        with queue.fusion() as region:
            for _ in range(2):
                each(queue, program["add"], N, x, 0.0)
    (first,) = queue._scheduler.dispatcher.planning.index.root.following.values()
    ((plan,),) = (second.plans for second in first.following.values())
    traces = [*traces_of(queue, program), weakref.ref(plan.loaded.kernels[0].call.executable)]
    del program, first, plan
    for _ in range(2):
        gc.collect()
    assert len(traces) == 5 and [trace() for trace in traces] == [None] * 5
    assert_array_equal(x.numpy(), 3 + 6 * REPEATS)
    assert len(region.report.kernels) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("count", "wait"), [(300, True), (2, False)], ids=["a loop", "a plan that was never fetched"])
def test_a_queue_keeps_nothing_of_a_dropped_program(queue, count, wait):
    program, x = adding(4), queue.zeros(N, np.int32)
    with queue.fusion(wait=wait):
        for _ in range(count):
            each(queue, program["add"], N, x, 0.0)
    settle()
    traces = traces_of(queue, program)
    del program
    for _ in range(2):
        gc.collect()
    assert [trace() for trace in traces] == [None] * len(traces)


@pytest.mark.slow
@pytest.mark.parametrize("replayed", [False, True])
def test_pending_and_recorded_launches_outlive_their_program(queue, replayed):
    program, x = adding(5), queue.zeros(N, np.int32)
    with queue.record() if replayed else queue.fusion() as block:
        for _ in range(2):
            each(queue, program["add"], N, x, 0.0)
        traces = traces_of(queue, program)
        del program
        gc.collect()
    if replayed:
        block.replay()
    assert_array_equal(x.numpy(), 10)
    del block
    for _ in range(2):
        gc.collect()
    assert [trace() for trace in traces] == [None] * len(traces)


def test_other_programs_keep_their_plans(queue, launch, x, y, counted):
    for _ in range(2):
        each(queue, adding(7)["add"], N, queue.zeros(N, np.int32), 0.0)
        gc.collect()
        counted("plan_hits")
        with queue.fusion():
            launch("scale", x, 2.0, y)
            launch("add", x, y, y)
    assert counted("plan_hits") == 1


def test_one_kernel_of_many_costs_the_code_of_one(queue, counted):
    source = "".join(
        f"__device__ __noinline__ int f{k}() {{ return {k}; }}\nKERNEL k{k}(int* x) {{ *x = f{k}(); }}\n"
        for k in range(200)
    )
    program, x = kfuse.Program.from_cuda(PRELUDE + source), queue.zeros(1, np.int32)
    with queue.fusion(False) as region:
        queue.launch(program["k123"], 1, 1, x)
    assert (x.item(), counted("compiles")) == (123, 1)
    assert region.report.kernels[0].llvm_ir.count("define ") == 1
