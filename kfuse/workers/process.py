"""One worker, as its parent sees it. `serve.py` describes the messages."""

import fcntl
import math
import mmap
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from kfuse.errors import CompileError

_SCRIPT = Path(__file__).absolute().with_name("serve.py")
_KEPT_OUTPUT = 16_384
_CHUNK = 1 << 18
_LONGEST_WAIT = 3600.0  # `poll` and locks refuse a timeout of years
_HEADER = 1 + 8  # the byte that says that the call has begun, and the length of the reply
_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

Outcome = tuple[Exception | None, Any]


class WorkerDiedError(CompileError):
    """A worker ended in the middle of a call. `log` holds its last words."""

    status = 0
    """Its exit status, or the negated number of the signal that ended it."""
    had_begun = True
    """If not, the call is not to blame."""


class WorkerKilledError(WorkerDiedError):
    """Something outside ended the worker. That says nothing of the code, so nobody may remember it as a verdict."""


class WorkerOverranError(WorkerKilledError):
    """A call was not done at its deadline, so its worker was killed."""

    status = -signal.SIGKILL


class Deadline:
    """The moment at which a call is given up, if there is one."""

    def __init__(self, seconds: float | None = None) -> None:
        self._seconds = math.inf if seconds is None else seconds
        self._moment = time.monotonic() + self._seconds

    def timeout(self) -> float:
        """Return how many seconds to wait before the next `check`."""
        return min(max(self._moment - time.monotonic(), 0), _LONGEST_WAIT)

    def check(self) -> None:
        if not self.timeout():
            raise WorkerOverranError(f"the compiler's process was ended at its deadline of {self._seconds:g} s")


def in_worker() -> bool:
    """Whether this process is a worker."""
    return hasattr(sys.modules.get("kfuse"), "_is_worker")


def command(deadline: str = "") -> list[str]:
    """Return the command line of a worker. Raise OSError if there is none."""
    if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
        raise OSError(f"sys.executable is {sys.executable!r}, which is not a Python interpreter")
    paths = [path for path in sys.path if isinstance(path, str) and Path(path).is_absolute()]
    return [sys.executable, "-P", str(_SCRIPT), deadline, *paths]


class Worker:
    """A process that runs one function at a time, for one thread at a time."""

    def __init__(self) -> None:
        """Start the process, without waiting for it. Raise OSError if that cannot be done."""
        with ExitStack() as ours, ExitStack() as theirs:
            self._socket, their_socket = socket.socketpair()  # unlike a pipe, it can be written without risking SIGPIPE
            ours.enter_context(self._socket).setblocking(False)
            theirs.enter_context(their_socket).setblocking(True)  # whatever the application's default timeout
            reading, writing = os.pipe()
            theirs.callback(os.close, reading)
            self._lifeline = ours.enter_context(os.fdopen(writing, "wb", 0))
            lifeline = fcntl.fcntl(reading, fcntl.F_DUPFD_CLOEXEC, 3)  # a daemon's lower numbers may be free
            theirs.callback(os.close, lifeline)
            self._process = subprocess.Popen(
                command(),
                bufsize=0,
                stdin=their_socket.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[lifeline],
                start_new_session=True,  # Ctrl-C is for the parent to deal with
            )
            _kill_on_close(lifeline, self._process.pid)
            ours.pop_all()
        assert self._process.stdout is not None
        self._output, self._last_words = self._process.stdout, b""
        os.set_blocking(self._output.fileno(), False)
        self.calls = 0
        """How many functions it has run, which tells how much it has loaded and remembers."""

    def run(self, function: Callable[..., Any], arguments: tuple[Any, ...], deadline: Deadline) -> Outcome:
        """Return what the function raised, and what it returned. After an exception, the worker is of no more use."""
        request = pickle.dumps((_current_folder(), _environment(), pickle.dumps(function), pickle.dumps(arguments)))
        reply = self._exchange(len(request).to_bytes(8, "little") + request, deadline)
        self.calls += 1
        outcome: Outcome = pickle.loads(reply)
        return outcome

    def resident_bytes(self) -> int:
        with suppress(OSError):  # it may have just ended
            return int(Path(f"/proc/{self._process.pid}/statm").read_bytes().split()[1]) * mmap.PAGESIZE
        return 0

    def kill(self) -> None:
        """End the process. Another thread may call this, to interrupt the one that waits in `run`."""
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self.disown()

    def disown(self) -> None:
        """Let go of the process without ending it, as a forked child must."""
        self._socket.close()
        self._output.close()
        self._lifeline.close()
        self._process.returncode = self._process.returncode or 0  # or Popen would warn, and try to reap it

    def _exchange(self, request: bytes, deadline: Deadline) -> bytearray:
        """Send and receive, and meanwhile read the worker's output, or a talkative one would block."""
        unsent, reply, self._last_words = memoryview(request), bytearray(), b""
        events = select.poll()
        events.register(self._output, select.POLLIN)
        while len(reply) < _HEADER + int.from_bytes(reply[1:_HEADER], "little"):
            events.register(self._socket, select.POLLOUT if unsent else select.POLLIN)
            if self._socket.fileno() not in dict(events.poll(1000 * deadline.timeout())):
                deadline.check()
            self._read_output()
            try:
                if unsent:
                    unsent = unsent[self._socket.send(unsent, socket.MSG_NOSIGNAL) :]
                elif received := self._socket.recv(_CHUNK):
                    reply += received
                else:
                    raise ConnectionResetError
            except BlockingIOError:
                continue
            except ConnectionError:
                raise self._death(had_begun=bool(reply)) from None
        return reply[_HEADER:]

    def _read_output(self) -> None:
        while text := self._output.read(_CHUNK):
            self._last_words = (self._last_words + text)[-_KEPT_OUTPUT:]

    def _death(self, had_begun: bool) -> WorkerDiedError:
        status = self._process.wait()
        self._read_output()
        log = self._last_words.decode(errors="replace").strip()
        how = f"was ended by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        advice = "; it may have run out of memory" if status == -signal.SIGKILL else ""
        kind = WorkerKilledError if -status in _FROM_OUTSIDE else WorkerDiedError
        error = kind(f"the compiler's process {how}{advice}" + (f":\n{log}" if log else ""), log=log)
        error.status, error.had_begun = status, had_begun
        return error


def _kill_on_close(pipe: int, pid: int) -> None:
    """Have Linux kill a process when the pipe's other end closes, which it does however this process ends.

    A thread of the worker could not do that while isl holds the GIL, and `PR_SET_PDEATHSIG` follows a single thread.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, pid)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _environment() -> dict[bytes, bytes]:
    while True:
        with suppress(KeyError):  # another thread removed a variable meanwhile
            return dict(os.environb)


def _current_folder() -> str:
    with suppress(OSError):  # it may have been deleted
        return str(Path.cwd())
    return "/"
