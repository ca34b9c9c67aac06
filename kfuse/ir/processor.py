"""The host's processor, as LLVM sees it."""

import functools

from llvmlite import binding


@functools.cache
def identity() -> tuple[str, str, str]:
    """Return all that machine code for this host depends on."""
    return binding.get_process_triple(), binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
