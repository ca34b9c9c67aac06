"""The script that a worker runs: `serve.py PATH...`, with a socket as its standard input.

A message, in either direction, is its length in eight bytes and then a pickle. A request is a folder to work in,
a function and its pickled arguments. One byte answers that the function is imported, and then a message gives an
exception or None, and a result.
"""

import _thread
import contextlib
import os
import pickle
import resource
import select
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end this process and not the user's
        Path("/proc/self/oom_score_adj").write_text("1000")
    _thread.start_new_thread(_end_with_parent, ())
    _import_as_parent_does(sys.argv[1:])
    with os.fdopen(0, "rb") as requests, os.fdopen(os.dup(0), "wb") as replies:
        while header := requests.read(8):
            folder, function, arguments = pickle.loads(requests.read(int.from_bytes(header, "little")))
            replies.write(b"+")
            replies.flush()
            reply = _run(folder, function, arguments)
            replies.write(len(reply).to_bytes(8, "little") + reply)
            replies.flush()


def _end_with_parent() -> None:
    """The socket closes however the parent ends, and the compilers release the GIL while they work."""
    hang_up = select.poll()
    hang_up.register(0, select.POLLHUP)
    hang_up.poll()
    os._exit(0)


def _import_as_parent_does(paths: list[str]) -> None:
    standard_library = str(Path(os.__file__).parent)  # first, so that no file of the user's shadows it
    sys.path[:] = dict.fromkeys([standard_library, *paths, *sys.path])
    package = sys.modules["kfuse"] = types.ModuleType("kfuse")  # the real one imports far more than a worker needs
    package.__path__ = [str(Path(__file__).parents[1])]


def _run(folder: str, function: Callable[..., Any], arguments: bytes) -> bytes:
    with contextlib.suppress(OSError):
        os.chdir(folder)
    try:
        return pickle.dumps((None, function(*pickle.loads(arguments))))
    except Exception as error:
        return _pickled_failure(error)
    finally:
        os.chdir("/")  # an idle worker must not keep a drive from being unmounted


def _pickled_failure(error: Exception) -> bytes:
    try:
        pickle.loads(reply := pickle.dumps((error, None)))
    except Exception:  # not every library's exceptions survive a pickle
        return pickle.dumps((RuntimeError(repr(error)), None))
    return reply


if __name__ == "__main__":
    main()
