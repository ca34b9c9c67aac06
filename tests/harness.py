"""Runs a script of launches with fusion on and off, and insists on the same bits."""

import functools
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kfuse

PRELUDE = """
#define KERNEL extern "C" __global__ void
#define ID int i = blockIdx.x * blockDim.x + threadIdx.x
#define XY int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y
"""
GPUS = ["sim", pytest.param("cuda", marks=pytest.mark.gpu)]


def gpu_fixture():
    """Return a `device` fixture for a file whose tests do not apply to cpu."""
    return pytest.fixture(params=GPUS)(lambda request: request.param)


@functools.cache
def cuda(source):
    return kfuse.Program.from_cuda(PRELUDE + source)


def environment_with_kfuse():
    """Return an environment in which a new process imports this very kfuse."""
    folders = [str(Path(kfuse.__file__).parents[1]), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def ints(*shape, seed=0):
    return np.random.default_rng(seed).integers(-1000, 1000, shape, dtype=np.int32)


def each(queue, kernel, n, *args, block=128):
    """Launch a thread for each of `n` elements, with `n` as the last argument."""
    return queue.launch(kernel, -(-n // block), block, *args, n)


def plane(queue, kernel, width, height, *args, block=(16, 4)):
    return queue.launch(kernel, (-(-width // block[0]), -(-height // block[1])), block, *args, width, height)


def run(queue, script, fuse, host):
    arrays = {name: queue.array(data) for name, data in host.items()}
    with queue.fusion(fuse) as region:
        script(**arrays)
    return SimpleNamespace(report=region.report, **{name: array.numpy() for name, array in arrays.items()})


def fused(queue, script, **host):
    """Return the report and the arrays after `script(**arrays)`. Arrays that the script makes die with it."""
    plain, result = run(queue, script, False, host), run(queue, script, True, host)
    for name in host:
        assert getattr(result, name).tobytes() == getattr(plain, name).tobytes(), f"{name} changes with fusion"
    return result


def groups(result):
    return [list(kernel.members) for kernel in result.report.kernels]


def reasons(result):
    return [refusal.reason for refusal in result.report.refusals]
