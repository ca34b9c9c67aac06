"""Settings from the environment, which may change while the process runs."""

import ctypes

_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.PyDLL(None)))
"""Each region reads a setting, and `os.environ` takes several times as long to find that one is missing."""


def is_on(name: str) -> bool:
    """Whether a variable is set to anything but nothing or 0."""
    return _getenv(name.encode()) not in (None, b"", b"0")
