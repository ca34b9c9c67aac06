"""Compiles a module for the host, in a worker, and links it into this process."""

import functools
import itertools
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from llvmlite import binding

from kfuse import workers
from kfuse.ir import native
from kfuse.ir.model import Module
from kfuse.ir.native import Machine, Pipeline
from kfuse.ir.printer import print_module

_FLUSHING_FEATURES = ("avx512bf16", "avxneconvert")  # their conversion to bfloat flushes subnormal numbers
_library_numbers = itertools.count()
_creating_linker = threading.Lock()


class LinkError(RuntimeError):
    """Machine code needs a symbol that nothing provides. The text is LLVM's message."""


class Library:
    """Loaded machine code, which is unloaded when this object is dropped."""

    def __init__(self, machine_code: bytes, exports: Iterable[str], imports: Mapping[str, int]) -> None:
        builder = binding.JITLibraryBuilder().add_object_img(machine_code).add_current_process()
        for name in exports:
            builder.export_symbol(name)
        for name, address in imports.items():
            builder.import_symbol(name, address)
        with _creating_linker:  # of two made at once, one would be dropped along with its code
            linker = _linker()
        try:
            self._tracker = builder.link(linker, f"kfuse.{next(_library_numbers)}")
        except RuntimeError as error:
            raise LinkError(str(error)) from None

    def __getitem__(self, name: str) -> int:
        """Return the address of an exported symbol."""
        return int(self._tracker[name])


def compile_optimized(module: Module, *, vectorize: bool = False) -> bytes:
    """Return an object file that runs as fast as LLVM can make it."""
    pipeline = Pipeline(level=3 if vectorize else 2, vectorize=vectorize)
    return workers.call(native.emit_object, print_module(module), host_machine(), pipeline)


def compile_quickly(module: Module) -> bytes:
    """Return an object file in the least time: variables go to registers, coroutines are lowered, and that is all."""
    return workers.call(native.emit_object, print_module(module), host_machine(0), Pipeline(("sroa",), level=0))


def processor_name() -> str:
    return str(binding.get_host_cpu_name())


@functools.cache
def host_machine(level: int = 3) -> Machine:
    features = binding.get_host_cpu_features()
    features.update({name: False for name in _FLUSHING_FEATURES if name in features})
    return Machine(binding.get_default_triple(), processor_name(), features.flatten(), level, "pic", "small")


@functools.cache
def _linker() -> Any:
    with suppress(RuntimeError):  # for 128-bit division and the like; without it, only such kernels fail to link
        binding.load_library_permanently("libgcc_s.so.1")
    # The default linker, RuntimeDyld, cannot reach the process's symbols from the small code model.
    return binding.create_lljit_compiler(
        native.target_machine(host_machine(0)), use_jit_link=True, suppress_errors=True
    )
