"""Loaded code. A library and its kernels belong to no context; in each they become a module and its functions."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterable

from kfuse.backends.cache import compile_cached
from kfuse.backends.device import Executable, NamedArray
from kfuse.errors import CompileError, LaunchError
from kfuse.frontends.kernel import Body, Dim3, Field, Variable
from kfuse.frontends.listing import Listing
from kfuse.frontends.program import Program
from kfuse.interop.emulator.abi import Failure, Resource, Status, require
from kfuse.interop.emulator.contexts import Context
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.memory import Kind, Memory
from kfuse.ir.types import round_up
from kfuse.scheduler.launch.naming import arrays_as_written

_WORD = 8


class Kernel(Resource):
    """A CUkernel. It is lifted and compiled when that is first needed."""

    parameters: list[tuple[int, int]]
    """The offset and the size of each."""
    members: tuple[str, ...]
    arrays: Callable[[], Iterable[NamedArray]]
    _body: Callable[[], Body]
    max_threads: int | None = None
    required_block: Dim3 | None = None

    def __init__(self, library: "Library", symbol: str) -> None:
        super().__init__(library)
        self.library, self.symbol = library, symbol
        self.settings: dict[tuple[int, int], int] = {}
        """What the program has set, by device and attribute."""
        library.kernels[symbol] = self

    @classmethod
    def as_written(cls, library: "Library", program: Program, symbol: str) -> "Kernel":
        kernel, source = cls(library, symbol), program[symbol]
        kernel.parameters, kernel.members, kernel._body = [], (source.name,), lambda: source.body
        for parameter in source.parameters:
            kernel.parameters.append((round_up(kernel.argument_bytes, parameter.align), parameter.size))
        kernel.arrays = lambda: arrays_as_written(source, source.body.listing.fields)
        kernel.max_threads, kernel.required_block = source.max_threads, source.required_block
        return kernel

    @classmethod
    def fused(
        cls, library: "Library", listing: Listing, members: tuple[str, ...], arrays: tuple[NamedArray, ...]
    ) -> "Kernel":
        kernel = cls(library, listing.name)
        kernel.parameters, kernel.members, kernel.arrays = list(listing.fields), members, lambda: arrays
        kernel._body = lambda: Body(listing, tuple(map(Field, range(len(listing.fields)))))
        return kernel

    @property
    def argument_bytes(self) -> int:
        return sum(self.parameters[-1]) if self.parameters else 0

    @functools.cached_property
    def body(self) -> Body:
        with self.library.engine.compiling():
            return self._body()

    @functools.cached_property
    def executable(self) -> Executable:
        with self.library.engine.compiling():
            return compile_cached(self.library.engine.device, self.body.listing)

    @functools.cached_property
    def static_shared_bytes(self) -> int:
        with contextlib.suppress(CompileError):  # a launch will say why
            return self.body.listing.static_shared
        return 0


class Library(Resource):
    """A CUlibrary. `program` is None if it holds a fused kernel."""

    def __init__(self, engine: Engine, memory: Memory, program: Program | None, *owners: Resource) -> None:
        super().__init__(*owners)
        self.engine, self.memory, self.program = engine, memory, program
        self.is_hidden = bool(owners)
        """Whether the program has loaded it as a module."""
        self.kernels: dict[str, Kernel] = {}
        self._modules: dict[Context, Module] = {}

    def kernel(self, symbol: str) -> Kernel:
        if symbol not in self.kernels and self.program and symbol in self.program._source.symbols:
            with self.engine.compiling():
                return Kernel.as_written(self, self.program, symbol)
        require(symbol in self.kernels, Status.CUDA_ERROR_NOT_FOUND)
        return self.kernels[symbol]

    def variable(self, symbol: str) -> Variable:
        with contextlib.suppress(LaunchError), self.engine.compiling():
            if self.program:
                return self.program._variable(symbol)
        raise Failure(Status.CUDA_ERROR_NOT_FOUND)

    def module_in(self, context: Context) -> "Module":
        if context not in self._modules:
            self._modules[context] = Module(self, context)
            self._modules[context].at_release.callback(self._modules.pop, context)
        return self._modules[context]


class Module(Resource):
    """A CUmodule, with its own copy of each variable."""

    def __init__(self, library: Library, context: Context) -> None:
        super().__init__(library, context)
        self.library, self.context = library, context
        self._functions: dict[Kernel, Function] = {}
        self._addresses: dict[Variable, int] = {}

    def function(self, kernel: Kernel) -> "Function":
        if kernel not in self._functions:
            self._functions[kernel] = Function(kernel, self)
        return self._functions[kernel]

    def address_of(self, variable: Variable) -> int:
        if variable not in self._addresses:
            block = self.library.memory.allocate(len(variable.initial), Kind.VARIABLE, self.context, self)
            self._addresses[variable] = block.address
            ctypes.memmove(block.address, variable.initial, block.nbytes)
            for offset, target, distance in variable.pointers:
                ctypes.c_uint64.from_address(block.address + offset).value = self.address_of(target) + distance
        return self._addresses[variable]


class Function(Resource):
    """A CUfunction."""

    def __init__(self, kernel: Kernel, module: Module) -> None:
        super().__init__(module)
        self.kernel, self.module = kernel, module
        self.settings: dict[int, int] = {}
        """What the program has set, by attribute. It goes before the kernel's."""

    def pack(self, arguments: bytes) -> bytes:
        """Turn the arguments as the author declared them into those of the normalised code."""
        body = self.kernel.body
        packed = bytearray(body.listing.argument_bytes)
        for origin, (offset, size) in zip(body.inputs, body.listing.fields, strict=True):
            if isinstance(origin, Variable):
                value = self.module.address_of(origin).to_bytes(_WORD, "little")
            else:
                start, room = self.kernel.parameters[origin.argument]
                value = arguments[start + origin.offset : start + min(origin.offset + size, room)]
            packed[offset : offset + len(value)] = value
        return bytes(packed)
