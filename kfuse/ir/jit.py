"""Compiles a module for the host and loads it into this process."""

import functools
import itertools
import threading
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from llvmlite import binding

from kfuse.ir import llvm
from kfuse.ir.model import Module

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
    machine = _machine(3)
    with llvm.parsed(module, machine) as native:
        llvm.optimize(native, machine, 3 if vectorize else 2, vectorize=vectorize)
        return bytes(machine.emit_object(native))


def compile_quickly(module: Module) -> bytes:
    """Return an object file in the least time: variables go to registers, coroutines are lowered, and that is all."""
    machine = _machine(0)
    with llvm.parsed(module, machine) as native:
        llvm.apply_passes(native, machine, "sroa")
        llvm.optimize(native, machine, 0)
        return bytes(machine.emit_object(native))


def processor_name() -> str:
    return str(binding.get_host_cpu_name())


@functools.cache
def _machine(level: int) -> llvm.Machine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = binding.get_host_cpu_features()
    features.update({name: False for name in _FLUSHING_FEATURES if name in features})
    target = binding.Target.from_default_triple()
    return target.create_target_machine(processor_name(), features.flatten(), level, reloc="pic", codemodel="small")


@functools.cache
def _linker() -> Any:
    with suppress(RuntimeError):  # for 128-bit division and the like; without it, only such kernels fail to link
        binding.load_library_permanently("libgcc_s.so.1")
    # The default linker, RuntimeDyld, cannot reach the process's symbols from the small code model.
    return binding.create_lljit_compiler(_machine(0), use_jit_link=True, suppress_errors=True)
