"""Copies, fills and symbols. Only a copy to the host needs a result; the others wait in the queue, and can fuse."""

import ctypes
import math
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings.runtime import cudaMemcpyKind as Direction
from numpy.typing import NDArray

from kfuse.backends.host.memory import bytes_at
from kfuse.frontends.program import Program
from kfuse.interop.cudart.abi import Int, Status, require, store
from kfuse.interop.cudart.memory import BYTE, DEVICE, PINNED, Block, Memory
from kfuse.interop.cudart.work import Work
from kfuse.scheduler.launch import transfers
from kfuse.scheduler.memory.views import View

_WORD = 4
"""What most kernels' elements are, or are made of. A copy fuses best with a kernel whose threads take whole words."""
_FROM_DEVICE = (Direction.cudaMemcpyDeviceToHost, Direction.cudaMemcpyDeviceToDevice)
_TO_DEVICE = (Direction.cudaMemcpyHostToDevice, Direction.cudaMemcpyDeviceToDevice)


class _Rows(NamedTuple):
    """One side of a copy."""

    address: int
    pitch: int
    width: int
    height: int
    block: Block | None
    """None for the host's ordinary memory."""

    @property
    def span(self) -> int:
        return self.pitch * (self.height - 1) + self.width

    @property
    def is_on_host(self) -> bool:
        return self.block is None or self.block.kind == PINNED

    @property
    def is_shared(self) -> bool:
        return self.block is not None and self.block.kind != DEVICE

    def on_host(self, word: int = 1) -> NDArray[Any]:
        shape = self.height, self.width // word
        return np.ndarray(shape, f"u{word}", bytes_at(self.address, self.span), strides=(self.pitch, word))

    def on_device(self, word: int = 1) -> View:
        assert self.block is not None
        shape = self.height, self.width // word
        return View(self.block.allocation.at(self.address), shape, (self.pitch, word), np.dtype(f"u{word}"))


