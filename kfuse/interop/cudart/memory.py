"""The program's memory, and which allocation an address means.

An address is a plain number to the program, which may store it anywhere in any disguise. So every allocation is
exposed from the start, and a kernel that follows a pointer of unknown origin counts as touching them all.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from cuda.bindings import driver as cu
from cuda.bindings.runtime import cudaMemoryType, cudaPointerAttributes

from kfuse.backends.cuda.device import CudaDevice
from kfuse.backends.device import ALLOCATION_ALIGNMENT
from kfuse.backends.host.memory import PHYSICAL_BYTES
from kfuse.backends.sim import SimDevice
from kfuse.errors import DeviceError
from kfuse.interop.cudart.abi import Failure, Int, Status, require, store
from kfuse.interop.cudart.work import Work
from kfuse.ir.types import round_up
from kfuse.scheduler.memory.allocation import Allocation, Pointer
from kfuse.scheduler.memory.imports import Imported
from kfuse.scheduler.memory.views import View, allocate

DEVICE, PINNED, MANAGED = (getattr(cudaMemoryType, f"cudaMemoryType{name}") for name in ("Device", "Host", "Managed"))
BYTE = np.dtype(np.uint8)
PITCH_ALIGNMENT = 512
_NO_DEVICE = -2


@dataclass(frozen=True)
class Block:
    """What the program got from one call."""

    address: int
    nbytes: int
    allocation: Allocation
    kind: int
    """`DEVICE`, `PINNED` or `MANAGED`."""
    release: Callable[[], object] | None = None
    """What gives it back, if kfuse does not."""
    is_variable: bool = False


class Memory:
    """Answers the calls that allocate, free and register memory."""

    def __init__(self, work: Work) -> None:
        self._work, self._device = work, work.device
        self._addresses = work.scheduler.addresses
        self._blocks: dict[Allocation, Block] = {}
        self._registered: dict[int, int] = {}
        """Where each range from `cudaHostRegister` starts and stops."""
        self.on_change: Callable[[], None] = lambda: None
        """Called when what was concluded from an address may no longer hold."""
        self.is_shared_with_host = False
        """Whether there has been memory that both kernels and the host can use."""
        self._margin = 0 if isinstance(self._device, SimDevice) else ALLOCATION_ALIGNMENT
        """On either side, so that a pointer just outside a block is not taken for a neighbour's. sim has its own."""

    def find(self, address: int) -> Block | None:
        """Return the block that an address lies in, or just behind."""
        allocation = self._addresses.find(address)
        return self._blocks.get(allocation) if allocation else None

    def pointer_at(self, address: int) -> Pointer | None:
        block = self.find(address)
        return block.allocation.at(address) if block else None

    def is_shared(self, allocation: Allocation) -> bool:
        """Whether the host can use it too."""
        return allocation in self._blocks and self._blocks[allocation].kind != DEVICE

    def add_variable(self, view: View) -> Block:
        address = view.start.allocation.address() + view.start.offset
        return self._add(Block(address, view.size, view.start.allocation, DEVICE, is_variable=True))

    @functools.cached_property
    def total_bytes(self) -> int:
        if isinstance(device := self._device, CudaDevice):
            return int(device.context.call("be queried", cu.cuDeviceTotalMem, device.ordinal))
        return PHYSICAL_BYTES

    def cudaMalloc(self, out: int, nbytes: int) -> None:
        self._allocate(out, nbytes, DEVICE)

    cudaMallocAsync = cudaMalloc

    def cudaMallocPitch(self, out: int, out_pitch: int, width: int, height: int) -> None:
        store(out_pitch, pitch := round_up(width, PITCH_ALIGNMENT))
        self._allocate(out, pitch * height, DEVICE)

    def cudaMallocManaged(self, out: int, nbytes: int, flags: Int) -> None:
        self._allocate(out, nbytes, MANAGED)

    def cudaMallocHost(self, out: int, nbytes: int) -> None:
        self._allocate(out, nbytes, PINNED)

    cudaHostAlloc = cudaMallocHost

    def cudaFree(self, address: int) -> None:
        self.cudaFreeAsync(address)
        self._work.seem_to_wait("cudaFree")

    def cudaFreeAsync(self, address: int) -> None:
        self._free(address, (DEVICE, MANAGED))

    def cudaFreeHost(self, address: int) -> None:
        self._free(address, (PINNED,))

    def cudaDeviceReset(self) -> None:
        for block in [block for block in self._blocks.values() if not block.is_variable]:
            self._free(block.address, (block.kind,))
        self._work.wait("cudaDeviceReset")

    def cudaHostRegister(self, address: int, nbytes: int, flags: Int) -> None:
        require(address and nbytes and not self.find(address))
        is_new = all(address + nbytes <= start or stop <= address for start, stop in self._registered.items())
        require(is_new, Status.cudaErrorHostMemoryAlreadyRegistered)
        if isinstance(device := self._device, CudaDevice):
            try:
                device.context.call("pin memory", cu.cuMemHostRegister, address, nbytes, flags)
            except DeviceError:
                raise Failure(Status.cudaErrorInvalidValue) from None
        self._registered[address] = address + nbytes
        self._share()

    def cudaHostUnregister(self, address: int) -> None:
        require(self._registered.pop(address, None), Status.cudaErrorHostMemoryNotRegistered)
        self._work.seem_to_wait("cudaHostUnregister")
        if isinstance(device := self._device, CudaDevice):
            device.context.call("unpin memory", cu.cuMemHostUnregister, address)

    def cudaHostGetDevicePointer(self, out: int, address: int, flags: Int) -> None:
        """Registered memory is in no block, so a kernel that gets it counts as touching everything."""
        if not ((block := self.find(address)) and block.kind != DEVICE):
            require(self._is_registered(address))
            require(not isinstance(self._device, SimDevice), Status.cudaErrorNotSupported)
            if isinstance(device := self._device, CudaDevice):
                address = int(device.context.call("map memory", cu.cuMemHostGetDevicePointer, address, 0))
        store(out, address)

    def cudaPointerGetAttributes(self, out: int, address: int) -> None:
        require(out)
        unlisted = PINNED if self._is_registered(address) else cudaMemoryType.cudaMemoryTypeUnregistered
        attributes = cudaPointerAttributes(out)
        attributes.type = kind = block.kind if (block := self.find(address)) else unlisted
        attributes.device = 0 if kind else _NO_DEVICE
        attributes.devicePointer = address if kind else 0
        attributes.hostPointer = 0 if kind == DEVICE else address

    def cudaMemGetInfo(self, out_free: int, out_total: int) -> None:
        if isinstance(device := self._device, CudaDevice):
            free = device.context.call("be queried", lambda: cu.cuMemGetInfo()[:2])
        else:
            free = max(self.total_bytes - sum(block.nbytes for block in self._blocks.values()), 0)
        store(out_free, free)
        store(out_total, self.total_bytes)

    def _share(self) -> None:
        self.is_shared_with_host = True
        self.on_change()

    def _is_registered(self, address: int) -> bool:
        return any(start <= address < stop for start, stop in self._registered.items())

    def _allocate(self, out: int, nbytes: int, kind: int) -> None:
        store(out, 0)
        if not nbytes:
            return
        require(nbytes <= max(self.total_bytes, PHYSICAL_BYTES), Status.cudaErrorMemoryAllocation)
        try:
            allocation, release = self._obtain(nbytes + 2 * self._margin, kind)
        except DeviceError:
            self._work.wait("a lack of memory")  # which also tells a fault from a full device
            try:
                allocation, release = self._obtain(nbytes + 2 * self._margin, kind)
            except DeviceError:
                raise Failure(Status.cudaErrorMemoryAllocation) from None
        if kind != DEVICE:
            self._share()
        store(out, self._add(Block(allocation.address() + self._margin, nbytes, allocation, kind, release)).address)

    def _obtain(self, nbytes: int, kind: int) -> tuple[Allocation, Callable[[], object] | None]:
        """Return an allocation and its `Block.release`. Without a GPU, all memory is the host's anyway."""
        if kind == DEVICE or not isinstance(self._device, CudaDevice):
            allocation = allocate(self._work.scheduler, (nbytes,), BYTE)[0].start.allocation
            allocation.address()
            return allocation, None
        call = functools.partial(self._device.context.call, "manage memory that the host shares")
        if kind == PINNED:
            address, free = int(call(cu.cuMemHostAlloc, nbytes, cu.CU_MEMHOSTALLOC_DEVICEMAP)), cu.cuMemFreeHost
        else:
            flags = int(cu.CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL)
            address, free = int(call(cu.cuMemAllocManaged, nbytes, flags)), cu.cuMemFree
        return Imported(self._work.scheduler, address, address + nbytes, None), lambda: call(free, address)

    def _add(self, block: Block) -> Block:
        block.allocation.expose()
        self._addresses.assign(block.address, block.address + block.nbytes, block.allocation)
        self._blocks[block.allocation] = block
        return block

    def _free(self, address: int, kinds: tuple[int, ...]) -> None:
        if not address:
            return
        block = self.find(address)
        if block is None or block.address != address or block.kind not in kinds or block.is_variable:
            raise Failure(Status.cudaErrorInvalidValue)
        del self._blocks[block.allocation]
        self._addresses.forget(address, address + block.nbytes)
        self.on_change()
        whole = View(Pointer(block.allocation, 0), (block.allocation.state.size,), (1,), BYTE)
        self._work.scheduler.discard([whole], [whole])
        if block.kind == DEVICE:
            self._work.hold(block.allocation)
        else:
            self._work.wait("freeing memory that the host shares")
            if block.release:
                block.release()
