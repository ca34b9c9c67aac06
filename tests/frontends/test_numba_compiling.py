"""Numba's IR on its way in: what it becomes, what it fuses with, and what is refused."""

import gc
import importlib.metadata
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from numba import cuda
from numba.cuda import launchconfig
from numba.cuda.cudadrv import nvvm
from numba.cuda.extending import overload
from numpy.testing import assert_array_equal

import kfuse
from frontends.numba_support import require_numbas_back_end, run
from kfuse.frontends.numba import Untakeable, internals, source
from kfuse.interop.numba.launches import specialization_for

WEIGHTS = np.array([1, 2, 1], np.float32)
ADD = 'extern "C" __global__ void add(float* x, float* y) { int i = blockIdx.x * 64 + threadIdx.x; y[i] += x[i]; }'


@cuda.jit
def weigh(x, out):
    i = cuda.grid(1)
    if i < out.size:
        out[i] = x[i] * WEIGHTS[i % 3]


def test_numba_kernels_fuse_with_cuda_cpp_through_strided_views(queue):
    add, host = kfuse.Program.from_cuda(ADD)["add"], np.random.default_rng(0).random(512, np.float32)
    x, y, z = queue.array(host), queue.array(host[:256]), queue.zeros(512, np.float32)
    with queue.fusion() as region:
        t = queue.empty_like(y)
        queue.launch(weigh, 2, 128, x[::-2], t)
        queue.launch(add, 4, 64, t, y)
        queue.launch(weigh, 3, 96, y, z[::2])
        del t
    weights = np.resize(WEIGHTS, 256)
    assert_array_equal(z.numpy()[::2], (host[:256] + host[::-2] * weights) * weights)
    assert (len(region.report.kernels), region.report.eliminated_bytes) == (1, 1024)


def test_the_code_takes_only_what_it_uses_and_addresses_only_its_roots():
    x = kfuse.Queue("cpu").zeros(8, np.float32)
    kernel = specialization_for(weigh, (x[::2], x)).kernel
    module = kernel.body.module
    assert kernel.name == module.entry.name == "weigh"
    assert [each.name for each in module.entry.parameters] == ["x", "x.strides.0", "out.size", "out"]
    assert [each.constant for each in module.variables.values()] == [True]
    assert not {"inttoptr", "ptrtoint", "alloca"} & {each.opcode for each in module.entry.instructions()}


@cuda.jit
def accumulate(x, total):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        cuda.atomic.add(total, i % 2, x[i])


def test_a_strided_range_needs_no_stack():
    x = kfuse.Queue("cpu").zeros(8, np.float32)
    entry = specialization_for(accumulate, (x, x)).kernel.body.module.entry
    assert "alloca" not in {each.opcode for each in entry.instructions()}


def test_atomics_are_relaxed_and_fuse(queue):
    x, total = queue.array(np.ones(600, np.float32)), queue.zeros(2, np.float32)
    with queue.fusion() as region:
        t = queue.empty_like(x)
        queue.launch(weigh, 5, 128, x, t)
        queue.launch(accumulate, 2, 64, t, total)
        del t
    assert list(total.numpy()) == [400, 400]
    (kernel,) = region.report.kernels
    assert region.report.eliminated_bytes == 2400
    assert ".sys" not in (kernel.ptx or "")


def test_what_numba_leaves_behind_keeps_no_temporary_alive(request):
    request.addfinalizer(gc.enable)
    gc.disable()
    queue, never_compiled = kfuse.Queue("cpu"), cuda.jit(weigh.py_func)
    x, out = (queue.array(np.ones(600, np.float32)) for _ in range(2))

    def step():
        t = queue.empty_like(x)
        queue.launch(never_compiled, 5, 128, x, t)
        queue.launch(never_compiled, 5, 128, t, out)

    with queue.fusion() as region:
        step()
    assert region.report.eliminated_bytes == x.nbytes