class Copies:
    """Answers the calls that copy and fill. Each is a special case of its `2DAsync` form."""

    def __init__(self, work: Work, memory: Memory, program: Program) -> None:
        self._work, self._memory, self._program = work, memory, program
        self._names: dict[int, str] = {}
        """Of the program's variables, by the address of their shadows on the host, which the calls name them by."""
        self._variables: dict[int, Block] = {}

    def cudaMemcpy(self, target: int, source: int, nbytes: int, direction: Int) -> None:
        self.cudaMemcpy2D(target, nbytes, source, nbytes, nbytes, 1, direction)

    def cudaMemcpyAsync(self, target: int, source: int, nbytes: int, direction: Int) -> None:
        self.cudaMemcpy2DAsync(target, nbytes, source, nbytes, nbytes, 1, direction)

    def cudaMemcpy2D(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, height: int, direction: Int
    ) -> None:
        self.cudaMemcpy2DAsync(target, target_pitch, source, source_pitch, width, height, direction)
        self._work.seem_to_wait("cudaMemcpy")

    def cudaMemcpy2DAsync(
        self, dst: int, dst_pitch: int, src: int, src_pitch: int, width: int, height: int, direction: Int
    ) -> None:
        require(0 <= direction <= Direction.cudaMemcpyDefault, Status.cudaErrorInvalidMemcpyDirection)
        if not width * height:
            return
        require(width <= min(dst_pitch, src_pitch), Status.cudaErrorInvalidPitchValue)
        target = self._rows(dst, dst_pitch, width, height, direction in _TO_DEVICE)
        source = self._rows(src, src_pitch, width, height, direction in _FROM_DEVICE)
        if target.is_on_host:
            self._to_host(target, source)
        elif source.is_on_host:
            self._from_host(target, source)
        else:
            word = _word(target, source)
            views = target.on_device(word), source.on_device(word)
            self._work.add_transfer(transfers.copy, *views, is_visible=target.is_shared or source.is_shared)

    def cudaMemset(self, address: int, value: Int, nbytes: int) -> None:
        self.cudaMemset2D(address, nbytes, value, nbytes, 1)

    def cudaMemsetAsync(self, address: int, value: Int, nbytes: int) -> None:
        self.cudaMemset2DAsync(address, nbytes, value, nbytes, 1)

    def cudaMemset2D(self, address: int, pitch: int, value: Int, width: int, height: int) -> None:
        self.cudaMemset2DAsync(address, pitch, value, width, height)
        if (block := self._memory.find(address)) and block.kind != DEVICE:
            self._work.wait("cudaMemset of memory that the host shares")

    def cudaMemset2DAsync(self, address: int, pitch: int, value: Int, width: int, height: int) -> None:
        if width * height:
            require(width <= pitch)
            target = self._rows(address, pitch, width, height, must_be_known=True)
            word = _word(target)
            pattern = int.from_bytes(bytes([value & 0xFF]) * word)
            self._work.add_transfer(transfers.fill, target.on_device(word), pattern, is_visible=target.is_shared)

    def kfuse_register_variable(self, shadow: int, name: int) -> None:
        self._names[shadow] = ctypes.string_at(name).decode()

    def cudaGetSymbolAddress(self, out: int, symbol: int) -> None:
        store(out, self._variable(symbol).address)

    def cudaGetSymbolSize(self, out: int, symbol: int) -> None:
        store(out, self._variable(symbol).nbytes)

    def cudaMemcpyToSymbol(self, symbol: int, source: int, nbytes: int, offset: int, direction: Int) -> None:
        self.cudaMemcpy(self._inside(symbol, offset, nbytes), source, nbytes, direction)

    def cudaMemcpyToSymbolAsync(self, symbol: int, source: int, nbytes: int, offset: int, direction: Int) -> None:
        self.cudaMemcpyAsync(self._inside(symbol, offset, nbytes), source, nbytes, direction)

    def cudaMemcpyFromSymbol(self, target: int, symbol: int, nbytes: int, offset: int, direction: Int) -> None:
        self.cudaMemcpy(target, self._inside(symbol, offset, nbytes), nbytes, direction)

    def cudaMemcpyFromSymbolAsync(self, target: int, symbol: int, nbytes: int, offset: int, direction: Int) -> None:
        self.cudaMemcpyAsync(target, self._inside(symbol, offset, nbytes), nbytes, direction)

    def _variable(self, symbol: int) -> Block:
        if symbol not in self._variables:
            require(symbol in self._names, Status.cudaErrorInvalidSymbol)
            with self._work.clock.stopped():  # the first use of the program parses its PTX
                array = self._work.queue.variable(self._program, self._names[symbol], BYTE)
            self._variables[symbol] = self._memory.add_variable(array._view)
        return self._variables[symbol]

    def _inside(self, symbol: int, offset: int, nbytes: int) -> int:
        variable = self._variable(symbol)
        require(offset + nbytes <= variable.nbytes)
        return variable.address + offset

    def _rows(self, address: int, pitch: int, width: int, height: int, must_be_known: bool) -> _Rows:
        """Check one side of a copy. With `must_be_known`, it has to lie in memory that the runtime gave out."""
        if (block := self._memory.find(address)) is None and must_be_known:
            for symbol in self._names:  # a kernel may have handed out a variable's address
                self._variable(symbol)
            block = self._memory.find(address)
        rows = _Rows(address, pitch if height > 1 else width, width, height, block)
        if block is None:
            require(address and not must_be_known)
        else:
            require(address + rows.span <= block.address + block.nbytes)
        return rows

    def _to_host(self, target: _Rows, source: _Rows) -> None:
        if source.is_on_host:
            self._work.seem_to_wait("a copy on the host")
            target.on_host()[...] = source.on_host()
            return
        self._work.wait("a copy to the host")
        if target.pitch == source.pitch == source.width:
            self._work.stream.download(bytes_at(target.address, target.span), source.address)
        else:
            target.on_host()[...] = transfers.read(source.on_device())

    def _from_host(self, target: _Rows, source: _Rows) -> None:
        """The bytes are taken now. If pending commands may touch the target, they wait in a temporary."""
        work, word = self._work, _word(target, source)
        work.seem_to_wait("a copy from the host")  # a kernel may be writing the source
        view, data = target.on_device(word), source.on_host(word)
        if work.may_touch(view.start.allocation) and not work.can_hold(data.nbytes):
            work.submit("a large copy from the host")
        if target.pitch == target.width and not work.may_touch(view.start.allocation):
            work.stream.upload(target.address, np.ascontiguousarray(data).reshape(-1).view(BYTE))
        else:
            staged = transfers.upload(work.scheduler, data)[0]
            work.add_transfer(transfers.copy, view, staged, is_visible=False)
            work.hold(staged.start.allocation)
        if target.is_shared:
            work.wait("a copy to managed memory")


def _word(*sides: _Rows) -> int:
    """Return the size of the largest word that the rows of all sides are made of."""
    return math.gcd(_WORD, *(number for side in sides for number in (side.address, side.pitch, side.width)))
