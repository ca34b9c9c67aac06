"""`numba_regions.py NAME` runs one case of test_regions.py. With line numbers, a cubin has the PTX that sim runs."""

import sys
import warnings

import kfuse

# isort: split
import numpy as np

np.row_stack = np.vstack
from numba import cuda  # noqa: E402

warnings.filterwarnings("ignore", ".*(Grid size|Host array)")  # the text may start with a colour
N = 256
HOST = np.random.default_rng(0).random((2, N), np.float32)


@cuda.jit(lineinfo=True)
def blend(x, y, a):
    i = cuda.grid(1)
    x[i] = a * x[i] - y[i] * y[i]


def shift(x, n):
    x[cuda.grid(1)] += n


@cuda.jit(lineinfo=True)
def packed(x, more, flag):
    i = cuda.grid(1)
    x[i] += more[0][i] * more[1] if flag else 1


def same_in_a_region(work, make=None, **settings):
    results = []
    for is_fused in (False, True):
        x, y = map(make or cuda.to_device, HOST)
        with kfuse.fuse(**settings) if is_fused else memoryview(b"") as region:
            work(x, y)
        results.append([cuda.as_cuda_array(each).copy_to_host().tobytes() for each in (x, y)])
    assert results[0] == results[1]
    return region.report


def chain(x, y):
    blend[2, 128](x, y, np.float32(0.3))
    blend[2, 128](y, x, 0.7)
    packed[2, 128](x, (y, 3), True)


def launches_fuse_with_numbas_own_bits():
    report = same_in_a_region(chain)
    assert (report.launches, len(report.kernels)) == (3, 1), report
    assert len(blend.overloads) == 2


def a_loop_whose_window_moves_is_tiled():
    @cuda.jit(lineinfo=True)
    def smooth(old, new, first):
        i = cuda.grid(1)
        if first < i < N - 1:
            new[i] = (old[i - 1] + old[i + 1]) / 2

    def work(x, y):
        for step in range(48):
            smooth[2, 128](x, y, step % 7)
            x, y = y, x

    report = same_in_a_region(work, wait=True)
    assert sum(kernel.steps for kernel in report.kernels) == 48 > 4 * len(report.kernels), report


def a_read_among_the_first_launches_waits():
    report = same_in_a_region(lambda x, y: (chain(x, y), x.copy_to_host(), chain(x, y)))
    assert len(report.kernels) == 2, report


def a_host_array_that_is_only_read_fuses():
    def work(x, _y):
        table = HOST[1].copy()
        for step in range(8):
            table[0] = step // 6
            blend[2, 128](x, table, 0.5)
        blend[2, 128](table, x, 0.5)
        blend[2, 128](x, table, 0.5)

    report = same_in_a_region(work, wait=True)
    assert max(kernel.member_names.count("blend") for kernel in report.kernels) >= 5, report


def a_host_array_is_copied_back_until_its_use_is_known():
    """Two arguments with the same bytes, of which the kernel writes one."""

    def work(x, _y):
        first, second = HOST[1].copy(), HOST[1].copy()
        for _ in range(3):
            blend[2, 128](first, second, 0.5)
            blend[2, 128](x, first, 0.5)
            blend[2, 128](x, second, 0.25)
            first[:] = second

    same_in_a_region(work, wait=False)


def a_large_integer_does_not_type_the_next():
    def work(x, y):
        kernel = cuda.jit(lineinfo=True)(shift)  # a new one, since Numba's own choice depends on what it has compiled
        kernel[2, 128](x, 2**63 + 5)
        kernel[2, 128](y, -1)

    same_in_a_region(work)


def a_declared_signature_needs_no_copy_of_a_table():
    """Only a launch that skips Numba's own keeps the table. One whose number must be converted is Numba's."""
    kernel = cuda.jit("void(float32[:], float32[:], float64)", lineinfo=True)(blend.py_func)
    for number, is_direct in ((0.5, True), (np.float32(0.5), False)):
        report = same_in_a_region(lambda x, _: [kernel[2, 128](x, HOST[1], number) for _ in range(8)], wait=True)  # noqa: B023
        assert (len(report.kernels) < report.launches) == is_direct, report


def compiling_sees_the_launch():
    from numba.cuda import launchconfig

    def work(x, _y):
        kernel = cuda.jit(lineinfo=True)(shift)
        with launchconfig.capture_compile_config(kernel) as captured:
            kernel[2, 128](x, 1)
        kernel[2, 128](x, 2)
        assert captured["config"].blockdim == (128, 1, 1)

    assert len(same_in_a_region(work).kernels) == 1


def a_bad_launch_is_numbas_error():
    errors, arrays = [], list(map(cuda.to_device, HOST))
    for is_fused in (False, True):
        try:
            with kfuse.fuse() if is_fused else memoryview(b""):
                blend[2, 2048](*arrays, 0.5)
        except Exception as error:
            errors.append(repr(error))
    assert errors[0] == errors[1]


def cupys_and_torchs_arrays_fuse():
    import cupy
    import torch

    for make in (cupy.asarray, lambda host: torch.from_numpy(host).cuda()):
        report = same_in_a_region(chain, make)
        assert len(report.kernels) == 1, report

    def both(x, y):
        x *= 3
        chain(x, y)
        y += 2 * x

    report = same_in_a_region(both, cupy.asarray)
    assert (report.launches, len(report.kernels)) == (6, 1), report


if __name__ == "__main__":
    globals()[sys.argv[1]]()
