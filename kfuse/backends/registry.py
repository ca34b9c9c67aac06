"""Finds a device by its name."""

import functools
import os
import re
import threading

from kfuse.backends import assembler, driver
from kfuse.backends.cpu import CpuDevice
from kfuse.backends.cuda import CudaDevice
from kfuse.backends.device import Device
from kfuse.backends.sim import SimDevice
from kfuse.errors import DeviceError
from kfuse.ir import llvm

_NAME = re.compile(r"cpu|cuda(:[0-9]+)?|sim(:\w+)?")
_LOCK = threading.Lock()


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


def _default() -> Device:
    llvm.warm_up()  # before the driver starts, which is slow
    try:
        return _named("cuda" if driver.gpu_count() else "cpu")
    except DeviceError as error:
        raise DeviceError(f"{error} (KFUSE_DEVICE=cpu runs without the GPU)") from None


def _named(name: str) -> Device:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise DeviceError(f"there is no device {name!r}: use 'cuda', 'cuda:1', 'cpu', 'sim' or 'sim:sm_80'")
    kind, _, variant = name.partition(":")
    _warm_up(kind)
    if kind == "cuda":
        variant = str(_checked_ordinal(variant))
    with _LOCK:
        return _open(kind, variant or "sm_90")


def _warm_up(kind: str) -> None:
    """Workers get ready while the device opens."""
    llvm.warm_up()
    if kind != "cpu":
        assembler.warm_up()


def _checked_ordinal(given: str) -> int:
    count = driver.gpu_count()
    if not count:
        raise DeviceError("no NVIDIA GPU was found: use 'cpu', or 'sim' to try the GPU's code without one")
    ordinal = int(given) if given else driver.current_gpu()
    if ordinal >= count:
        raise DeviceError(f"there is no GPU {ordinal}: the last one is 'cuda:{count - 1}'")
    return ordinal


@functools.cache
def _open(kind: str, variant: str) -> Device:
    return CpuDevice() if kind == "cpu" else SimDevice(variant) if kind == "sim" else CudaDevice(int(variant))
