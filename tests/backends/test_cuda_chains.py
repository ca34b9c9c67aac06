"""The native launch loop, against a driver made of callbacks."""

import ctypes
from types import SimpleNamespace

import pytest

import kfuse
from kfuse.backends.cuda import chains
from kfuse.backends.device import Call

CONTEXT, STREAM, BROKEN = 0x1000, 0x2000, 13


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(current=CONTEXT, launches=[])

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_size_t))
    def get_current(context):
        context[0] = state.current
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t, *[ctypes.c_uint] * 7, *[ctypes.c_size_t] * 3)
    def launch(function, *rest):
        *shape, stream, _, extra = rest
        one, data, two, size, end = (ctypes.c_size_t * 5).from_address(extra) if extra else (1, 0, 2, 0, 0)
        arguments = ctypes.string_at(data, ctypes.c_size_t.from_address(size).value) if extra else None
        state.launches.append((function, shape, stream, arguments, (one, two, end)))
        return int(function == BROKEN)

    def in_context(action, function):
        state.current = CONTEXT
        return function()[-1]

    addresses = tuple(ctypes.cast(each, ctypes.c_void_p).value for each in (get_current, launch))
    monkeypatch.setattr(chains, "driver_functions", lambda: addresses)
    state.context, state.callbacks = SimpleNamespace(address=CONTEXT, call=in_context), (get_current, launch)
    return state


def chain_of(driver, *handles_and_sizes):
    calls = [
        Call(chains.Function(f"k{handle}", None, handle), (1, 2, 3), (4, 5, 6), 7, size)
        for handle, size in handles_and_sizes
    ]
    return chains.CudaChain(calls, driver.context)


@pytest.mark.parametrize("current", [CONTEXT, 0])
def test_each_call_gets_its_shape_and_its_arguments(driver, current):
    driver.current = current
    chain_of(driver, (10, 3), (11, 0), (12, 2)).launch(STREAM, b"a\0cde")
    expected = [(10, b"a\0c"), (11, None), (12, b"de")]
    assert driver.launches == [(k, [1, 2, 3, 4, 5, 6, 7], STREAM, data, (1, 2, 0)) for k, data in expected]


def test_an_error_stops_the_chain_and_names_its_kernel(driver, monkeypatch):
    def checked(result, action):
        raise kfuse.DeviceError(f"{action}: {result[0].name}")

    monkeypatch.setattr(chains, "checked", checked)
    before = kfuse.stats().device_launches
    with pytest.raises(kfuse.DeviceError, match="launch k13: CUDA_ERROR_INVALID_VALUE"):
        chain_of(driver, (10, 0), (BROKEN, 0), (12, 0)).launch(STREAM, b"")
    assert (len(driver.launches), kfuse.stats().device_launches - before) == (2, 1)


def test_the_loop_is_ready_once_the_driver_is():
    chains.native_loop.cache_clear()
    with chains.preparing_the_loop():
        pass
    assert chains.native_loop.cache_info().currsize == 1
