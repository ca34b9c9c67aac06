"""Runs a program in a process of its own, so that its `exit` or its crash does not end the caller."""

import contextlib
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from kfuse.errors import CompileError, DeviceError, Error, LaunchError
from kfuse.interop.cudart.build import Build
from kfuse.interop.cudart.inputs import inputs_of
from kfuse.interop.cudart.target import find_target
from kfuse.interop.driver.settings import Settings
from kfuse.report import Report

JOB, FAILURE, REPORT = "job", "failure", "report"
"""The files through which the processes talk, in a folder that is theirs alone."""
_SPECIAL_IN_QUOTES = frozenset('"$`\\')
_START = "import json, sys; sys.path[:] = json.loads(sys.argv[1]); import kfuse.interop.cudart.starter as s; s.main()"


class Job(NamedTuple):
    """A program that has been built, and how to run it."""

    executable: Path
    command: list[str]
    """Its `argv`, which starts with the name of its first file."""
    settings: Settings
    environment: dict[str, str]
    """What it gets on top of this process's."""
    log: str
    """The compiler's warnings."""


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
    source_or_path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    args: Iterable[str | os.PathLike[str]] = (),
    *,
    device: str | None = None,
    options: Iterable[str] = (),
    fuse: bool = True,
    input: str | bytes = "",
) -> ProgramRun:
    """Compile a CUDA C++ program with a host `main`, run it, and return its status, output and report.

    A string with a brace or a line break is the source, and any other a path. A list holds the paths of sources,
    objects and libraries. `args` go to `main`, `options` to nvcc, and `input` to the program's stdin. `device` is as
    for `Queue`, and `fuse=False` runs each launch as it is written. The program has a process of its own, so its
    `exit`, `abort` or crash does not end the caller. One that cannot be built raises `CompileError`.
    """
    if not isinstance(input, str | bytes):
        raise LaunchError(f"input must be str or bytes, not {type(input).__name__}")
    if not isinstance(device, str | None):
        raise DeviceError(f"device must be a name such as 'cuda', 'cpu' or 'sim', not a {type(device).__name__}")
    arguments, words = _words(args, "args", LaunchError), _words(options, "options", CompileError)
    with private_folder() as folder:
        job = prepare(source_or_path, arguments, words, Settings(device, bool(fuse)), folder)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with started(job, folder, **pipes) as child:
            output, errors = (each.decode(errors="replace") for each in child.communicate(os.fsencode(input)))
        return ProgramRun(child.returncode, output, errors, report_in(folder, errors), job.log)


def prepare(program: object, arguments: list[str], options: list[str], asked: Settings, folder: Path) -> Job:
    """Build a program. The device that is `asked` for may have any name that `Queue` takes, or none."""
    inputs, target = inputs_of(program, options, folder), find_target(asked.device)
    executable, log = Build(options, target, folder).executable(inputs)
    sources = tuple(each.path for each in inputs if each.language == "cu")
    settings = asked._replace(device=target.emulated, waits=True, defers_all=True, sources=sources)
    environment = {"CUDA_VISIBLE_DEVICES": target.only_gpu} if target.only_gpu else {}
    return Job(executable, [inputs[0].name, *arguments], settings._replace(pickle=folder / REPORT), environment, log)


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
    command = [sys.executable, "-P", "-c", _START, search_path, str(os.getpid()), str(folder)]
    with subprocess.Popen(command, env=os.environ | job.environment, **streams) as child:
        try:
            yield child
        except BaseException:
            child.kill()
            raise


def report_in(folder: Path, errors: str = "") -> Report | None:
    """Return the report that the program has left, if any, or raise what kept it from running."""
    if folder.joinpath(JOB).exists():
        raise Error(f"the process that was to run the program ended before it could start it\n{errors}".strip())
    if (failure := folder / FAILURE).exists():
        raise Error(os.fsdecode(failure.read_bytes()))
    file = folder / REPORT
    outcome: Report | Error | None = pickle.loads(file.read_bytes()) if file.exists() else None
    if isinstance(outcome, Error):
        raise outcome
    return outcome


def _words(given: object, what: str, error: type[Error]) -> list[str]:
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise error(f"{what} must be a list of str, not {given!r:.60}")
    words = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in given]
    for word in words:
        if not isinstance(word, str) or "\0" in word:
            raise error(f"{what} must be a list of str without zero bytes, and not hold {word!r:.60}")
    return words
