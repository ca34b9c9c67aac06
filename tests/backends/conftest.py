import numpy as np
import pytest

from backends.harness import compiled
from kfuse.backends.cpu import CpuDevice
from kfuse.backends.sim import SimDevice


@pytest.fixture
def cpu():
    return CpuDevice()


@pytest.fixture
def sim():
    return SimDevice()


@pytest.fixture(params=["cpu", "sim"])
def host(request):
    """Each of the devices that run on the host."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def run(queue):
    """Launch the kernel `k` of some CUDA C++ on `queue`. NumPy arrays are copied in, and out again."""

    def launch(source, grid, block, *arguments, options=(), shared_bytes=0):
        passed = [queue.array(item) if isinstance(item, np.ndarray) else item for item in arguments]
        queue.launch(compiled(source, options)["k"], grid, block, *passed, shared_bytes=shared_bytes)
        queue.wait()
        for original, copy in zip(arguments, passed, strict=True):
            if isinstance(original, np.ndarray):
                original[...] = copy.numpy()

    return launch
