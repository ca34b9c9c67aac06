"""The executor's launch loop, against a driver made of callbacks."""

import ctypes
from types import SimpleNamespace

import pytest
from cuda.bindings import driver as cu

import kfuse
from kfuse.backends.cuda import chains
from kfuse.backends.device import Call

CONTEXT, STREAM, BROKEN = 0x1000, 0x2000, 13


@pytest.fixture
def driver(monkeypatch):
    state = SimpleNamespace(current=CONTEXT, launches=[], attributes=[])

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

    @ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_size_t] * 4)
    def launch_with(address, function, _, extra):
        config = cu.CUlaunchConfig(address)
        attributes = (ctypes.c_size_t * 6).from_address(address)[5]  # the bindings know no length for `attrs`
        (attribute,) = [cu.CUlaunchAttribute(attributes)] * config.numAttrs
        state.attributes.append((attribute.id.name, attribute.value.cooperative))
        shape = [getattr(config, f"{part}Dim{axis}") for part in ("grid", "block") for axis in "XYZ"]
        return launch(function, *shape, config.sharedMemBytes, int(config.hStream), 0, extra)

    def in_context(action, function):
        state.current = CONTEXT
        return function()[-1]

    addresses = tuple(ctypes.cast(each, ctypes.c_void_p).value for each in (get_current, launch, launch_with))
    monkeypatch.setattr(chains, "driver_functions", lambda: addresses)
    state.context, state.callbacks = (
        SimpleNamespace(address=CONTEXT, call=in_context),
        (get_current, launch, launch_with),
    )
    return state


def run(driver, arguments, *handles_and_sizes, cooperative=None):
    calls = [
        Call(chains.Function(f"k{handle}", None, handle, None, handle == cooperative), (1, 2, 3), (4, 5, 6), 7, size)
        for handle, size in handles_and_sizes
    ]
    driver.launcher = chains.ChainLauncher(driver.context, STREAM)
    driver.launcher.launch(chains.CudaChain(calls), arguments)


@pytest.mark.parametrize("current", [CONTEXT, 0])
def test_each_call_gets_its_shape_and_its_arguments(driver, current):
    driver.current = current
    run(driver, b"a\0cde", (10, 3), (11, 0), (12, 2))
    expected = [(10, b"a\0c"), (11, None), (12, b"de")]
    assert driver.launches == [(k, [1, 2, 3, 4, 5, 6, 7], STREAM, data, (1, 2, 0)) for k, data in expected]


def test_an_error_stops_the_chain_and_names_its_kernel(driver, monkeypatch):
    def checked(result, action):
        raise kfuse.DeviceError(f"{action}: {result[0].name}")

    monkeypatch.setattr(chains, "checked", checked)
    before = kfuse.stats().device_launches
    with pytest.raises(kfuse.DeviceError, match="launch k13: CUDA_ERROR_INVALID_VALUE"):
        run(driver, b"", (10, 0), (BROKEN, 0), (12, 0))
    assert (len(driver.launches), kfuse.stats().device_launches - before) == (2, 1)
    assert driver.launcher.state.launched == 1


def test_a_cooperative_call_is_launched_as_one(driver):
    run(driver, b"ab", (10, 1), (11, 1), cooperative=11)
    assert driver.attributes == [("CU_LAUNCH_ATTRIBUTE_COOPERATIVE", 1)]
    assert driver.launches[1] == (11, [1, 2, 3, 4, 5, 6, 7], STREAM, b"b", (1, 2, 0))
