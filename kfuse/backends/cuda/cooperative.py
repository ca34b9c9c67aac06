"""Kernels that wait for their whole grid. All their blocks must be on the GPU at once."""

import functools
import math
import re
from collections.abc import Callable

from cuda.bindings import driver as cu

from kfuse.backends.cuda.chains import CudaChain, Function, packed
from kfuse.backends.cuda.driver import Context
from kfuse.backends.cuda.recent_launches import launches_on
from kfuse.backends.device import Call, Chain, Replayer, Stream
from kfuse.counters import COUNTERS
from kfuse.errors import LaunchError

_WORKSPACE = re.compile(r"%envreg[12]\b")  # where a cooperative launch leaves the address of the grid's barrier


def is_cooperative(ptx: str) -> bool:
    """Whether a kernel uses the grid's barrier."""
    return "%envreg" in ptx and _WORKSPACE.search(ptx) is not None


def check_fit(context: Context, function: Function, call: Call, multiprocessors: int) -> None:
    """Refuse a grid that the GPU cannot hold at once."""
    occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
    most = multiprocessors * context.call(
        "be queried", occupancy, function.handle, math.prod(call.block), call.shared_bytes
    )
    if (blocks := math.prod(call.grid)) > most:
        problem = f"the GPU holds {most} of its blocks at a time, not {blocks}"
        raise LaunchError(f"{function.name} waits for its whole grid, and {problem}: use a grid-stride loop")


class InTurn(Replayer):
    """Launches one call after another. The driver refuses to mark kfuse's graph nodes as cooperative."""

    def __init__(self, stream: Stream, context: Context, chain: Chain) -> None:
        super().__init__(stream, chain)
        self._launches = [_launcher(stream, context, call) for call in chain.calls]
        self._recent = launches_on(context.address, stream.handle)

    def run(self, arguments: bytes) -> None:
        self._recent.append(self._chain.titles)
        for launch, own in zip(self._launches, self._chain.split(arguments), strict=True):
            launch(own)


def _launcher(stream: Stream, context: Context, call: Call) -> Callable[[bytes], None]:
    if not isinstance(call.executable, Function):
        return stream.replayer(Chain([call]), ()).run
    if call.executable.is_cooperative:
        return functools.partial(_launch, context, call.executable, call, cu.CUstream(stream.handle))
    return functools.partial(stream.run, CudaChain([call], context))


def _launch(context: Context, function: Function, call: Call, stream: cu.CUstream, arguments: bytes) -> None:
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id, attribute.value.cooperative = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = call.block
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = call.shared_bytes, stream, [attribute], 1
    with packed(arguments) as extra:
        context.call(f"launch {function.name}", cu.cuLaunchKernelEx, config, function.handle, 0, extra)
    COUNTERS.device_launches += 1
