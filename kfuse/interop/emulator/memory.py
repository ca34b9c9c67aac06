"""The program's allocations, and which of them an address means."""

import bisect
import collections
import contextlib
import ctypes
import enum
from collections.abc import Iterator

from cuda.bindings.driver import CUmemAttach_flags, CUmemorytype, CUpointer_attribute

from kfuse.backends.device import ALLOCATION_ALIGNMENT
from kfuse.backends.host.memory import PHYSICAL_BYTES
from kfuse.interop.emulator.abi import Failure, Int, Resource, Status, Unsigned, require
from kfuse.interop.emulator.contexts import Context, Contexts
from kfuse.interop.emulator.devices import PITCH_ALIGNMENT, Devices
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.nodes import Allocation
from kfuse.interop.emulator.streams import Stream
from kfuse.ir.types import round_up

_MARGIN = ALLOCATION_ALIGNMENT  # so that a pointer just behind an allocation is not a neighbour's
_NO_DEVICE = -2
_READ_AND_WRITE = 3
_ALLOCATION_FLAGS, _REGISTRATION_FLAGS = 0b111, 0b1111  # all that there are for host memory


class Kind(enum.Enum):
    DEVICE = enum.auto()
    VARIABLE = enum.auto()
    MANAGED = enum.auto()
    PINNED = enum.auto()
    REGISTERED = enum.auto()
    """The program's own memory, which is outside the arena."""
    MIRROR = enum.auto()
    """What kernels use in its place."""


class Block(Resource):
    """What the program got from one call. It outlives its context unless that is among its owners."""

    address: int
    original: "Block | None" = None
    """What a mirror stands for."""

    def __init__(self, nbytes: int, kind: Kind, context: Context, *owners: Resource) -> None:
        super().__init__(*owners)
        self.nbytes, self.kind, self.context = nbytes, kind, context
        self.syncs_memops = False


