"""Contexts. Each thread's stack of them is in the program's process, and a call comes with the top one."""

from cuda.bindings.driver import CUlimit

from kfuse.interop.emulator.abi import Int, Resource, Status, Unsigned, require
from kfuse.interop.emulator.devices import Devices, Ordinal
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.link import Order

_API_VERSION = 3020
_LIMITS = {
    CUlimit.CU_LIMIT_STACK_SIZE: 1 << 10,
    CUlimit.CU_LIMIT_PRINTF_FIFO_SIZE: 1 << 20,
    CUlimit.CU_LIMIT_MALLOC_HEAP_SIZE: 8 << 20,
}


class Context(Resource):
    """A CUcontext. It owns memory, modules, streams and events."""

    if_unknown = Status.CUDA_ERROR_INVALID_CONTEXT

    def __init__(self, device: int, flags: int = 0) -> None:
        super().__init__()
        self.device, self.flags, self.limits = device, flags, dict(_LIMITS)
        self.resets = self.retains = 0
        self.peers: dict[Context, Resource] = {}
        """Its access to each, which ends with either context."""

    def clear(self) -> None:
        super().clear()
        self.limits = dict(_LIMITS)


class Contexts:
    """Answers the calls about contexts."""

    def __init__(self, engine: Engine, devices: Devices) -> None:
        self._engine, self._host, self._link = engine, engine.host, engine.host.link
        self._primary = [Context(device) for device in range(devices.count)]

    @property
    def current(self) -> Context:
        """The context for new work, of which there is none after a fault."""
        self._engine.check()
        return self._named(0)

    def cuDevicePrimaryCtxRetain(self, out: int, device: Ordinal) -> None:
        self._host.store(out, self._primary[device].handle)
        self._primary[device].retains += 1

    def cuDevicePrimaryCtxRelease(self, device: Ordinal) -> None:
        require((context := self._primary[device]).retains, Status.CUDA_ERROR_INVALID_CONTEXT)
        context.retains -= 1
        if not context.retains:
            self.cuDevicePrimaryCtxReset(device)

    def cuDevicePrimaryCtxReset(self, device: Ordinal) -> None:
        self._engine.report()
        self._primary[device].clear()
        self._primary[device].resets += 1

    def cuDevicePrimaryCtxSetFlags(self, device: Ordinal, flags: Unsigned) -> None:
        self._primary[device].flags = flags

    cuDevicePrimaryCtxRelease_v2 = cuDevicePrimaryCtxRelease
    cuDevicePrimaryCtxReset_v2 = cuDevicePrimaryCtxReset
    cuDevicePrimaryCtxSetFlags_v2 = cuDevicePrimaryCtxSetFlags

    def cuDevicePrimaryCtxGetState(self, device: Ordinal, out_flags: int, out_is_active: int) -> None:
        self._host.store(out_flags, self._primary[device].flags, "I")
        self._host.store(out_is_active, self._primary[device].retains > 0, "i")

    def cuCtxCreate_v2(self, out: int, flags: Unsigned, device: Ordinal) -> None:
        self._host.store(out, (context := Context(device, flags)).handle)
        self.cuCtxPushCurrent(context)

    def cuCtxCreate_v3(self, out: int, affinities: int, count: Int, flags: Unsigned, device: Ordinal) -> None:
        self.cuCtxCreate_v2(out, flags, device)

    def cuCtxCreate_v4(self, out: int, parameters: int, flags: Unsigned, device: Ordinal) -> None:
        self.cuCtxCreate_v2(out, flags, device)

    def cuCtxDestroy(self, context: Context) -> None:
        require(context not in self._primary, Status.CUDA_ERROR_INVALID_CONTEXT)
        self._engine.report()
        context.release()
        if context.handle == self._link.request.context:
            self._link.order(Order.POP)

    def cuCtxPushCurrent(self, context: Context) -> None:
        self._link.order(Order.PUSH, context.handle)
        require(self._link.outcome(), Status.CUDA_ERROR_OUT_OF_MEMORY)

    def cuCtxPopCurrent(self, out: int) -> None:
        require(self._link.request.context, Status.CUDA_ERROR_INVALID_CONTEXT)
        self._host.offer(out, self._link.request.context)
        self._link.order(Order.POP)

    cuCtxDestroy_v2, cuCtxPushCurrent_v2, cuCtxPopCurrent_v2 = cuCtxDestroy, cuCtxPushCurrent, cuCtxPopCurrent

    def cuCtxSetCurrent(self, handle: int) -> None:
        require(not handle or Context.of(handle))
        self._link.order(Order.POP)
        if handle:
            self._link.order(Order.PUSH, handle)

    def cuCtxSynchronize(self) -> None:
        self.cuCtxSynchronize_v2(0)

    def cuCtxSynchronize_v2(self, handle: int) -> None:
        self._named(handle)
        self._engine.wait()

    def cuCtxGetDevice(self, out: int) -> None:
        self.cuCtxGetDevice_v2(out, 0)

    def cuCtxGetDevice_v2(self, out: int, handle: int) -> None:
        self._host.store(out, self._named(handle).device, "i")

    def cuCtxGetId(self, handle: int, out: int) -> None:
        context = self._named(handle)
        self._host.store(out, context.handle << 16 | context.resets)

    def cuCtxGetFlags(self, out: int) -> None:
        self._host.store(out, self._named(0).flags, "I")

    def cuCtxGetApiVersion(self, handle: int, out: int) -> None:
        self._named(handle)
        self._host.store(out, _API_VERSION, "I")

    def cuCtxGetLimit(self, out: int, limit: Int) -> None:
        require(limit in _LIMITS, Status.CUDA_ERROR_UNSUPPORTED_LIMIT)
        self._host.store(out, self.current.limits[limit])

    def cuCtxSetLimit(self, limit: Int, value: int) -> None:
        require(limit in _LIMITS, Status.CUDA_ERROR_UNSUPPORTED_LIMIT)
        self.current.limits[limit] = value

    def cuCtxGetStreamPriorityRange(self, out_least: int, out_greatest: int) -> None:
        self._host.offer(out_least, 0, "i")
        self._host.offer(out_greatest, 0, "i")

    def cuCtxSetCacheConfig(self) -> None:
        """A hint changes no result."""

    def cuCtxEnablePeerAccess(self, peer: Context, flags: Unsigned) -> None:
        """There is one address space anyway, so only these two calls can tell."""
        require(peer.device != (context := self.current).device, Status.CUDA_ERROR_INVALID_DEVICE)
        require(not flags)
        require(peer not in context.peers, Status.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
        access = context.peers[peer] = Resource(context, peer)
        access.at_release.callback(context.peers.pop, peer)

    def cuCtxDisablePeerAccess(self, peer: Context) -> None:
        require(peer in self.current.peers, Status.CUDA_ERROR_PEER_ACCESS_NOT_ENABLED)
        self.current.peers[peer].release()

    def _named(self, handle: int) -> Context:
        """A null handle means the current context, which another thread may have destroyed."""
        if not handle and (handle := self._link.request.context):
            require(Context.find(handle), Status.CUDA_ERROR_CONTEXT_IS_DESTROYED)
        return Context.of(handle)
