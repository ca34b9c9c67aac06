"""The script that a worker runs: `serve.py DEADLINE PATH...`.

If DEADLINE is empty, standard input is a socket. A message, in either direction, is its length in eight bytes and then
a pickle. A request is a folder to work in, an environment, a pickled function and its pickled arguments. One byte
answers that the function is imported, and then a message gives an exception or None, and a result.

Otherwise standard input is a file, with a pickle of a function and the arguments of each call, and nothing is answered.
"""

import contextlib
import os
import pickle
import resource
import signal
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

_LONGEST_TIMER = 1e8


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # if memory runs out, Linux is to end this process and not the user's
        Path("/proc/self/oom_score_adj").write_text("1000")
    deadline, *paths = sys.argv[1:]
    _import_as_parent_does(paths)
    if deadline:
        _finish_alone(float(deadline))
    else:
        _serve()


def _serve() -> None:
    with os.fdopen(0, "rb") as requests, os.fdopen(os.dup(0), "wb") as replies:
        while header := requests.read(8):
            folder, environment, name, arguments = pickle.loads(requests.read(int.from_bytes(header, "little")))
            _adopt(environment)
            function = pickle.loads(name)
            replies.write(b"+")
            replies.flush()
            reply = _run(folder, function, arguments)
            replies.write(len(reply).to_bytes(8, "little") + reply)
            replies.flush()


def _finish_alone(deadline: float) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which ends the process even in native code
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.setitimer(signal.ITIMER_REAL, min(deadline, _LONGEST_TIMER))
    _adopt(dict(os.environb))
    function, calls = pickle.load(sys.stdin.buffer)
    for arguments in calls:
        with contextlib.suppress(Exception):
            function(*arguments)


def _import_as_parent_does(paths: list[str]) -> None:
    standard_library = str(Path(os.__file__).parent)  # first, so that no file of the user's shadows it
    sys.path[:] = dict.fromkeys([standard_library, *paths, *sys.path])
    package = sys.modules["kfuse"] = types.ModuleType("kfuse")  # the real one imports far more than a worker needs
    package.__path__ = [str(Path(__file__).parents[1])]
    vars(package)["_is_worker"] = True


def _adopt(environment: dict[bytes, bytes]) -> None:
    environment[b"OPENBLAS_NUM_THREADS"] = b"1"  # NumPy would start one for each core, which spin beside the program
    for name in os.environb.keys() - environment.keys():
        del os.environb[name]
    os.environb.update({name: value for name, value in environment.items() if os.environb.get(name) != value})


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