class Memory:
    """Answers the calls that allocate, free, register and describe memory."""

    def __init__(self, engine: Engine, devices: Devices, contexts: Contexts) -> None:
        self._engine, self._host, self._devices, self._contexts = engine, engine.host, devices, contexts
        self._blocks: list[Block] = []
        """By address."""
        self._used: collections.Counter[int] = collections.Counter()
        """The bytes on each device."""
        self._mirrors: dict[Block, Block] = {}
        engine.around_work.append(self._mirroring)

    def find(self, address: int) -> Block | None:
        index = bisect.bisect(self._blocks, address, key=_start)
        return block if index and address < (block := self._blocks[index - 1]).address + block.nbytes else None

    def allocate(self, nbytes: int, kind: Kind, context: Context, *owners: Resource) -> Block:
        counted = nbytes if kind is Kind.DEVICE else 0
        fits = nbytes <= PHYSICAL_BYTES and self._used[context.device] + counted <= self._devices.total_bytes
        require(fits, Status.CUDA_ERROR_OUT_OF_MEMORY)
        stream = self._engine.stream
        room = stream.room_for(nbytes) + _MARGIN
        with contextlib.ExitStack() as stack:
            address = stack.enter_context(self._host.arena.piece(room, is_open=kind in (Kind.MANAGED, Kind.PINNED)))
            stack.enter_context(stream.using(address, nbytes))
            self._used[context.device] += counted
            stack.callback(self._used.subtract, {context.device: counted})
            block = self._place(Block(nbytes, kind, context, *owners), address)
            block.at_release.push(stack.pop_all())
        return block

    def cuMemAlloc_v2(self, out: int, nbytes: int) -> None:
        self._allocate(out, nbytes, Kind.DEVICE)

    def cuMemAllocAsync(self, out: int, nbytes: int, stream: Stream) -> None:
        """A pool belongs to its device, so this memory survives a reset."""
        stream.captures(Allocation())
        self._host.store(out, nbytes and self.allocate(nbytes, Kind.DEVICE, stream.context).address)

    def cuMemAllocPitch_v2(self, out: int, out_pitch: int, width: int, height: int, element_bytes: Unsigned) -> None:
        require(element_bytes in (4, 8, 16) and width <= self._devices.limits["MAX_PITCH"])
        self._host.store(out_pitch, pitch := round_up(width, PITCH_ALIGNMENT))
        self._allocate(out, pitch * height, Kind.DEVICE)

    def cuMemAllocManaged(self, out: int, nbytes: int, flags: Unsigned) -> None:
        require(flags in (CUmemAttach_flags.CU_MEM_ATTACH_GLOBAL, CUmemAttach_flags.CU_MEM_ATTACH_HOST))
        self._allocate(out, nbytes, Kind.MANAGED)

    def cuMemHostAlloc(self, out: int, nbytes: int, flags: Unsigned) -> None:
        require(flags <= _ALLOCATION_FLAGS)
        self.cuMemAllocHost_v2(out, nbytes)

    def cuMemAllocHost_v2(self, out: int, nbytes: int) -> None:
        self._host.store(out, 0)
        if nbytes:
            self._allocate(out, nbytes, Kind.PINNED)

    def cuMemFree_v2(self, address: int) -> None:
        self._engine.wait()
        self._free(address, Kind.DEVICE, Kind.MANAGED)

    def cuMemFreeAsync(self, address: int, stream: Stream) -> None:
        if not stream.captures(Allocation()):
            self._free(address, Kind.DEVICE, Kind.MANAGED)

    def cuMemFreeHost(self, address: int) -> None:
        self._engine.wait()
        self._free(address, Kind.PINNED)

    def cuMemHostRegister(self, address: int, nbytes: int, flags: Unsigned) -> None:
        context = self._contexts.current
        require(address and nbytes and flags <= _REGISTRATION_FLAGS and address not in self._host.arena)
        is_new = all(address + nbytes <= each.address or each.address + each.nbytes <= address for each in self._blocks)
        require(is_new, Status.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        self._place(Block(nbytes, Kind.REGISTERED, context, context), address)

    cuMemHostRegister_v2 = cuMemHostRegister

    def cuMemHostUnregister(self, address: int) -> None:
        self._engine.wait()
        require(self.find(address), Status.CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED)
        self._free(address, Kind.REGISTERED)

    def cuMemHostGetDevicePointer_v2(self, out: int, address: int, flags: Unsigned) -> None:
        require(not flags)
        require((block := self._around(address)).kind in (Kind.PINNED, Kind.MANAGED, Kind.REGISTERED))
        self._host.store(out, self._on_device(block, address))

    def cuMemGetInfo_v2(self, out_free: int, out_total: int) -> None:
        self._host.offer(out_free, self._devices.total_bytes - self._used[self._contexts.current.device])
        self._host.offer(out_total, self._devices.total_bytes)

    def cuMemGetAddressRange_v2(self, out_start: int, out_size: int, address: int) -> None:
        block = self._around(address, Status.CUDA_ERROR_NOT_FOUND)
        self._host.offer(out_start, block.address)
        self._host.offer(out_size, block.nbytes)

    def cuPointerGetAttribute(self, out: int, attribute: Int, address: int) -> None:
        value, code = self._attribute(attribute, self._around(address), address)
        require(value or attribute != CUpointer_attribute.CU_POINTER_ATTRIBUTE_HOST_POINTER)
        self._host.store(out, value, code)

    def cuPointerGetAttributes(self, count: Unsigned, attributes: int, outs: int, address: int) -> None:
        for attribute, out in zip(self._host.array(attributes, count, "i"), self._host.array(outs, count), strict=True):
            self._host.store(out, *self._attribute(attribute, self.find(address), address))

    def cuPointerSetAttribute(self, value: int, attribute: Int, address: int) -> None:
        require(attribute == CUpointer_attribute.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
        self._around(address).syncs_memops = any(self._host.read(value, 1))

    def cuMemAdvise(self, address: int) -> None:
        """A hint changes no result."""
        require(self._around(address).kind is Kind.MANAGED)

    cuMemAdvise_v2 = cuMemPrefetchAsync = cuMemPrefetchAsync_v2 = cuMemAdvise

    def _around(self, address: int, otherwise: int = Status.CUDA_ERROR_INVALID_VALUE) -> Block:
        if (block := self.find(address)) is None:
            raise Failure(otherwise)
        return block

    def _place(self, block: Block, address: int) -> Block:
        block.address = address
        bisect.insort(self._blocks, block, key=_start)
        block.at_release.callback(lambda: self._blocks.pop(bisect.bisect_left(self._blocks, address, key=_start)))
        return block

    def _allocate(self, out: int, nbytes: int, kind: Kind) -> None:
        require(out and nbytes)
        context = self._contexts.current
        self._host.store(out, self.allocate(nbytes, kind, context, context).address)

    def _free(self, address: int, *kinds: Kind) -> None:
        if address:
            block = self._around(address)
            require(block.address == address and block.kind in kinds)
            block.release()

    def _attribute(self, attribute: int, block: Block | None, address: int) -> tuple[int, str]:
        """Return a value and its code for `struct`. Memory that the driver does not know has zeros."""
        require(attribute in CUpointer_attribute.__members__.values())
        name = CUpointer_attribute(attribute).name.removeprefix("CU_POINTER_ATTRIBUTE_")
        is_hosts = block and block.kind in (Kind.PINNED, Kind.REGISTERED, Kind.MIRROR)
        match name:
            case "CONTEXT":
                return block.context.handle if block else 0, "Q"
            case "MEMORY_TYPE":
                kind = CUmemorytype.CU_MEMORYTYPE_HOST if is_hosts else CUmemorytype.CU_MEMORYTYPE_DEVICE
                return kind if block else 0, "I"
            case "DEVICE_POINTER":
                return self._on_device(block, address) if block else 0, "Q"
            case "HOST_POINTER" if block and block.original:
                return block.original.address + address - block.address, "Q"
            case "HOST_POINTER":
                return 0 if block and block.kind in (Kind.DEVICE, Kind.VARIABLE) else address, "Q"
            case "DEVICE_ORDINAL":
                return block.context.device if block else _NO_DEVICE, "i"
            case "RANGE_START_ADDR" | "MAPPING_BASE_ADDR":
                return block.address if block else 0, "Q"
            case "RANGE_SIZE" | "MAPPING_SIZE":
                return block.nbytes if block else 0, "Q"
            case "BUFFER_ID" | "MEMORY_BLOCK_ID":
                return block.handle if block else 0, "Q"
            case "IS_MANAGED":
                return bool(block and block.kind is Kind.MANAGED), "I"
            case "SYNC_MEMOPS":
                return bool(block and block.syncs_memops), "?"
            case "MAPPED":
                return bool(block), "?"
            case "ACCESS_FLAGS":
                return _READ_AND_WRITE if block else 0, "I"
            case "MEMPOOL_HANDLE" | "ALLOWED_HANDLE_TYPES":
                return 0, "Q"
            case "IS_LEGACY_CUDA_IPC_CAPABLE" | "IS_GPU_DIRECT_RDMA_CAPABLE":
                return False, "?"
        raise Failure

    def _on_device(self, block: Block, address: int) -> int:
        if block.kind is not Kind.REGISTERED:
            return address
        if block not in self._mirrors:
            self._mirrors[block] = self.allocate(block.nbytes, Kind.MIRROR, block.context, block)
            self._mirrors[block].original = block
            block.at_release.callback(self._mirrors.pop, block)
        return self._mirrors[block].address + address - block.address

    @contextlib.contextmanager
    def _mirroring(self) -> Iterator[None]:
        """Fill the mirrors before some work, and copy back those that it has changed."""
        before = {}
        for block, mirror in self._mirrors.items():
            self._host.copy([(mirror.address, block.address)], block.nbytes)
            before[block] = ctypes.string_at(mirror.address, block.nbytes)
        yield
        for block, mirror in self._mirrors.items():
            if ctypes.string_at(mirror.address, block.nbytes) != before[block]:
                self._host.copy([(block.address, mirror.address)], block.nbytes)


def _start(block: Block) -> int:
    return block.address
