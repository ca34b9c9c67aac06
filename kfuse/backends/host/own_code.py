"""Loads the parts of kfuse that are native code themselves, by way of the disk cache."""

from collections.abc import Callable, Sequence

from kfuse.cache import Shelf
from kfuse.ir import jit
from kfuse.ir.model import Module

_RUNTIME: Shelf[tuple[bytes, Sequence[str]]] = Shelf("runtime")


def load_own_code(name: str, build: Callable[[], Module]) -> tuple[jit.Library, Sequence[str]]:
    """Return a piece of kfuse's own native code, and the functions that it defines."""

    def compile_it() -> tuple[bytes, Sequence[str]]:
        module = build()
        return jit.compile_optimized(module), [each.name for each in module.functions.values() if each.blocks]

    machine_code, functions = _RUNTIME.fetch((name, jit.host_machine()), compile_it)
    return jit.Library(machine_code, functions, {}), functions
