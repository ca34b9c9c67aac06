"""The executor's functions, and the structures that it shares with Python. `executor.h` describes them."""

import ctypes
from pathlib import Path

_PATH = Path(__file__).with_name("libexecutor.so")
if not _PATH.exists():
    raise ImportError(f"{_PATH} has not been built: install kfuse with pip, which compiles it")

_PROTOTYPE = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_int, ctypes.py_object)
_function = _PROTOTYPE(("kfuse_function", ctypes.PyDLL(str(_PATH))))
match, pack, launch = (_function(index, None) for index in range(3))  # the built-in functions of python.c

OTHER_CONTEXT = -1

KEPT, ABANDONED, EXPOSED = range(3)
"""The fates of an allocation after the commands so far: a read, nothing, or an access that kfuse cannot see."""


class AllocationState(ctypes.Structure):
    """What a plan's key depends on in an allocation. It does not keep the memory alive."""

    _fields_ = (
        ("address", ctypes.c_uint64),
        ("size", ctypes.c_int64),
        ("claims", ctypes.c_uint32),
        ("graphs", ctypes.c_uint32),
        ("is_exposed", ctypes.c_bool),
        ("is_merged", ctypes.c_bool),
        ("is_imported", ctypes.c_bool),
        ("buffer", ctypes.c_uint32),
    )
    __hash__ = object.__hash__

    whole: "AllocationState | None" = None
    """The allocation that it has turned out to be part of, if it is merged."""

    def locate(self, offset: int) -> "tuple[AllocationState, int]":
        """Return a place in it as one in the allocation that is not merged."""
        return (self, offset) if self.whole is None else (self.whole, self.address - self.whole.address + offset)

    def fate(self, own_graphs: int = 0) -> int:
        if self.is_exposed:
            return EXPOSED
        return KEPT if self.claims or self.graphs != own_graphs else ABANDONED


class StreamState(ctypes.Structure):
    """A stream's count of kernels, and for a CUDA stream, what launching on it takes."""

    _fields_ = (
        ("launched", ctypes.c_uint64),
        *((name, ctypes.c_void_p) for name in ("context", "stream", "get_context", "launch", "launch_with")),
    )
