"""A kernel on one device: where its inputs stand among its arguments, which grids it takes, and its own code."""

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import astuple
from typing import Any, NamedTuple

import cachetools

from kfuse.backends.cache import compile_cached, forget_compiled
from kfuse.backends.device import Device, Executable, OwnParametersError
from kfuse.errors import CompileError, LaunchError
from kfuse.frontends.architectures import WARP_SIZE, most_warps
from kfuse.frontends.kernel import Body, Dim3, Kernel, Variable
from kfuse.frontends.listing import Listing
from kfuse.frontends.program import Program
from kfuse.ir import types
from kfuse.planner.jobs import KernelImage
from kfuse.planner.traits import traits_of
from kfuse.scheduler.launch.variables import locate
from kfuse.scheduler.memory.allocation import Owner, Pointer
from kfuse.scheduler.plans import release
from kfuse.workers import WorkerKilledError

WORD = 8
MOST_CONFIGS = 4096
_SERIALS = itertools.count()

Field = tuple[int, int]
"""An offset and a size."""


class Compiled(NamedTuple):
    executable: Executable
    llvm_ir: str | None
    """None for a kernel that runs its original PTX."""
    fields: tuple[Field, ...]
    """Where each input stands in the packed arguments."""
    argument_bytes: int


def compile_listing(device: Device, listing: Listing) -> Compiled:
    return Compiled(compile_cached(device, listing), listing.text, listing.fields, listing.argument_bytes)


