"""`regions.py NAME` runs one case of test_regions.py, with whatever is called `cupy`. kfuse comes first."""

import ctypes
import os
import random
import sys
import threading
import warnings

import kfuse

# isort: split
import cupy as cp
import numpy as np
import psutil
from cuda.bindings import driver as cu

from kfuse.interop.guests import forwarder

SIZE = 24
MID, EAST, WEST = (slice(1, -1),) * 2, (slice(1, -1), slice(2, None)), (slice(1, -1), slice(None, -2))


def fields(count, seed=0):
    return [cp.asarray(each) for each in np.random.default_rng(seed).random((count, SIZE, SIZE))]


def bits(*arrays):
    return b"".join(each.get().tobytes() for each in arrays)


def same_in_a_region(work, count, **settings):
    """Return the report."""
    with kfuse.fuse(False):
        wanted = bits(*work(*fields(count)))
    given = fields(count)
    with kfuse.fuse(**settings) as region:
        results = work(*given)
    assert bits(*results) == wanted
    return region.report


def heat(u, new, steps=12):
    for _ in range(steps):
        new[MID] = u[MID] + 0.2 * (u[EAST] + u[WEST] - 2 * u[MID])
        u, new = new, u
    return u, new


def a_short_region_is_one_kernel():
    report = same_in_a_region(lambda x: [2 * x + 1], 1)
    assert (report.launches, len(report.kernels), len(report.temporaries)) == (2, 1, 1), report


def a_region_starts_no_compiler_of_its_own():
    a_short_region_is_one_kernel()
    assert not psutil.Process().children()


def a_step_keeps_no_temporary():
    report = same_in_a_region(lambda *arrays: heat(*arrays, 3), 2, wait=True)  # more steps would be tiled
    assert (report.launches, len(report.kernels), len(report.temporaries)) == (18, 3, 15), report
    line = heat.__code__.co_firstlineno + 2
    assert all(each.detail.startswith(f"regions.py:{line}: ") for each in report.refusals), report
    assert f"regions.py:{line}" in report.advice[0]


def a_result_may_get_the_memory_that_its_kernel_reads():
    def work(x):
        y = x * 3
        y.get()
        t = y[EAST] - y[WEST]
        del y
        return [t * t]

    report = same_in_a_region(work, 1, wait=True)
    assert [len(each.members) for each in report.kernels] == [1, 2], report


def a_read_among_the_first_launches_does_not_wait():
    def work(x):
        y = 2 * x + 1
        y.get()
        return [3 * y - x]

    report = same_in_a_region(work, 1)
    assert [len(each.members) for each in report.kernels] == [1, 1, 2], report
    assert report.early_submissions == {"a copy to the host": 1}


def a_long_region_fuses_once_its_plan_is_there():
    while not any(len(each.members) > 1 for each in same_in_a_region(lambda *a: heat(*a, 100), 2).kernels):
        pass


def what_lies_between_two_loops_fuses_too():
    def step(u, new):
        heat(u, new, 100)  # so that one burst shows what follows only once
        u[:] = (u + 1) / 3

    def has_fused_division(report):
        return any(len(each.members) > 1 and "divide" in " ".join(each.member_names) for each in report.kernels)

    arrays, wanted, steps = fields(2), fields(2), 0
    with kfuse.fuse(wait=False) as region:
        while not has_fused_division(region.report):
            step(*arrays)
            steps += 1
    with kfuse.fuse(False):
        for _ in range(steps):
            step(*wanted)
    assert bits(*arrays) == bits(*wanted)


def a_plan_that_two_regions_share_names_the_lines_of_each():
    def elsewhere(u, new):
        for _ in range(3):
            new[MID] = u[MID] + 0.2 * (u[EAST] + u[WEST] - 2 * u[MID])
            u, new = new, u
        return u, new

    same_in_a_region(lambda *arrays: heat(*arrays, 3), 2, wait=True)
    reports = iter(lambda: same_in_a_region(elsewhere, 2, wait=False), None)
    report = next(each for each in reports if len(each.kernels) < each.launches)
    assert {each.detail.count("regions.py:") for each in report.refusals} == {1}, report


def a_refused_launch_has_its_error_and_is_not_reported():
    fields(1)  # makes a context
    _, module = cu.cuModuleLoadData(b".version 8.0\n.target sm_90\n.address_size 64\n.entry k() .reqntid 64 { ret; }")
    _, kernel = cu.cuModuleGetFunction(module, b"k")
    with kfuse.fuse() as region:
        results = [cu.cuLaunchKernel(kernel, 1, 1, 1, block, 1, 1, 0, 0, 0, 0) for block in (64, 32, 64)]
        results.append(cu.cuCtxSynchronize())
    assert [error for (error,) in results if error] == [cu.CUresult.CUDA_ERROR_INVALID_VALUE], results
    assert region.report.launches == 2, region.report


