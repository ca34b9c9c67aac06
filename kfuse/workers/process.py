"""One worker, as its parent sees it. `serve.py` describes the messages."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kfuse.errors import CompileError

_SCRIPT = Path(__file__).absolute().with_name("serve.py")
_KEPT_OUTPUT = 16_384
_CHUNK = 1 << 18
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


class Worker:
    """A process that runs one function at a time, for one thread at a time."""

    def __init__(self) -> None:
        """Start the process, without waiting for it. Raise OSError if that cannot be done."""
        if getattr(sys, "frozen", False) or "python" not in Path(sys.executable or "").name.lower():
            raise OSError(f"sys.executable is {sys.executable!r}, which is not a Python interpreter")
        paths = [path for path in sys.path if isinstance(path, str) and Path(path).is_absolute()]
        self._socket, theirs = socket.socketpair()  # unlike a pipe, it can be written without risking SIGPIPE
        with theirs:
            theirs.setblocking(True)  # whatever the application's default timeout
            self._socket.setblocking(False)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", str(_SCRIPT), *paths],
                    bufsize=0,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    start_new_session=True,  # Ctrl-C is for the parent to deal with
                )
            except BaseException:
                self._socket.close()
                raise
        assert self._process.stdout is not None
        self._output, self._last_words = self._process.stdout, b""
        os.set_blocking(self._output.fileno(), False)
        self.modules: set[str] = set()
        """Those whose functions it has run, and whose libraries it has therefore loaded."""

    def run(self, function: Callable[..., Any], *arguments: Any) -> Outcome:
        """Return what the function raised, and what it returned. After an exception, the worker is of no more use."""
        request = pickle.dumps((_current_folder(), function, pickle.dumps(arguments)))
        reply = self._exchange(len(request).to_bytes(8, "little") + request)
        self.modules.add(function.__module__)
        outcome: Outcome = pickle.loads(reply)
        return outcome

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
        self._process.returncode = self._process.returncode or 0  # or Popen would warn, and try to reap it

    def _exchange(self, request: bytes) -> bytearray:
        """Send and receive, and meanwhile read the worker's output, or a talkative one would block."""
        unsent, reply, self._last_words = memoryview(request), bytearray(), b""
        events = select.poll()
        events.register(self._output, select.POLLIN)
        while len(reply) < _HEADER + int.from_bytes(reply[1:_HEADER], "little"):
            events.register(self._socket, select.POLLOUT if unsent else select.POLLIN)
            events.poll()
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


def _current_folder() -> str:
    with suppress(OSError):  # it may have been deleted
        return str(Path.cwd())
    return "/"
