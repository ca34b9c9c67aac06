"""The forwarder's own functions, which forwarder.h and its neighbours describe."""

import atexit
import contextlib
import ctypes
import functools
import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

_WORD, _TEXT = ctypes.c_uint64, ctypes.c_char_p
TAKER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_size_t)
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "kfuse_attach": (None, _TEXT, ctypes.c_void_p),
    "kfuse_expect_kernels": (None,),
    "kfuse_offer_source": (None, _TEXT, ctypes.c_size_t),
    "kfuse_disown": (None, _WORD),
    "kfuse_switch": (_WORD, ctypes.c_uint, ctypes.c_bool),
    "kfuse_await_opening": (None,),
    "kfuse_mark": (_WORD,),
    "kfuse_report": (None, _WORD, _WORD, TAKER),
    "kfuse_locate_with": (None, ctypes.c_void_p),
    "kfuse_ask_with": (None, ctypes.c_void_p),
    "kfuse_wants_blocks": (ctypes.c_bool,),
    "kfuse_use_of": (ctypes.c_int, _WORD, _WORD),
    "kfuse_read_back": (ctypes.c_int, ctypes.c_void_p, _WORD, _WORD, _WORD),
}

IS_PRELOADED = "KFUSE_FORWARDER" in os.environ
"""Whether this is a command of `kfuse exec`, which fuses outside regions too."""
MAY_ATTACH = os.environ.get("KFUSE_ATTACH") != "0"
WHILE_FUSING: list[Callable[[], AbstractContextManager[object]]] = []
"""What a thread enters with its first region."""
PROBLEMS: list[str] = []
"""Why a library's launches will not fuse. The next region warns of each."""
_FOR_GOOD = contextlib.ExitStack()
_found: list[Any] = []


class _Thread(threading.local):
    regions = 0


THREAD = _Thread()


def library() -> Any:
    """Return the forwarder, or None if this process has none."""
    return _found[0] if _found else None


def find_library() -> None:
    """It is either preloaded or attached, so it is looked for only at import and by `attach`."""
    if IS_PRELOADED or MAY_ATTACH:
        with contextlib.suppress(OSError, AttributeError):
            loaded = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
            for name, (result, *parameters) in _FUNCTIONS.items():
                getattr(loaded, name).restype, getattr(loaded, name).argtypes = result, parameters
            _found.append(loaded)


find_library()


@functools.cache
def hooks() -> ctypes.PyDLL:
    """Return hooks.c, which calls the forwarder for Python, and Python for the forwarder."""
    return ctypes.PyDLL(str(Path(__file__).with_name("libhooks.so")))


def while_fusing(enter: Callable[[], AbstractContextManager[object]]) -> None:
    if IS_PRELOADED:
        _FOR_GOOD.enter_context(enter())
        atexit.register(_FOR_GOOD.close)
    else:
        WHILE_FUSING.append(enter)


@contextlib.contextmanager
def compiling(code: bytes, **settings: object) -> Iterator[None]:
    """Say what the modules that this thread loads meanwhile are made from, as recompiling.py reads it."""
    source = json.dumps(settings).encode() + b"\n" + code
    library().kfuse_offer_source(source, len(source))
    try:
        yield
    finally:
        library().kfuse_offer_source(None, 0)