def shared_memory_is_named_after_many_plain_launches():
    source = kfuse.Program.from_cuda('extern "C" __global__ void put(int* x) { *x = 1; }')["put"].original_ptx
    fields(1)
    first, second = (cu.cuModuleGetFunction(cu.cuModuleLoadData(source.encode())[1], b"put")[1] for _ in range(2))
    (_, private), (_, pinned) = cu.cuMemAlloc(4), cu.cuMemHostAlloc(4, 0)

    def named(kernel, addresses, **settings):
        with kfuse.fuse(**settings) as region:
            for address in addresses:
                cu.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, ((int(address),), (ctypes.c_void_p,)), 0)
                cu.cuCtxSynchronize()
        return [each.first for each in region.report.refusals if each.reason is kfuse.Reason.FOREIGN_ARRAY]

    for kernel in (first, second):
        assert not named(kernel, [private], wait=True)  # has it described
    assert not named(first, [private] * 1100, wait=False)
    assert named(first, ([private] * 499 + [pinned]) * 3, enabled=False) == [499, 999, 1499]
    assert named(second, [private] * 2000 + [pinned] + [private] * 14_500 + [pinned], enabled=False) == [16_501]


def a_queues_graph_is_not_reported_as_the_programs():
    """The calls are those of a replay with new arguments, which sim's queues do not make through a driver."""
    fields(1)
    _, module = cu.cuModuleLoadData(b".version 8.0\n.target sm_90\n.address_size 64\n.entry k() { ret; }")
    forwarder.library().kfuse_disown(int(module))
    (_, kernel), (_, stream) = cu.cuModuleGetFunction(module, b"k"), cu.cuStreamCreate(1)
    cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode(0))
    cu.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, stream, 0, 0)
    _, graph = cu.cuStreamEndCapture(stream)
    _, instance = cu.cuGraphInstantiate(graph, 0)
    with kfuse.fuse(False):
        results = [cu.cuGraphLaunch(instance, stream)]
    with kfuse.fuse() as region:
        results += [cu.cuGraphExecUpdate(instance, graph), cu.cuGraphLaunch(instance, stream)]
    assert not any(each[0] for each in results), results
    assert region.report.launches == 0, region.report


def is_pool_heard():
    return "kfuse" in cp.cuda.memory_hook.get_memory_hooks()


def without_a_plan(u, new):
    """A read after each launch leaves nothing to fuse."""
    u = u * 0.999
    u.get()
    return u, new


def the_pool_is_heard_only_while_that_is_of_use():
    """The arrays that the planned loop starts from, and drops, were lent unheard."""
    arrays, calls = fields(2), []

    def repeat(step, *, until):
        nonlocal arrays
        while not until():
            arrays = step(*arrays)
            calls.append(step)

    def planned(u, new):
        return heat(u * 1.0, new * 1.0, 100)

    with kfuse.fuse(wait=False) as region:
        assert is_pool_heard()
        repeat(without_a_plan, until=lambda: not is_pool_heard())
        arrays = without_a_plan(*arrays)
        calls.append(without_a_plan)
        repeat(planned, until=lambda: region.report.temporaries and is_pool_heard())
    assert not is_pool_heard()
    wanted = fields(2)
    for step in calls:
        wanted = step(*wanted)
    assert bits(*arrays) == bits(*wanted)


def a_region_that_waits_hears_the_pool_again():
    arrays = fields(2)
    with kfuse.fuse(wait=False):
        while is_pool_heard():
            arrays = without_a_plan(*arrays)
        report = same_in_a_region(lambda x: [2 * x + 1], 1, wait=True)
    assert (len(report.kernels), len(report.temporaries)) == (1, 1), report


def only_launches_with_fusion_on_miss_a_plan():
    def missed(region):
        return [each.first for each in region.report.refusals if each.reason is kfuse.Reason.NO_PLAN]

    (x,) = fields(1)
    with kfuse.fuse(False) as outer:
        x = x * x
        with kfuse.fuse(wait=False) as middle:
            with kfuse.fuse(False) as inner:
                x = x * x
            x = x * x
        x = x * x
    assert [region.report.launches for region in (outer, middle, inner)] == [4, 2, 1]
    assert [missed(region) for region in (outer, middle, inner)] == [[2], [1], []]


def each_region_reports_its_own():
    (x,) = fields(1)
    x = x * x
    with kfuse.fuse() as outer:
        y = 2 * x + 1
        with kfuse.fuse(False) as inner:
            y = y * y - x
        assert outer.report.launches == 4
        y = y / 3 + 1
    x = x * x
    assert (inner.report.launches, len(inner.report.kernels), outer.report.launches) == (2, 2, 6)
    assert [len(each.members) for each in outer.report.kernels] == [1, 1, 1, 1, 2]


