"""The compile cache: the same IR is turned into machine code once for each device."""

import functools
from dataclasses import dataclass, field

from kfuse.backends.device import Device, Executable
from kfuse.ir.model import Module
from kfuse.ir.printer import print_module


@dataclass(frozen=True)
class Source:
    """A module that is equal to any other with its text."""

    text: str
    module: Module = field(compare=False)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(module: Module) -> "Source":
        return Source(print_module(module), module)


def compile_cached(device: Device, module: Module) -> tuple[Executable, str]:
    """Return a module's executable and its text."""
    source = Source.of(module)
    return _compile(device, source), source.text


@functools.lru_cache(maxsize=1024)
def _compile(device: Device, source: Source) -> Executable:
    return device.compile(source.module)
