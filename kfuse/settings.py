"""Settings from the environment, which may change while the process runs."""

import ctypes

_getenv = ctypes.PyDLL(None).getenv  # each region asks, and `os.environ` takes a microsecond over a missing name
_getenv.restype = ctypes.c_char_p


def is_on(name: bytes) -> bool:
    """Whether a variable is set to anything but nothing or 0."""
    return _getenv(name) not in (None, b"", b"0")
