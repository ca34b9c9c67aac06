"""Loads the forwarder into this process, before anything has loaded the driver."""

import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from kfuse.interop.guests import forwarder

FORWARDER = Path(__file__).absolute().with_name("forwarder") / "libforwarder.so"
_ALIAS = FORWARDER.with_name("alias") / "libalias.so"
_SESSION = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import kfuse.interop.driver.reception as r; r.main()"
)
_LOADERS_ADDRESS = 7  # AT_BASE. A sanitizer takes over its symbols.
_kept: list[object] = []


def find_driver() -> str | None:
    """Ask the loader which file it would take. Loading that would give it the name that the forwarder must have."""
    found: Any = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the file's name
    libc = ctypes.CDLL(None)
    libc.getauxval.restype = ctypes.c_void_p
    libc.dladdr(ctypes.c_void_p(libc.getauxval(_LOADERS_ADDRESS)), found)
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        listing = subprocess.run(
            [found[0] or "/proc/self/exe", _ALIAS],  # the loader has no address if it was run itself
            env=environment | {"LD_TRACE_LOADED_OBJECTS": "1"},
            capture_output=True,
        )
    except OSError:
        return None
    path = re.search(rb"libcuda\.so\.1 => (/.*) \(0x", listing.stdout)
    return os.path.realpath(os.fsdecode(path[1])) if path else None


def attach() -> str:
    """Return why not, or nothing if the forwarder is there now."""
    if forwarder.library():
        return ""
    if not forwarder.MAY_ATTACH:
        return "KFUSE_ATTACH is 0"
    if _is_loaded("libcuda.so.1"):
        return "the CUDA driver was loaded before kfuse"
    if not sys.executable or not (driver := find_driver()):
        return "kfuse has not found the CUDA driver"
    _kept.extend(ctypes.CDLL(str(each)) for each in (FORWARDER, _ALIAS))
    forwarder.find_library()
    paths = json.dumps([path for path in sys.path if isinstance(path, str) and Path(path).is_absolute()])
    words = [sys.executable, "-P", "-X", "kfuse_session", "-c", _SESSION, paths]
    command, path = (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words)), os.fsencode(driver)
    _kept.extend((command, path))
    forwarder.library().kfuse_attach(path, command)
    return ""


def _is_loaded(name: str) -> bool:
    try:
        ctypes.CDLL(name, os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
