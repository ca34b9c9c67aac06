"""What the program may ask before it has a context: about the devices, and about errors."""

import os
from typing import Annotated

from cuda.bindings.driver import CUdevice_attribute

from kfuse.backends.host.memory import PHYSICAL_BYTES
from kfuse.errors import DeviceError
from kfuse.frontends.architectures import REGISTERS, WARP_SIZE
from kfuse.interop.emulator.abi import Failure, Int, Status, Unsigned, require
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.error_texts import descriptions

Ordinal = Annotated[int, "a device that exists"]

PITCH_ALIGNMENT = 512
_FEATURES = """
    CAN_MAP_HOST_MEMORY UNIFIED_ADDRESSING MANAGED_MEMORY CONCURRENT_MANAGED_ACCESS HOST_REGISTER_SUPPORTED
    MEMORY_POOLS_SUPPORTED
"""
_LIMITS = {
    "WARP_SIZE": WARP_SIZE,
    "MULTIPROCESSOR_COUNT": 8,
    "MAX_REGISTERS_PER_BLOCK": REGISTERS,
    "MAX_REGISTERS_PER_MULTIPROCESSOR": REGISTERS,
    "MAX_SHARED_MEMORY_PER_BLOCK": 48 << 10,
    "TOTAL_CONSTANT_MEMORY": 64 << 10,
    "MAX_PITCH": 2**31 - 1,
    "TEXTURE_ALIGNMENT": PITCH_ALIGNMENT,
    **dict.fromkeys(_FEATURES.split(), 1),
}
"""Every other attribute is 0, or comes from the device's target."""


class Devices:
    """Answers the calls about devices. They are all alike, and each can use the others' memory."""

    def __init__(self, engine: Engine) -> None:
        self._host, device, target = engine.host, engine.device, engine.device.target
        self._name, self.is_initialized = device.description.encode(), False
        self.count = _setting("KFUSE_SIM_DEVICES", 1)
        self.total_bytes = min(_setting("KFUSE_SIM_MEMORY_MB", PHYSICAL_BYTES) << 20, PHYSICAL_BYTES)
        """Of each."""
        self.capability = (architecture := target.architecture).capability
        self.limits = _LIMITS | {
            "COMPUTE_CAPABILITY_MAJOR": self.capability // 10,
            "COMPUTE_CAPABILITY_MINOR": self.capability % 10,
            "MAX_THREADS_PER_BLOCK": target.max_threads,
            "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": target.shared_bytes,
            "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": architecture.shared_bytes,
            "RESERVED_SHARED_MEMORY_PER_BLOCK": architecture.reserved_shared_bytes,
            "MAX_THREADS_PER_MULTIPROCESSOR": architecture.threads,
            "MAX_BLOCKS_PER_MULTIPROCESSOR": architecture.blocks,
        }
        for axis, threads, blocks in zip("XYZ", target.max_block, target.max_grid, strict=True):
            self.limits |= {f"MAX_BLOCK_DIM_{axis}": threads, f"MAX_GRID_DIM_{axis}": blocks}
        self._values = {
            int(getattr(CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{k}")): value for k, value in self.limits.items()
        }

    def ordinal(self, word: int) -> int:
        require((number := word % 2**32) < self.count, Status.CUDA_ERROR_INVALID_DEVICE)
        return number

    def cuInit(self, flags: Unsigned) -> None:
        require(not flags)
        require(self.count, Status.CUDA_ERROR_NO_DEVICE)
        self.is_initialized = True

    def cuDeviceGetCount(self, out: int) -> None:
        self._host.store(out, self.count, "i")

    def cuDeviceGet(self, out: int, device: Ordinal) -> None:
        self._host.store(out, device, "i")

    def cuDeviceGetName(self, out: int, room: Int, device: Ordinal) -> None:
        self._write_text(out, room, self._name)

    def cuDeviceGetPCIBusId(self, out: int, room: Int, device: Ordinal) -> None:
        self._write_text(out, room, b"0000:%02x:00.0" % device)

    def cuDeviceGetUuid(self, out: int, device: Ordinal) -> None:
        self._host.write(out, b"kfuse %010d" % device)

    cuDeviceGetUuid_v2 = cuDeviceGetUuid

    def cuDeviceTotalMem_v2(self, out: int, device: Ordinal) -> None:
        self._host.store(out, self.total_bytes)

    def cuDeviceGetAttribute(self, out: int, attribute: Int, device: Ordinal) -> None:
        require(0 < attribute < CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX)
        is_bus = attribute == CUdevice_attribute.CU_DEVICE_ATTRIBUTE_PCI_BUS_ID
        self._host.store(out, device if is_bus else self._values.get(attribute, 0), "i")

    def cuDeviceComputeCapability(self, out_major: int, out_minor: int, device: Ordinal) -> None:
        self._host.store(out_major, self.capability // 10, "i")
        self._host.store(out_minor, self.capability % 10, "i")

    def cuDeviceCanAccessPeer(self, out: int, device: Ordinal, peer: Ordinal) -> None:
        self._host.store(out, device != peer, "i")

    def cuProfilerStart(self) -> None:
        """It means something only to a profiler."""

    cuProfilerStop = cuProfilerStart

    def cuGetErrorName(self, status: Int, out: int) -> None:
        self._host.store(out, self._host.constant(self._name_of(status, out).encode()))

    def cuGetErrorString(self, status: Int, out: int) -> None:
        """The runtime has the driver's codes too, but for a few."""
        words = self._name_of(status, out).removeprefix("CUDA_ERROR_").replace("_", " ").lower()
        self._host.store(out, self._host.constant(descriptions().get(status, words).encode()))

    def _name_of(self, status: int, out: int) -> str:
        try:
            return str(Status(status).name)
        except ValueError:
            self._host.store(out, 0)
            raise Failure from None

    def _write_text(self, out: int, room: int, text: bytes) -> None:
        require(room > 0)
        self._host.write(out, text[: room - 1] + b"\0")


def _setting(name: str, default: int) -> int:
    if not (text := os.environ.get(name) or str(default)).isdecimal():
        raise DeviceError(f"{name} must be a whole number, not {text!r}")
    return int(text)
