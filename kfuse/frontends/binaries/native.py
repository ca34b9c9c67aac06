"""The PTX that computes what a GPU's driver runs of a module: its machine code, or else what it makes of the PTX."""

import functools
import os
from typing import NamedTuple

from kfuse.cache import Shelf, digest, installation
from kfuse.frontends.binaries import elf, ptxas, recompiling
from kfuse.frontends.binaries.contraction import may_contract
from kfuse.frontends.binaries.fatbin import DamagedError, Image, Kind
from kfuse.frontends.binaries.fmas import NativeCode, Unproved
from kfuse.frontends.binaries.modules import DeviceModule, is_binary, loose_ptx, modules_in, newest_for, text_of
from kfuse.frontends.binaries.recompiling import Source

_PROOFS: Shelf[str | Unproved] = Shelf("fmas", Unproved)


class Driver(NamedTuple):
    capability: int
    version: int
    """As CUDA has it: 13000 is 13.0."""


class LoadedModule:
    """An image that a program has given to the driver: a fatbin, a cubin or PTX. One that is damaged has no PTX.

    `source` is what a library has compiled a cubin from.
    """

    def __init__(self, data: bytes, driver: Driver, *, has_options: bool = False, source: Source | None = None) -> None:
        self._data, self._driver, self._has_options = data, driver, has_options
        self.has_arrays = bool(source and source.has_arrays)
        try:
            self._cubin, self._ptx = self._choose()
            self._runs_this_ptx = not self._cubin  # a cubin need not have been assembled from the PTX beside it
            if source and elf.is_cubin(data) and (recompiled := recompiling.recompile(source, data, driver.capability)):
                (self._cubin, self._ptx), self._runs_this_ptx = recompiled, True
            self.ptx = text_of(self._ptx) if self._ptx else ""
        except DamagedError:
            self._cubin, self._ptx, self.ptx = None, None, ""

    def with_native_fmas(self, symbol: str) -> str | Unproved:
        """Return PTX in which a kernel, with nothing contracted, computes what it does on the GPU."""
        assert self._ptx is not None
        if self._has_options and not self._cubin:
            return Unproved("the program has the driver assemble it with options of its own")
        if self._runs_this_ptx and not may_contract(self.ptx, symbol):
            return self.ptx
        return _PROOFS.fetch((self._key, symbol), lambda: self._prove(symbol))

    def _choose(self) -> tuple[Image | None, Image | None]:
        """Return the machine code that the driver takes, if any, and the PTX that stands for what will run."""
        if not is_binary(self._data):
            return None, loose_ptx(self._data)
        module, capability = next(iter(modules_in(self._data)), DeviceModule([], [])), self._driver.capability
        cubin = None if os.environ.get("CUDA_FORCE_PTX_JIT") == "1" else newest_for(module.cubins, capability)
        return cubin, newest_for(module.ptx, cubin.capability if cubin else capability)

    @functools.cached_property
    def _key(self) -> str:
        assemblers = [installation.stamp(each) for each in ptxas.installed()]
        return digest(self._data, self._driver, bool(self._cubin), assemblers)

    def _prove(self, symbol: str) -> str | Unproved:
        if self._native is None:
            release = f"{self._driver.version // 1000}.{self._driver.version % 1000 // 10}"
            return Unproved(f"the driver assembles its PTX, and no ptxas of the driver's CUDA {release} here does")
        try:
            return self._native.with_its_fmas(symbol)
        except DamagedError as error:
            return Unproved(f"its machine code cannot be read: {error}")

    @functools.cached_property
    def _native(self) -> NativeCode | None:
        """The driver's own assembler is the ptxas of its release."""
        assert self._ptx is not None
        if self._cubin:
            return NativeCode(self._ptx, self._cubin)
        capability, version = self._driver
        architecture, options = f"sm_{capability}{self._ptx.suffix}", ptxas.known_options(self._ptx.options)
        for each in ptxas.installed():
            if ptxas.version_of(each) == version and (data := ptxas.assemble(each, self.ptx, architecture, options)):
                return NativeCode(self._ptx, Image(Kind.CUBIN, capability, self._ptx.suffix, "", memoryview(data)))
        return None
