"""Finds a device by its name."""

import os
import re
import threading
from collections.abc import Callable
from pathlib import Path

from kfuse.backends.cpu import CpuDevice
from kfuse.backends.cuda import driver
from kfuse.backends.cuda.device import CudaDevice
from kfuse.backends.device import Device
from kfuse.backends.sim import SimDevice
from kfuse.errors import DeviceError
from kfuse.frontends.architectures import DEFAULT

_GPU_FILES = ("nvidia[0-9]*", "dxg", "nvgpu", "nvhost*")  # in /dev: under Linux, under WSL, and on a Jetson
_LOCK = threading.Lock()
_OPENED: dict[tuple[object, ...], Device] = {}


def find_device(name: str | None = None) -> Device:
    """Return the named device; by default `KFUSE_DEVICE`, or else the current GPU, or else the CPU."""
    if name is not None:
        return _named(name)
    if not (setting := os.environ.get("KFUSE_DEVICE")):
        return _default()
    try:
        return _named(setting)
    except DeviceError as error:
        raise DeviceError(f"KFUSE_DEVICE is {setting!r}, but {error}") from None


def default_is_on_the_host() -> bool:
    """Whether the default device is known to be no GPU. Where there may be one, asking does not start the driver."""
    try:
        if setting := os.environ.get("KFUSE_DEVICE"):
            return _opener(setting)[0] in (_open_cpu, _open_sim)
        return not any(any(Path("/dev").glob(pattern)) for pattern in _GPU_FILES) and not driver.gpu_count()
    except DeviceError:  # the first queue raises it
        return False


def _default() -> Device:
    try:
        return _named("cuda" if driver.gpu_count() else "cpu")
    except DeviceError as error:
        raise DeviceError(f"{error} (KFUSE_DEVICE=cpu runs without the GPU)") from None


def checked_name(name: str) -> str:
    """Return a name, or raise what is wrong with it. It starts no worker, so the caller may fork."""
    open_device, groups = _opener(name)
    return SimDevice(groups[0] or DEFAULT.name).name if open_device is _open_sim else name


def _named(name: str) -> Device:
    open_device, groups = _opener(name)
    return open_device(*groups)


def _opener(name: str) -> tuple[Callable[..., Device], tuple[str | None, ...]]:
    for pattern, open_device in OPENERS.items():
        if isinstance(name, str) and (found := re.fullmatch(pattern, name)):
            return open_device, found.groups()
    raise DeviceError(f"there is no device {name!r}: use 'cuda', 'cuda:1', 'cpu', 'sim' or 'sim:sm_80'")


def _open_cuda(ordinal: str | None) -> Device:
    return _only(CudaDevice, checked_ordinal(ordinal))


def _open_cpu() -> Device:
    return _only(CpuDevice)


def _open_sim(architecture: str | None) -> Device:
    return _only(SimDevice, architecture or DEFAULT.name)


OPENERS: dict[str, Callable[..., Device]] = {
    r"cuda(?::([0-9]+))?": _open_cuda,
    r"cpu": _open_cpu,
    r"sim(?::(\w+))?": _open_sim,
}
"""The names of each kind of device, and the function that opens one, given the pattern's groups."""


def checked_ordinal(given: str | None) -> int:
    count = driver.gpu_count()
    if not count:
        raise DeviceError("no NVIDIA GPU was found: use 'cpu', or 'sim' to try the GPU's code without one")
    ordinal = int(given) if given else driver.current_gpu()
    if ordinal >= count:
        raise DeviceError(f"there is no GPU {ordinal}: the last one is 'cuda:{count - 1}'")
    return ordinal


def _only(kind: Callable[..., Device], *arguments: object) -> Device:
    """Return the process's one object for a device."""
    key = kind, *arguments
    with _LOCK:
        if key not in _OPENED:
            _OPENED[key] = kind(*arguments)
        return _OPENED[key]
