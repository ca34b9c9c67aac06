"""Kernels that wait for their whole grid. All their blocks must be on the GPU at once."""

import math
import re

from cuda.bindings import driver as cu

from kfuse.backends.cuda_chains import Function, packed
from kfuse.backends.device import Call
from kfuse.backends.driver import Context
from kfuse.counters import COUNTERS
from kfuse.errors import LaunchError

_WORKSPACE = re.compile(r"%envreg[12]\b")  # where a cooperative launch leaves the address of the grid's barrier


def is_cooperative(ptx: str) -> bool:
    return "%envreg" in ptx and _WORKSPACE.search(ptx) is not None


def check_fit(context: Context, function: Function, call: Call, multiprocessors: int) -> None:
    occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
    most = multiprocessors * context.call(
        "be queried", occupancy, function.handle, math.prod(call.block), call.shared_bytes
    )
    if (blocks := math.prod(call.grid)) > most:
        problem = f"the GPU holds {most} of its blocks at a time, not {blocks}"
        raise LaunchError(f"{function.name} waits for its whole grid, and {problem}: use a grid-stride loop")


def launch(context: Context, function: Function, call: Call, stream: cu.CUstream, arguments: bytes) -> None:
    attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
    attribute.id, attribute.value.cooperative = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    config.gridDimX, config.gridDimY, config.gridDimZ = call.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = call.block
    config.sharedMemBytes, config.hStream, config.attrs, config.numAttrs = call.shared_bytes, stream, [attribute], 1
    with packed(arguments) as extra:
        context.call(f"launch {function.name}", cu.cuLaunchKernelEx, config, function.handle, 0, extra)
    COUNTERS.device_launches += 1
