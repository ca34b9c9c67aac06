"""Which device a program is built for and runs on."""

import os
from typing import NamedTuple

from cuda.bindings import driver as cu

from kfuse.backends import registry
from kfuse.backends.cuda import driver
from kfuse.errors import DeviceError

_CPU_CAPABILITY = 90


class Target(NamedTuple):
    emulated: str | None
    """`cpu` or a name of `sim`, or None for a GPU."""
    capability: int
    only_gpu: str | None = None
    """What `CUDA_VISIBLE_DEVICES` must be, if one GPU was named."""


def find_target(name: str | None) -> Target:
    """Choose as `Queue` does, but open nothing: the device is the program's to use."""
    if name is not None:
        return _named(name)
    setting = os.environ.get("KFUSE_DEVICE")
    try:
        return _named(setting or ("cuda" if driver.gpu_count() else "cpu"))
    except DeviceError as error:
        hint = f"{error} (KFUSE_DEVICE=cpu runs without the GPU)"
        raise DeviceError(f"KFUSE_DEVICE is {setting!r}, but {error}" if setting else hint) from None


def _named(given: str) -> Target:
    name = registry.checked_name(given)
    kind, _, detail = name.partition(":")
    if kind == "cuda":
        ordinal = registry.checked_ordinal(detail or "0")
        return Target(None, _capability_of(ordinal), _as_listed(ordinal) if detail else None)
    return Target(name, int(detail.removeprefix("sm_")) if kind == "sim" else _CPU_CAPABILITY)


def _capability_of(ordinal: int) -> int:
    attributes = (f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}" for part in ("MAJOR", "MINOR"))
    answers = (cu.cuDeviceGetAttribute(getattr(cu.CUdevice_attribute, each), ordinal) for each in attributes)
    major, minor = (int(driver.checked(answer, "be queried")) for answer in answers)
    return 10 * major + minor


def _as_listed(ordinal: int) -> str:
    """An ordinal counts the GPUs that are visible now."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return listed[ordinal] if ordinal < len(listed) and listed[ordinal] else str(ordinal)