def another_thread_may_use_the_pool():
    context = cu.cuCtxGetCurrent

    def elsewhere(work):
        current = context()[1]
        thread = threading.Thread(target=lambda: (cu.cuCtxSetCurrent(current), work()))
        thread.start()
        thread.join()

    def work(x):
        kept = [x * 2 + 1]
        y = kept[0][EAST] + kept[0][WEST]
        elsewhere(kept.clear)
        elsewhere(lambda: kept.append(x[MID] * 5))
        return [kept[0] - y * 2, y]

    same_in_a_region(work, 1, wait=True)


def another_thread_may_drop_an_older_array():
    """Its memory is lent again in pieces, while a launch that reads all of it is held."""
    results = []
    for fuses in (False, True):
        box = fields(1)
        with kfuse.fuse(fuses):
            u = box[0][::-1, ::-1] * 2
            thread = threading.Thread(target=box.clear)
            thread.start()
            thread.join()
            pieces = [u[k::2, ::2] + 1 for k in range(2)]
        results.append(bits(u, *pieces))
    assert results[0] == results[1]


def finding_a_line_runs_no_python():
    """In a callback, what a signal's handler raises would be lost, and with it Ctrl-C."""
    (x,), modules = fields(1), set()
    x += x
    with kfuse.fuse(wait=False) as region:
        sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
        x += x
        sys.setprofile(None)
    assert region.report.refusals[0].detail.startswith("regions.py:"), region.report
    assert not any(name.startswith("kfuse") for name in modules), modules


def a_region_warns_that_the_session_has_died():
    same_in_a_region(heat, 2)
    for each in psutil.process_iter(["cmdline"]):
        words = each.info["cmdline"] or []
        if "kfuse_session" in words and os.environ["MINE"] in words[-1]:
            each.kill()
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            same_in_a_region(heat, 2)
        assert "planning process has ended" in str(caught[0].message)


def random_programs(first=0, count=4):
    """Arrays die at any time, so the pool hands their memory out again at other sizes."""

    def work(*arrays, seed):
        rng, kept = random.Random(seed), list(arrays)
        for _ in range(14):
            a, b = rng.choice(kept), rng.choice(kept)
            rows, columns = (min(ends) - rng.randrange(3) for ends in zip(a.shape, b.shape, strict=True))
            starts = [[rng.randrange(n - m + 1) for n, m in zip(x.shape, (rows, columns), strict=True)] for x in (a, b)]
            a, b = (x[i : i + rows, j : j + columns] for x, (i, j) in zip((a, b), starts, strict=True))
            match rng.randrange(6):
                case 0 | 1:
                    kept.append(a + b * 0.5)
                case 2:
                    a += b * 0.25
                case 3:
                    kept.append(a.copy())
                case 4:
                    a[:] = b * 0.75
                case _:
                    b.get()
            del a, b
            kept = [each for each in kept if min(each.shape) > 4]
            if len(kept) > 2 and rng.randrange(3):
                del kept[rng.randrange(len(kept) - 1)]
        return kept

    for seed in range(int(first), int(first) + int(count)):
        print(seed, flush=True)
        report = same_in_a_region(lambda *arrays: work(*arrays, seed=seed), 3, wait=True)  # noqa: B023
        assert len(report.kernels) < report.launches, report


def asking_about_an_address_submits_only_its_free():
    kind, errors = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, []

    def work(x):
        spare = cu.cuMemAlloc(256)[1]
        y = 2 * x
        errors.append(cu.cuPointerGetAttribute(kind, spare)[0])
        cu.cuPointerGetAttributes(1, [kind], spare)
        y = y + x
        cu.cuMemFree(spare)
        errors.append(cu.cuPointerGetAttribute(kind, spare)[0])
        return [y]

    report = same_in_a_region(work, 1, wait=True)
    assert len(report.kernels) == 1, report
    assert errors == [cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_INVALID_VALUE] * 2, errors


def waits_are_skipped_on_request():
    def work(x):
        cu.cuCtxSynchronize()
        y = 2 * x
        cu.cuCtxSynchronize()
        return [y + x]

    counts = [len(same_in_a_region(work, 1, wait=True, skip_syncs=skips).kernels) for skips in (False, True)]
    assert counts == [2, 1], counts


def a_wrong_fusion_is_raised_at_the_end():
    try:
        same_in_a_region(lambda x: [2 * x + 1], 1)
    except kfuse.Error as error:
        print(error)


def the_driver_is_the_forwarder_by_any_name():
    assert all(hasattr(ctypes.CDLL(name), "kfuse_switch") for name in ("libcuda.so", "libcuda.so.1"))


def an_untested_release_warns_once():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reports = [same_in_a_region(lambda x: [2 * x + 1], 1) for _ in range(2)]
    assert [str(each.message) for each in caught] == [
        f"kfuse reads the kernels of CuPy 14, and this is {os.environ['TOY_RELEASE']}, so they run unfused"
    ]
    assert all(each.launches == 2 for each in reports)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
