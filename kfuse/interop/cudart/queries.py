"""What the program may ask about its one device and about errors, and the hints that it may give."""

import ctypes
import functools
import re

from cuda.bindings import driver as cu
from cuda.bindings import runtime

from kfuse.backends.cuda.device import CudaDevice
from kfuse.backends.device import Device
from kfuse.errors import DeviceError
from kfuse.interop.cudart.abi import Failure, Int, Status, require, store
from kfuse.interop.cudart.memory import PITCH_ALIGNMENT, Memory

_ATTRIBUTES = {
    name.removeprefix("cudaDevAttr").lower(): int(each) for name, each in runtime.cudaDeviceAttr.__members__.items()
}
_PROPERTIES_BYTES = 1008  # of cudaDeviceProp, throughout CUDA 13
_PROPERTIES = {
    "major": "ComputeCapabilityMajor",
    "minor": "ComputeCapabilityMinor",
    "sharedMemPerBlock": "MaxSharedMemoryPerBlock",
    "sharedMemPerBlockOptin": "MaxSharedMemoryPerBlockOptin",
    "sharedMemPerMultiprocessor": "MaxSharedMemoryPerMultiprocessor",
    "reservedSharedMemPerBlock": "ReservedSharedMemoryPerBlock",
    "regsPerBlock": "MaxRegistersPerBlock",
    "regsPerMultiprocessor": "MaxRegistersPerMultiprocessor",
    "totalConstMem": "TotalConstantMemory",
    "memPitch": "MaxPitch",
    "memoryBusWidth": "GlobalMemoryBusWidth",
}
"""The attribute behind each field of cudaDeviceProp, unless it has the field's own name."""
_PLAIN_PROPERTIES = """
    warpSize maxThreadsPerBlock maxThreadsPerMultiProcessor maxBlocksPerMultiProcessor multiProcessorCount l2CacheSize
    textureAlignment asyncEngineCount concurrentKernels canMapHostMemory unifiedAddressing managedMemory integrated
    concurrentManagedAccess hostRegisterSupported canUseHostPointerForRegisteredMem memoryPoolsSupported ECCEnabled
    pciBusID pciDeviceID pciDomainID
"""
_WITHOUT_A_GPU = {
    "WarpSize": 32,
    "MultiProcessorCount": 8,
    "MaxThreadsPerMultiProcessor": 2048,
    "MaxBlocksPerMultiprocessor": 32,
    "MaxRegistersPerBlock": 65_536,
    "MaxRegistersPerMultiprocessor": 65_536,
    "MaxSharedMemoryPerBlock": 48 << 10,
    "TotalConstantMemory": 64 << 10,
    "MaxPitch": 2**31 - 1,
    "TextureAlignment": PITCH_ALIGNMENT,
    **dict.fromkeys(("CanMapHostMemory", "UnifiedAddressing", "ManagedMemory", "ConcurrentManagedAccess"), 1),
    **dict.fromkeys(("HostRegisterSupported", "MemoryPoolsSupported"), 1),
}
"""Every other attribute of cpu and sim is 0, or comes from the device's target."""
_HOST_FAULTS = {
    ": assertion `": Status.cudaErrorAssert,
    ": misaligned ": Status.cudaErrorMisalignedAddress,
    ", outside ": Status.cudaErrorIllegalAddress,
}
"""The words by which the faults of cpu and sim are told apart."""


def capability_of(device: Device) -> int:
    """Return the compute capability that the program is compiled for."""
    return int((device.architecture or "sm_90").removeprefix("sm_"))


def status_of(fault: DeviceError) -> int:
    """Return CUDA's code for a fault. The driver's codes are the runtime's too."""
    if named := re.search(r"\((CUDA_ERROR_\w+)\)", str(fault)):
        return int(getattr(cu.CUresult, named[1]))
    codes = (code for words, code in _HOST_FAULTS.items() if words in str(fault))
    return int(next(codes, Status.cudaErrorLaunchFailure))


