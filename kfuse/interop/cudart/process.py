"""Runs a program in a process of its own, so that its `exit` or its crash does not end the caller."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kfuse.errors import CompileError, DeviceError, Error, LaunchError
from kfuse.frontends import sources
from kfuse.frontends.cuda import saved_headers
from kfuse.report import Report

JOB, OUTCOME = "job", "outcome"
"""The files through which the two processes talk, in a folder that is theirs alone."""
_SPECIAL_IN_QUOTES = frozenset('"$`\\')
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import kfuse.interop.cudart.child as c; c.main()"


class Job(NamedTuple):
    """What the child is to do."""

    source: Path
    name: str
    """What messages and `argv[0]` call the source, which may have been copied."""
    arguments: list[str]
    options: list[str]
    device: str | None
    fuse: bool
    shows_warnings: bool


class Outcome(NamedTuple):
    """What the child leaves behind. It writes one before `main` too, in case the program crashes."""

    log: str = ""
    report: Report | None = None
    error: Error | None = None


@dataclass(frozen=True)
class ProgramRun:
    """What `run_cuda` returns: what became of a whole program. Its fields are public, and its constructor is not."""

    status: int
    """The exit status, or minus the number of the signal that ended it."""
    output: str
    """What it wrote to stdout, kernels included."""
    errors: str
    """What it wrote to stderr."""
    report: Report | None = field(repr=False)
    """What was fused, or None if it ended without `exit` or a return from `main`, as by a signal."""
    log: str = field(repr=False)
    """The compiler's warnings."""


def run_cuda(
    source_or_path: str | os.PathLike[str],
    args: Iterable[str | os.PathLike[str]] = (),
    *,
    device: str | None = None,
    options: Iterable[str] = (),
    fuse: bool = True,
    input: str | bytes = "",
) -> ProgramRun:
    """Compile a CUDA C++ program with a host `main`, run it, and return its status, output and report.

    A string with a brace or a line break is the source, and any other a path. `args` go to `main`, `options` to nvcc,
    and `input` to the program's stdin. `device` is as for `Queue`, and `fuse=False` runs each launch as it is written.
    The program has a process of its own, so its `exit`, `abort` or crash does not end the caller. One that cannot be
    built raises `CompileError`.
    """
    if not isinstance(input, str | bytes):
        raise LaunchError(f"input must be str or bytes, not {type(input).__name__}")
    if not isinstance(device, str | None):
        raise DeviceError(f"device must be a name such as 'cuda', 'cpu' or 'sim', not a {type(device).__name__}")
    arguments, words = _words(args, "args", LaunchError), _words(options, "options", CompileError)
    with private_folder() as folder:
        source, name = _locate(source_or_path, folder)
        source = saved_headers.for_nvcc(source, words, folder / "decoded")
        job = Job(source, name, arguments, words, device, fuse, shows_warnings=False)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with started(job, folder, **pipes) as child:
            output, errors = (each.decode(errors="replace") for each in child.communicate(os.fsencode(input)))
        outcome = outcome_in(folder, errors)
    return ProgramRun(child.returncode, output, errors, outcome.report, outcome.log)


@contextlib.contextmanager
def private_folder() -> Iterator[Path]:
    """Yield a temporary folder whose path is safe between double quotes, which is how nvcc hands it to a shell."""
    usual = os.path.realpath(tempfile.gettempdir())
    parent = usual if _SPECIAL_IN_QUOTES.isdisjoint(usual) else "/tmp"
    with tempfile.TemporaryDirectory(prefix="kfuse-", dir=parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def started(job: Job, folder: Path, **streams: Any) -> Iterator["subprocess.Popen[bytes]"]:
    """Yield the child, which is killed if the block raises."""
    folder.joinpath(JOB).write_bytes(pickle.dumps(job))
    search_path = json.dumps([each for each in sys.path if isinstance(each, str)])
    with subprocess.Popen([sys.executable, "-P", "-c", _START, search_path, folder], **streams) as child:
        try:
            yield child
        except BaseException:
            child.kill()
            raise


def outcome_in(folder: Path, errors: str = "") -> Outcome:
    """Return what the child has left, or raise the error that stopped it."""
    try:
        outcome: Outcome = pickle.loads(folder.joinpath(OUTCOME).read_bytes())
    except FileNotFoundError:
        raise Error(
            f"the process that was to run the program ended before it could start it\n{errors}".strip()
        ) from None
    if outcome.error is not None:
        raise outcome.error
    return outcome


def _locate(given: object, folder: Path) -> tuple[Path, str]:
    """Return the source's file and its name. A string with a brace or a line's end is source text, or else a path."""
    if not isinstance(given, str | os.PathLike):
        raise CompileError(f"the program must be source text or a path, not {type(given).__name__}")
    if isinstance(given, str) and not given.strip():
        raise CompileError("the program is empty: give its source text or its path")
    if isinstance(given, str) and ("{" in given or "\n" in given) and not os.path.isfile(given):  # noqa: PTH113
        folder.joinpath("text").mkdir()
        (file := folder / "text" / "source.cu").write_text(sources.decode(given, "the source"), encoding="utf-8")
        return file, "<source>"
    return Path(given), os.fspath(given)


def _words(given: object, what: str, error: type[Error]) -> list[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise error(f"{what} must be a list of str, not {given!r:.60}")
    words = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise error(f"{what} must be a list of str without zero bytes, and not hold {word!r:.60}")
    return words
