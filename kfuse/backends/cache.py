"""The compile cache: the same IR is turned into machine code once for each device."""

import functools
from dataclasses import dataclass, field

from kfuse.backends.device import Device, Executable
from kfuse.ir.model import Module
from kfuse.ir.printer import print_module


@dataclass(frozen=True)
class _Source:
    text: str
    module: Module = field(compare=False)


def compile_cached(device: Device, module: Module) -> tuple[Executable, str]:
    """Return a module's executable and its text."""
    source = _Source(print_module(module), module)
    return _compile(device, source), source.text


@functools.lru_cache(maxsize=1024)
def _compile(device: Device, source: _Source) -> Executable:
    return device.compile(source.module)
