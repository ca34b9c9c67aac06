import ctypes
import functools
import os

import pytest

# No test sees another's work or the user's cache, nor do the processes that it starts. tests/cache turns it on again.
os.environ["KFUSE_CACHE_MB"] = "0"
os.environ["KFUSE_CACHE_DIR"] = os.devnull


@functools.cache
def has_gpu():
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def plans_here(monkeypatch):
    """Plan in this process, for a test that watches the planner or changes it."""
    from kfuse.planner import client, work

    monkeypatch.setattr(client, "ask", lambda question, *arguments: question(*arguments))
    monkeypatch.setattr(work, "_KERNELS", {})  # what is remembered of kernels may come from a changed planner


@pytest.fixture
def queue(device):
    import kfuse

    with kfuse.Queue(device) as opened:
        yield opened
