"""The program's kernels: lifted from its modules with their own FMAs, or else with the reason why not."""

import functools
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kfuse.backends.nvptx.resources import Resources
from kfuse.errors import Error
from kfuse.frontends.binaries.fmas import Unproved
from kfuse.frontends.binaries.native import Driver, LoadedModule
from kfuse.frontends.cuda.declarations import Declaration
from kfuse.frontends.module_variables import names_reached
from kfuse.frontends.names import signature_of
from kfuse.frontends.program import Program
from kfuse.frontends.ptx import parse_ptx
from kfuse.frontends.ptx.variables import holds_constant_addresses
from kfuse.frontends.recipe import Recipe
from kfuse.fusion.refusal import BELONGS_TO, Objection, Reason
from kfuse.interop.driver.device import RemoteDevice
from kfuse.interop.driver.messages import Reach, words
from kfuse.scheduler.launch.launcher import Launcher

DeclarationOf = Callable[[str], Declaration] | None
_OF_CLUSTERS = re.compile(r"%(?:n?cluster|is_explicit_cluster)")


class Module:
    """A module that the program has loaded. `origin` is the file that it came from, if that is known."""

    def __init__(
        self, number: int, origin: str, code_on: Callable[[Driver], LoadedModule], declaration_of: DeclarationOf
    ):
        self.number, self.origin, self.code_on = number, origin, functools.cache(code_on)
        self._declaration_of, self.program_of = declaration_of, functools.cache(self._program_of)
        self._parse = functools.cache(parse_ptx)

    def driver_dependence(self, ptx: str, launcher: Launcher) -> str:
        """Name what a kernel has that is lifted for kfuse's own launches, and may mean more in the program's."""
        symbol = launcher.kernel.symbol
        if _OF_CLUSTERS.search(ptx) and any(map(_OF_CLUSTERS.match, names_reached(self._parse(ptx), symbol))):
            return "a read of its place in a cluster"  # an attribute of its function or its graph node can give it one
        if any(each.pointers for each in launcher.variables.values()) and holds_constant_addresses(self._parse(ptx)):
            return "a table that may hold addresses in the .const space"
        return ""

    def _program_of(self, ptx: str) -> Program:
        return Program(Recipe("ptx", ptx, declaration_of=functools.partial(self._declaration, ptx)))

    def _declaration(self, ptx: str, symbol: str) -> Declaration:
        """Without the source, `arg0` reads better than the name in the PTX, which holds the whole symbol."""
        types, names = self._declaration_of(symbol) if self._declaration_of else (signature_of(symbol).types, ())
        count = len(set(re.findall(rf"(?<![\w$]){re.escape(symbol)}_param_(\d+)", ptx)))
        return Declaration(types, names or tuple(f"arg{k}" for k in range(count)))


class NativeKernel:
    """A kernel in one context. `layout` has the driver's offset and size of each parameter, if it told them."""

    def __init__(self, symbol: str, module: Module, device: RemoteDevice, layout: bytes | None, usage: Resources):
        self.symbol, self.name, self.module, self.usage = symbol, signature_of(symbol).short_name, module, usage
        self._device, self._layout = device, None if layout is None else list(struct.iter_unpack("<2Q", layout))
        self.sightings, self.is_prepared = 0, False
        self.launcher: Launcher | None = None
        self._objection: Objection | None = None

    @property
    def objection(self) -> Objection | None:
        """Why it can fuse with nothing, as far as has been looked."""
        if self.module.code_on(self._device.driver).ptx:
            return self._objection
        file = Path(self.module.origin).name
        advice = f"{BELONGS_TO} {file or 'a library that unpacks or compiles it at run time'}"
        if file and ".so" not in file:
            advice = "build with nvcc -arch=sm_XX, and without -arch=native or -rdc"
        return Objection(Reason.NO_PTX, f"{self.name} has only machine code: {advice}")

    @property
    def takes_arrays(self) -> bool:
        return self.module.code_on(self._device.driver).has_arrays

    def prepare(self) -> None:
        """Prove, lift and analyse it. That takes long, unless the disk cache has it."""
        self.is_prepared = True
        try:
            self._objection = self.objection or self._lift()
        except Error as error:
            self._objection = Objection(Reason.OPAQUE_KERNEL, f"{self.name} cannot be lifted: {error}")
        except Exception as error:  # the program must not notice
            self._objection = Objection(Reason.INTERNAL_ERROR, f"reading {self.name} failed: {error!r}")

    def _lift(self) -> Objection | None:
        device, code = self._device, self.module.code_on(self._device.driver)
        ptx = code.ptx if device.is_emulated else code.with_native_fmas(self.symbol)
        kernel = self.module.program_of(code.ptx if isinstance(ptx, Unproved) else ptx)[self.symbol]
        device.resources[kernel] = replace(self.usage, ptx=code.ptx)
        launcher = Launcher(kernel, device)
        if self._layout != [(at, each.size) for at, each in zip(launcher.offsets, kernel.parameters, strict=True)]:
            return Objection(Reason.OPAQUE_KERNEL, f"{self.name} has parameters too large, or too aligned, to be held")
        self.launcher = launcher
        traits = launcher.traits
        if obstacle := traits.constraint if traits.is_opaque else self.module.driver_dependence(code.ptx, launcher):
            return Objection(Reason.OPAQUE_KERNEL, f"{self.name} has {obstacle}")
        if isinstance(ptx, Unproved):
            return Objection(Reason.ARITHMETIC, f"the FMAs of {self.name} are not proved: {ptx.why}")
        return None

    @functools.cached_property
    def reach(self) -> Reach:
        """Once it is prepared: who could notice it, whatever its arguments are."""
        if (launcher := self.launcher) is None:
            return Reach.PRINTS | Reach.ROAMS | Reach.OPAQUE
        prints = "@vprintf" in launcher.kernel.body.listing.text
        flags = (Reach.PRINTS, prints), (Reach.ROAMS, launcher.traits.roams), (Reach.OPAQUE, self._objection)
        return Reach(sum(flag for flag, applies in flags if applies))

    @functools.cached_property
    def pointers(self) -> list[tuple[int, bool]]:
        """Where its arguments hold an address, and whether it may write there."""
        if (launcher := self.launcher) is None:
            return []
        written = launcher.pointers if launcher.traits.roams else launcher.traits.written
        return [(launcher.fields[k][0], k in written) for k in sorted(launcher.pointers)]

    def description(self) -> bytes:
        """As `describe_kernel` of kernels.c reads it, after the kernel's number."""
        launcher = self.launcher
        block = (launcher and launcher.kernel.required_block) or (0, 0, 0)
        names = [f"{each.name}\0".encode() for each in launcher.variables.values()] if launcher else []
        pointers = (words(*each) for each in self.pointers)
        return b"".join([words(self.reach, *block, len(self.pointers)), *pointers, *names])