PRINT_IR = """
import sys, numpy as np, kfuse
assert "numba" not in sys.modules
from numba import cuda
from kfuse.interop.numba.launches import specialization_for
from kfuse.ir.printer import print_module

def make():
    table = np.arange(4)
    first, second = cuda.jit(lambda i: table[i]), cuda.jit(lambda i: cuda.shared.array(4, np.int64)[i])
    @cuda.jit
    def kernel(x):
        def twice(v):
            return v + v
        a, b, c = 0, 1, 2
        for i in range(x.size):
            a, b, c = b + first(i), c * second(i), twice(a)
        x[0] = a + b + c
    return specialization_for(kernel, [kfuse.Queue("cpu").zeros(4, int)]).kernel

print(print_module([make() for _ in range(int(sys.argv[1]))][-1].body.module))
"""


def test_equal_kernels_give_equal_code_in_another_process():
    def code(count):
        environment = {**os.environ, "PYTHONHASHSEED": count}
        return subprocess.check_output([sys.executable, "-c", PRINT_IR, count], text=True, env=environment)

    assert "ptx_kernel void @kernel(" in (first := code("1"))
    assert code("2") == first


@pytest.mark.parametrize("name", ["vprintf", "shared_0", "<lambda>", "größe", "_"])
def test_a_kernel_may_have_any_name(queue, name):
    def kernel(größe, t):
        t[0] = größe

    kernel.__name__ = name
    assert run(queue, cuda.jit(kernel), 1, 1, 3, np.zeros(1)) == 3


# Where the language leaves results open, they are those of the PTX that Numba's own back end makes.


def convert(x, _, out):
    out[cuda.grid(1)] = x[cuda.grid(1)]


def integer_operators(x, y, out):
    i = cuda.grid(1)
    a, b, row = x[i], y[i], out[5 * i :]
    row[0], row[1], row[2], row[3], row[4] = a << b, a >> b, a // b, a % b, a * b


def remainders(x, y, out):
    i = cuda.grid(1)
    out[2 * i], out[2 * i + 1] = x[i] % y[i], x[i] // y[i]


def approximations(x, y, out):
    i = cuda.grid(1)
    a, b, row = x[i], y[i], out[5 * i :]
    row[0], row[1], row[2], row[3], row[4] = a / b, math.sqrt(a), -a, abs(a), max(a, b)


INTEGERS = [0, 1, -1, 7, -7, 33, 64, 65, 2**32 + 1, 2**63 - 1, -(2**63)]
REALS = [0, -0.0, 1e-40, 1, -1.5, 3, 200, 300, -200, 70000, 2**33, -(2.0**70), np.inf, np.nan]
DYADIC = [0, 0.25, 1, -1.5, 3, -200, np.inf, np.nan]
OPEN_CASES = [
    *((convert, REALS, np.float32, to, False) for to in (np.int8, np.uint8, np.int16, np.uint32, np.int64)),
    *((integer_operators, INTEGERS, of, of, False) for of in (np.int64, np.uint64, np.int32)),
    (remainders, DYADIC, np.float64, np.float64, False),
    (approximations, REALS, np.float32, np.float32, True),
]


@pytest.mark.parametrize(("function", "values", "given", "wanted", "fastmath"), OPEN_CASES)
def test_results_are_those_of_numbas_own_ptx(queue, function, values, given, wanted, fastmath):
    require_numbas_back_end()
    x, y = (queue.array(each.ravel().astype(given)) for each in np.meshgrid(values, values))
    ours, theirs = (queue.zeros(5 * x.size, wanted) for _ in range(2))
    signature = "void({0}[::1], {0}[::1], {1}[::1])".format(np.dtype(given), np.dtype(wanted))
    ptx, _ = cuda.compile_ptx(function, signature, cc=(7, 5), fastmath=fastmath)
    (kernel,) = kfuse.Program.from_ptx(ptx).kernels.values()
    fields = (field for a in (x, y, theirs) for field in (0, 0, a.size, a.dtype.itemsize, a, a.size, *a.strides))
    queue.launch(kernel, 1, x.size, *fields)
    queue.launch(cuda.jit(fastmath=fastmath)(function), 1, x.size, x, y, ours)
    assert_array_equal(ours.numpy(), theirs.numpy())