class Launcher:
    """The layout and the code of a kernel on one device.

    A command's arguments are laid out as the author declared them, and followed by its variables' addresses.
    The *inputs* are what the normalised code takes of those, or the parameters themselves if there is no such code.
    """

    def __init__(self, kernel: Kernel, device: Device) -> None:
        self.kernel, self.device, self.traits = kernel, device, traits_of(kernel)
        self.serial, self.is_dropped = next(_SERIALS), False
        self.signatures: dict[Any, Any] = {}
        self.configs: cachetools.FIFOCache[Any, Any] = cachetools.FIFOCache(MOST_CONFIGS)
        self.binders: list[Any] = []
        """What `commands` and `binder` have made for it. They live here so that they die with the kernel."""
        self.offsets: list[int] = []
        """Of the declared parameters."""
        end = 0
        for parameter in kernel.parameters:
            self.offsets.append(types.round_up(end, parameter.align))
            end = self.offsets[-1] + parameter.size
        self.argument_bytes = types.round_up(end, WORD)
        self.fields = tuple(zip(self.offsets, (each.size for each in kernel.parameters), strict=True))
        """Of the inputs."""
        self.pointers: frozenset[int] = frozenset()
        """The inputs that the code uses as addresses, whatever is passed for them."""
        self.variables: dict[int, Variable] = {}
        self.addresses: dict[int, Pointer] = {}
        """Of the variables, if they are kfuse's own. Both are by their offsets."""
        self._listing: Listing | None = None
        self._why_unlifted: str | None = None
        try:
            body = kernel.body
        except WorkerKilledError:
            raise
        except CompileError as error:
            self._why_unlifted = str(error)
            self._compiled = self._original(error, [(k, 0) for k in range(len(self.fields))])
        else:
            self._listing, self.pointers = body.listing, body.listing.pointers
            self._place_inputs(body)
            self._load_unless_deferred(body)

    def _place_inputs(self, body: Body) -> None:
        """Replace the parameters' fields with those of the inputs. Each variable gets a word behind the arguments."""
        fields = []
        for origin, (_, size) in zip(body.inputs, body.listing.fields, strict=True):
            if isinstance(origin, Variable):
                self.variables[self.argument_bytes] = origin
                fields.append((self.argument_bytes, WORD))
                self.argument_bytes += WORD
            else:
                start, room = self.fields[origin.argument]
                fields.append((start + origin.offset, min(size, room - origin.offset)))
        self.fields = tuple(fields)

    def _load_unless_deferred(self, body: Body) -> None:
        """Load the code of a kernel that is special. Any other is compiled only if it ever runs as written."""
        kernel, device = self.kernel, self.device
        if native := device.native_form_of(kernel):
            self._compiled = Compiled(native, body.listing.text, self.fields, self.argument_bytes)
        elif device.architecture and body.listing.needs_its_parameters:
            reason = OwnParametersError(f"{kernel.name} has {self.traits.constraint}, and so runs only as PTX")
            self._compiled = self._original(reason, [astuple(x) for x in body.inputs if not isinstance(x, Variable)])
        elif self.traits.is_opaque:  # it will run as written, and an error belongs to this call
            self._compiled = compile_listing(device, body.listing)

    def _original(self, reason: CompileError, inputs: Sequence[tuple[int, int]]) -> Compiled:
        """Each input is given as its parameter, and where it starts in that."""
        executable, own_offsets = self.device.load_original(self.kernel, reason)
        offsets = own_offsets or self.offsets
        fields = tuple((offsets[k] + start, size) for (k, start), (_, size) in zip(inputs, self.fields, strict=True))
        return Compiled(executable, None, fields, offsets[-1] + self.kernel.parameters[-1].size if offsets else 0)

    @functools.cached_property
    def image(self) -> KernelImage:
        return KernelImage.of(self.kernel, self._why_unlifted)

    @functools.cached_property
    def _compiled(self) -> Compiled:
        assert self._listing is not None
        return compile_listing(self.device, self._listing)

    def still_to_compile(self) -> Listing | None:
        return None if "_compiled" in vars(self) else self._listing

    def compiled_for(self, threads: int) -> Compiled:
        """Return the kernel as written, with few enough registers for a block of this size."""
        resources = self._compiled.executable.resources
        fits = not resources or threads <= WARP_SIZE * most_warps(resources.registers)
        if fits or self._listing is None or self.kernel.required_block:
            return self._compiled
        bounded = self._listing.module.copy()
        others = (each for each in bounded.entry.attributes if not each.startswith('"nvvm.max'))
        bounded.entry.attributes = (*others, f'"nvvm.maxntid"="{threads}"')
        return compile_listing(self.device, Listing.of(bounded))

    def drop(self) -> None:
        """Make the caches let go of it. Pending commands and graphs still hold what they need."""
        self.is_dropped = True
        forget_compiled(self.device, [self._listing] if self._listing else [])
        release.forget_dropped()

    def inputs_in(self, offset: int, size: int) -> set[int]:
        """Return the inputs that are made from some bytes of the arguments."""
        return {k for k, (start, length) in enumerate(self.fields) if start < offset + size and offset < start + length}

    def check(self, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        kernel, target, threads = self.kernel, self.device.target, math.prod(block)
        static = self._listing.static_shared if self._listing else 0
        if not 0 < threads <= target.max_threads or any(map(operator.gt, block, target.max_block)):
            problem = f"a block has 1 to {target.max_threads} threads, and at most {target.max_block} on its axes"
        elif any(map(operator.gt, grid, target.max_grid)):
            problem = f"a grid has at most {target.max_grid} blocks on its axes"
        elif kernel.max_threads is not None and threads > kernel.max_threads:
            problem = f"its launch bounds allow at most {kernel.max_threads} threads in a block"
        elif kernel.required_block not in (None, block):
            problem = f"it requires the block {kernel.required_block}"
        elif static + shared_bytes > target.shared_bytes:
            problem = f"it needs {static + shared_bytes} bytes of shared memory, and a block has {target.shared_bytes}"
        else:
            return
        raise LaunchError(f"{kernel.name} cannot run with the grid {grid} and the block {block}: {problem}")


def dimensions(given: Any, role: str, most: int = 3) -> Dim3:
    if type(given) is int and given >= 0:
        return given, 1, 1
    try:
        parts = itertools.islice(given, most + 1) if isinstance(given, Iterable) else [given]
        numbers = [operator.index(each) for each in parts]
    except (TypeError, ValueError):
        numbers = []
    if not 0 < len(numbers) <= most or min(numbers) < 0:
        expected = "an integer or up to three" if most > 1 else "an integer"
        raise LaunchError(f"{role} must be {expected}, none of them negative, and not {given!r:.60}")
    x, y, z, *_ = *numbers, 1, 1
    return x, y, z


def launcher_for(kernel: Kernel, scheduler: Owner) -> Launcher:
    launcher: Launcher | None = kernel._per_device.get(scheduler.device)
    if launcher is None:
        program, device = kernel._program, scheduler.device
        own = program._kernel_for(kernel, device.capability) if isinstance(program, Program) else kernel
        launcher = Launcher(own._twin, device)
        launcher.addresses = {at: Pointer(locate(each, scheduler), 0) for at, each in launcher.variables.items()}
        launcher = kernel._per_device.setdefault(scheduler.device, launcher)
        if kernel._twin is not kernel:
            weakref.finalize(kernel, launcher.drop).atexit = False
    return launcher