class Queries:
    """Answers the calls about the device: from the driver on a GPU, and otherwise from a table."""

    def __init__(self, device: Device, memory: Memory) -> None:
        self._device, self._memory, self.capability = device, memory, capability_of(device)
        target = device.target
        values = _WITHOUT_A_GPU | {
            "ComputeCapabilityMajor": self.capability // 10,
            "ComputeCapabilityMinor": self.capability % 10,
            "MaxThreadsPerBlock": target.max_threads,
            "MaxSharedMemoryPerBlockOptin": target.shared_bytes,
            "MaxSharedMemoryPerMultiprocessor": target.shared_bytes,
        }
        for axis, threads, blocks in zip("XYZ", target.max_block, target.max_grid, strict=True):
            values |= {f"MaxBlockDim{axis}": threads, f"MaxGridDim{axis}": blocks}
        self._values = {_ATTRIBUTES[name.lower()]: value for name, value in values.items()}

    def attribute(self, name: str) -> int:
        """Return an attribute by its name in `cudaDeviceAttr`, without the prefix."""
        return self._attribute(_ATTRIBUTES[name.lower()])

    def cudaGetDeviceCount(self, out: int) -> None:
        store(out, 1, ctypes.c_int)

    def cudaGetDevice(self, out: int) -> None:
        store(out, 0, ctypes.c_int)

    def cudaSetDevice(self, device: Int) -> None:
        require(device == 0, Status.cudaErrorInvalidDevice)

    def cudaSetDeviceFlags(self, flags: Int) -> None:
        """Mapping is always on, and how the host waits changes no result."""

    def _take_hint(self) -> None:
        """A hint changes no result."""

    cudaDeviceSetCacheConfig = cudaFuncSetCacheConfig = cudaMemAdvise = cudaMemPrefetchAsync = _take_hint

    def cudaRuntimeGetVersion(self, out: int) -> None:
        store(out, runtime.CUDART_VERSION, ctypes.c_int)

    def cudaDriverGetVersion(self, out: int) -> None:
        is_gpu = isinstance(self._device, CudaDevice)
        store(out, cu.cuDriverGetVersion()[1] if is_gpu else runtime.CUDART_VERSION, ctypes.c_int)

    def cudaDeviceGetAttribute(self, out: int, attribute: Int, device: Int) -> None:
        self.cudaSetDevice(device)
        store(out, self._attribute(attribute), ctypes.c_int)

    def cudaGetDeviceProperties(self, out: int, device: Int) -> None:
        require(out)
        self.cudaSetDevice(device)
        ctypes.memset(out, 0, _PROPERTIES_BYTES)
        properties = runtime.cudaDeviceProp(out)
        for field in [*_PROPERTIES, *_PLAIN_PROPERTIES.split()]:
            setattr(properties, field, self.attribute(_PROPERTIES.get(field, field)))
        properties.maxThreadsDim = [self.attribute(f"MaxBlockDim{axis}") for axis in "XYZ"]
        properties.maxGridSize = [self.attribute(f"MaxGridDim{axis}") for axis in "XYZ"]
        properties.totalGlobalMem = self._memory.total_bytes
        name = self._device.description.removesuffix(f" (sm_{self.capability})").encode()[:255]
        ctypes.memmove(out, name, len(name))

    def kfuse_error_name(self, out: int, status: Int) -> None:
        store(out, ctypes.addressof(_text("cudaGetErrorName", status)))

    def kfuse_error_string(self, out: int, status: Int) -> None:
        store(out, ctypes.addressof(_text("cudaGetErrorString", status)))

    def _attribute(self, number: int) -> int:
        require(number in _ATTRIBUTES.values())
        if number == runtime.cudaDeviceAttr.cudaDevAttrCooperativeLaunch:  # the call for it is not supported
            return 0
        if not isinstance(self._device, CudaDevice):
            return self._values.get(number, 0)
        try:
            status, value = cu.cuDeviceGetAttribute(cu.CUdevice_attribute(number), self._device.ordinal)
        except ValueError:
            raise Failure(Status.cudaErrorInvalidValue) from None
        require(not status)
        return int(value)


@functools.cache
def _text(function: str, status: int) -> ctypes.Array[ctypes.c_char]:
    """The program may keep the text for good."""
    try:
        return ctypes.create_string_buffer(getattr(runtime, function)(Status(status))[1])
    except ValueError:
        return ctypes.create_string_buffer(b"unrecognized error code")
