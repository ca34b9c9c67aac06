"""Numba's `@cuda.jit` functions become kernels, by way of the LLVM IR that Numba makes."""

from kfuse.frontends.numba.forms import Untakeable
from kfuse.frontends.numba.internals import is_dispatcher, name_of, on_recompiling
from kfuse.frontends.numba.source import Specialization, specialize

__all__ = ["Specialization", "Untakeable", "is_dispatcher", "name_of", "on_recompiling", "specialize"]
