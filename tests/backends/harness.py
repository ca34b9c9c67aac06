"""Kernels for testing a device: LLVM IR that runs on it directly, and CUDA C++ for a queue."""

import functools

import numpy as np

from kfuse.frontends.listing import Listing
from kfuse.frontends.program import Program
from kfuse.ir import llvm
from kfuse.ir.types import lay_out

IDS = """
  %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
  %ctaid = call i32 @llvm.nvvm.read.ptx.sreg.ctaid.x()
  %ntid = call i32 @llvm.nvvm.read.ptx.sreg.ntid.x()
  %first = mul i32 %ctaid, %ntid
  %i = add i32 %first, %tid
"""


def module_of(parameters, body, outside=""):
    """Return the kernel `probe`, whose body may use %tid, %ctaid, %ntid and the global index %i."""
    text = f"{outside}\ndefine ptx_kernel void @probe({parameters}) {{\nentry:{IDS}{body}\n  ret void\n}}"
    return llvm.read(f'target triple = "nvptx64-nvidia-cuda"\n{text}')


class Probe:
    """A compiled kernel. Arrays passed to it are copied in, and out again; an `int` is an address."""

    def __init__(self, device, parameters, body, outside=""):
        module = module_of(parameters, body, outside)
        self.stream, self.executable = device.stream(), device.compile(Listing.of(module))
        self.offsets, self.size = lay_out(parameter.type for parameter in module.entry.parameters)

    def __call__(self, grid, block, *arguments, shared_bytes=0):
        packed, copies = bytearray(self.size), []
        for offset, argument in zip(self.offsets, arguments, strict=True):
            if isinstance(argument, np.ndarray):
                copies.append((argument.reshape(-1).view(np.uint8), self.stream.allocate(argument.nbytes)))
                self.stream.upload(copies[-1][1], copies[-1][0])
                argument = copies[-1][1]
            scalar = np.uint64(argument) if isinstance(argument, int) else argument
            packed[offset : offset + scalar.nbytes] = scalar.tobytes()
        try:
            self.stream.launch(self.executable, dim3(grid), dim3(block), shared_bytes, bytes(packed))
            for array, address in copies:
                self.stream.download(array, address)
        finally:
            for _, address in copies:
                self.stream.free(address)


def dim3(shape):
    return (*np.atleast_1d(shape).tolist(), 1, 1)[:3]


def read(stream, address, count, dtype):
    values = np.empty(count, dtype)
    stream.download(values.view(np.uint8), address)
    return values


PRELUDE = """
#define KERNEL extern "C" __global__ void k
#define I (blockIdx.x * blockDim.x + threadIdx.x)
#define T threadIdx.x
#define LANE (threadIdx.x % 32)
"""


@functools.cache
def compiled(source, options=()):
    return Program.from_cuda(PRELUDE + source, options=options)