def test_no_libnvvm_is_needed(monkeypatch):
    def missing():
        raise OSError("libnvvm.so")

    monkeypatch.setattr(nvvm, "NVVM", missing)
    assert run(kfuse.Queue("cpu"), cuda.jit(convert), 1, 1, np.ones(1), 0, np.zeros(1)) == 1
    assert nvvm.NVVM is missing


# Refusals


class OnDevice:
    @property
    def __cuda_array_interface__(self):
        return {"shape": (1,), "typestr": "<f8", "data": (4096, False), "version": 3}


def block_size():
    raise NotImplementedError


@overload(block_size)
def _block_size():
    size = launchconfig.ensure_current_launch_config().blockdim[0]
    return lambda: size


def untakeable_kernels():
    outside, captured = cuda.declare_device("outside", "float64()"), OnDevice()

    def plain(out):
        out[0] = 1

    def calls(out):
        out[0] = outside()

    def waits(out):
        cuda.cg.this_grid().sync()

    def captures(out):
        out[0] = captured[0]

    def adapts(out):
        out[0] = block_size()

    return {
        "plain: with debug=True": cuda.jit(debug=True, opt=False)(plain),
        "plain: it has argument extensions": cuda.jit(extensions=[object()])(plain),
        "plain: it links other files": cuda.jit(link=["other.cu"])(plain),
        "calls: .*calls outside, which is not defined": cuda.jit(calls),
        "waits: it uses cooperative groups": cuda.jit(waits),
        "captures: it uses a device array that is not an argument": cuda.jit(captures),
        "adapts: its code depends on the launch's configuration": cuda.jit(adapts),
    }


@pytest.mark.parametrize("cause", list(untakeable_kernels()))
def test_what_only_numba_can_run_is_refused_once(cause, monkeypatch):
    kernel, out = untakeable_kernels()[cause], kfuse.Queue("cpu").zeros(1, np.float64)
    for _ in range(2):
        with pytest.raises(Untakeable, match=cause):
            specialization_for(kernel, [out])
        monkeypatch.setattr(source, "compile_for", None)


def test_a_kernel_that_needs_numbas_allocator_is_told_so(monkeypatch):
    @cuda.jit
    def slices(out):
        rest = out[1:]
        rest[0] = 1

    monkeypatch.setattr(cuda.config, "CUDA_ENABLE_NRT", True)
    with pytest.raises(Untakeable, match=r"slices: it allocates .* Numba's allocator; .*CUDA_ENABLE_NRT off$"):
        specialization_for(slices, [kfuse.Queue("cpu").zeros(2)])


def test_an_argument_that_kfuse_cannot_pass_is_refused():
    with pytest.raises(Untakeable, match="weigh: it was given a str"):
        specialization_for(weigh, ["x", 1])


def test_a_typing_error_has_numbas_message_and_the_users_line():
    @cuda.jit
    def wrong(out):
        out[0] = 1
        out[0] = out.missing

    with pytest.raises(kfuse.CompileError, match="Unknown attribute 'missing'") as caught:
        run(kfuse.Queue("cpu"), wrong, 1, 1, np.zeros(1))
    assert not isinstance(caught.value, Untakeable)
    assert (caught.value.file, caught.value.line) == (__file__, wrong.py_func.__code__.co_firstlineno + 3)


def test_only_kernels_can_be_launched():
    queue = kfuse.Queue("cpu")
    with pytest.raises(kfuse.LaunchError, match="convert is a device function"):
        queue.launch(cuda.jit(device=True)(convert), 1, 1, 1, 2, 3)
    with pytest.raises(kfuse.LaunchError, match="launch takes a kernel"):
        queue.launch(cuda.threadIdx, 1, 1)


def test_another_release_of_numba_is_named(monkeypatch):
    check = internals.private_modules.__wrapped__
    monkeypatch.delattr(nvvm, "llvm_replace")
    with pytest.raises(Untakeable, match=r"not as expected .*llvm_replace"):
        check()
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "0.31.0")
    with pytest.raises(Untakeable, match=r"0\.31\.0 is installed, and kfuse needs numba-cuda 0\.30"):
        check()
