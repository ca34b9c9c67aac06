"""The `cuda` device: PTX from LLVM's NVPTX back end, loaded and launched by the driver."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from cuda.bindings import driver as cu

from kfuse.backends.cuda import cooperative, early_start
from kfuse.backends.cuda.capture import CapturedWork
from kfuse.backends.cuda.chains import CudaChain, Function, Subgraph, is_plain, preparing_the_loop
from kfuse.backends.cuda.driver import Context, checked, memory_at
from kfuse.backends.cuda.graphs import CudaGraph
from kfuse.backends.cuda.local_memory import LocalMemory
from kfuse.backends.cuda.recent_launches import launches_on
from kfuse.backends.device import Bytes, Call, Chain, Device, Executable, Marker, Replayer, Resources, Stream
from kfuse.backends.nvptx import codegen
from kfuse.counters import COUNTERS
from kfuse.errors import CompileError, DeviceError
from kfuse.frontends.kernel import Kernel
from kfuse.frontends.listing import Listing
from kfuse.frontends.module_variables import variables_reached
from kfuse.frontends.ptx import parse_ptx
from kfuse.fusion.emission.naming import NAME_PREFIX
from kfuse.fusion.target import GPU
from kfuse.ir.model import Module

_Attribute = cu.CUdevice_attribute


class CudaDevice(Device):
    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.name = ordinal, f"cuda:{ordinal}"
        with preparing_the_loop():
            self.context = Context(ordinal)
        major = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.architecture = f"sm_{major}{self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)}"
        card = checked(cu.cuDeviceGetName(256, ordinal), "tell its name").split(b"\0")[0].decode()
        self.description = f"{card} ({self.architecture})"
        shared_bytes = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.target = replace(GPU, shared_bytes=shared_bytes)
        self.pool = self._create_pool()
        self._multiprocessors = self._attribute(_Attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.resident_threads = self._multiprocessors * self._attribute(
            _Attribute.CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR
        )
        self._local_memory = LocalMemory(self.context, self.resident_threads, self.pool)
        self._unused_modules: list[Any] = []

    def stream(self, handle: int | None = None) -> Stream:
        return _CudaStream(self, handle or 0)

    def compile(self, listing: Listing) -> Executable:
        name, cubin = listing.name, codegen.build(listing, self.architecture)
        function, resources = self._load(name, cubin), cubin.resources
        if name.startswith(NAME_PREFIX) and int(self.architecture[3:]) >= early_start.OLDEST_CAPABILITY:
            function.early_form = functools.cache(
                lambda: self._load_ptx(name, early_start.waiting_by_itself(resources.ptx))
            )
        return function

    def can_reach(self, address: int) -> bool:
        memory = memory_at(address)
        is_on_a_gpu = memory.kind == cu.CUmemorytype.CU_MEMORYTYPE_DEVICE and not memory.is_managed
        return not address or (memory.ordinal == self.ordinal if is_on_a_gpu else bool(memory.kind))

    def chain(self, calls: Sequence[Call]) -> Chain:
        self.reserve(calls)
        return CudaChain(calls, self.context) if all(map(is_plain, calls)) else Chain(calls)

    def reserve(self, calls: Sequence[Call]) -> None:
        self._local_memory.reserve(calls)

    def check(self, call: Call) -> None:
        if isinstance(call.executable, Function) and call.executable.is_cooperative:
            cooperative.check_fit(self.context, call.executable, call, self._multiprocessors)

    def assemble(self, listing: Listing) -> codegen.Cubin:
        return codegen.build(listing, self.architecture)

    def assess(self, module: Module) -> Resources:
        return codegen.build(Listing.of(module), self.architecture).resources

    def assessor(self) -> object:
        return codegen.toolchain(self.architecture)

    def load_original(self, kernel: Kernel, reason: CompileError) -> Executable:
        if isinstance(kernel, CapturedWork) and kernel.graph is not None:
            return Subgraph(kernel.name, None, kernel.graph)
        if kernel.original_ptx is None:
            raise reason
        if variables := variables_reached(parse_ptx(kernel.original_ptx), kernel.symbol):
            problem = f"it would have a copy of {variables[0]} of its own: pass the variable as an argument"
            raise CompileError(
                f"{reason}\nIf {kernel.name} ran as it is, {problem}", file=reason.file, line=reason.line
            )
        return self._load_ptx(kernel.symbol, kernel.original_ptx)

    def _load_ptx(self, name: str, ptx: str) -> Function:
        return self._load(name, codegen.build_ptx(ptx, name, self.architecture))

    def _load(self, name: str, cubin: codegen.Cubin) -> Function:
        COUNTERS.compiles += not cubin.is_stored
        call, action = self.context.call, f"load {name}"
        module = call(action, cu.cuModuleLoadData, cubin.data)
        function = Function(name, cubin.resources, call(action, cu.cuModuleGetFunction, module, name.encode()))
        function.is_cooperative = cooperative.is_cooperative(cubin.resources.ptx)
        weakref.finalize(function, self._unload, module).atexit = False
        # Blocks get more than 48 KiB of shared memory only on request.
        attributes = cu.CUfunction_attribute
        static = call(action, cu.cuFuncGetAttribute, attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function.handle)
        limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        call(action, cu.cuFuncSetAttribute, function.handle, limit, self.target.shared_bytes - static)
        return function

    def _unload(self, module: Any) -> None:
        self._unused_modules.append(module)
        with contextlib.suppress(DeviceError, IndexError):  # after a fault, or if another thread was quicker
            while not self.context.capturing:
                module = self._unused_modules.pop()
                self.context.call("finish", cu.cuCtxSynchronize)
                self.context.call("unload a module", cu.cuModuleUnload, module)

    def _attribute(self, attribute: Any) -> int:
        return int(checked(cu.cuDeviceGetAttribute(attribute, self.ordinal), "be queried"))

    def _create_pool(self) -> Any:
        """Return a stream-ordered pool that keeps what is freed. The default one is shared with other libraries."""
        properties = cu.CUmemPoolProps()
        properties.allocType = cu.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = self.ordinal
        call, action = self.context.call, "create a memory pool"
        pool = call(action, cu.cuMemPoolCreate, properties)
        threshold = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        kept = call(action, cu.cuDeviceTotalMem, self.ordinal) // 2  # the rest goes back to other libraries
        call(action, cu.cuMemPoolSetAttribute, pool, threshold, cu.cuuint64_t(kept))
        return pool


class _CudaMarker(Marker):
    def __init__(self, context: Context, stream: Any) -> None:
        self._call = context.call
        self.event = self._call("create an event", cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        weakref.finalize(self, cu.cuEventDestroy, self.event).atexit = False
        self._call("record an event", cu.cuEventRecord, self.event, stream)

    @property
    def done(self) -> bool:
        result = cu.cuEventQuery(self.event)
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        checked(result, "finish its work")
        return True

    def wait(self) -> None:
        self._call("finish its work", cu.cuEventSynchronize, self.event)


class _CudaStream(Stream):
    def __init__(self, device: CudaDevice, handle: int) -> None:
        self.handle, self._stream = handle, cu.CUstream(handle)
        self._context, self._call, self._pool = device.context, device.context.call, device.pool
        self._recent = launches_on(device.context.address, handle)

    def allocate(self, nbytes: int) -> int:
        action = f"allocate {nbytes:,} bytes"
        return int(self._call(action, cu.cuMemAllocFromPoolAsync, max(nbytes, 1), self._pool, self._stream))

    def free(self, address: int) -> None:
        with contextlib.suppress(DeviceError):  # after a fault, whose error the user has seen
            self._call("free memory", cu.cuMemFreeAsync, address, self._stream)

    def upload(self, address: int, source: Bytes) -> None:
        host = source.ctypes.data
        self._call("copy from the host", cu.cuMemcpyHtoDAsync, address, host, source.nbytes, self._stream)
        if memory_at(host).kind:  # only pageable memory has been read by now
            self.synchronize()

    def download(self, target: Bytes, address: int) -> None:
        self._call("copy to the host", cu.cuMemcpyDtoHAsync, target.ctypes.data, address, target.nbytes, self._stream)
        self.synchronize()

    def clear(self, address: int, nbytes: int) -> None:
        self._call("clear memory", cu.cuMemsetD8Async, address, 0, nbytes, self._stream)

    def run(self, chain: Chain, arguments: bytes) -> None:
        if isinstance(chain, CudaChain):
            self._recent.append(chain.titles)
            chain.launch(self.handle, arguments)
        else:  # a plan with captured work or cooperative kernels
            self.replayer(chain, itertools.pairwise(range(len(chain.calls)))).run(arguments)

    def replayer(self, chain: Chain, edges: Iterable[tuple[int, int]]) -> Replayer:
        if any(isinstance(each, Function) and each.is_cooperative for each, *_ in chain.calls):
            return cooperative.InTurn(self, self._context, chain)
        if isinstance(chain, CudaChain) and len(chain.calls) == 1:
            return Replayer(self, chain)
        return CudaGraph(self, self._context, chain, edges)

    def follow(self, marker: Marker) -> None:
        if isinstance(marker, _CudaMarker):
            self._call("wait for another stream", cu.cuStreamWaitEvent, self._stream, marker.event, 0)
        else:
            marker.wait()

    def mark(self) -> Marker:
        return _CudaMarker(self._context, self._stream)

    def synchronize(self) -> None:
        waited_for = len(self._recent)
        self._call("finish its work", cu.cuStreamSynchronize, self._stream)
        if len(self._recent) == waited_for:  # or else another thread has launched meanwhile
            self._recent.clear()
