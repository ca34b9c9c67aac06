"""Kernels that wait for their whole grid. All their blocks must be on the GPU at once."""

import math

from cuda.bindings import driver as cu

from kfuse.backends.cuda.chains import CudaChain, Function
from kfuse.backends.cuda.driver import Context
from kfuse.backends.device import Call, Chain, Replayer, Stream
from kfuse.backends.nvptx.originals import parse_cached
from kfuse.errors import LaunchError
from kfuse.frontends.module_variables import names_reached

_WORKSPACE = {"%envreg1", "%envreg2"}  # where a cooperative launch leaves the address of the grid's barrier


def is_cooperative(ptx: str, symbol: str) -> bool:
    """Whether a kernel of a module uses the grid's barrier."""
    return "%envreg" in ptx and not _WORKSPACE.isdisjoint(names_reached(parse_cached(ptx), symbol))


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
    """Replays one call after another. The driver refuses to mark kfuse's graph nodes as cooperative."""

    def __init__(self, stream: Stream, chain: Chain) -> None:
        super().__init__(stream, chain)
        kinds = (CudaChain if isinstance(call.executable, Function) else Chain for call in chain.calls)
        self._replayers = [stream.replayer(kind([call]), ()) for kind, call in zip(kinds, chain.calls, strict=True)]

    def run(self, arguments: bytes) -> None:
        for replayer, own in zip(self._replayers, self._chain.split(arguments), strict=True):
            replayer.run(own)
