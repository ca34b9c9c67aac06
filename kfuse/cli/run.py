"""Compile a CUDA C++ program with a host main, and run it with its launches fused."""

import argparse
import contextlib
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

from kfuse.cli import options
from kfuse.interop.cudart.process import prepare, private_folder, report_in, started
from kfuse.interop.driver.reporting import save_json
from kfuse.interop.driver.settings import Settings
from kfuse.report import Report
from kfuse.saving import check_destination

_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
"""These reach the program by themselves."""
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class _Stopped(BaseException):
    """A signal came before there was a program to take it. The argument is its number."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] APP.cu [FILE ...] [-- ARGS]"
    parser.add_argument(
        "files", metavar="FILE", nargs="+", help="sources, objects and libraries; what follows -- goes to the program"
    )
    options.add_preprocessor(parser)
    options.add_repeatable(parser, "-L", dest="library_folders", metavar="FOLDER", help="look for libraries here too")
    options.add_repeatable(parser, "-l", dest="libraries", metavar="NAME", help="link with a library")
    options.add_repeatable(
        parser, "--nvcc", dest="nvcc", metavar="OPTION", help="give nvcc an option, as in --nvcc=-O2"
    )
    options.add_device(parser)
    parser.add_argument("--no-fusion", action="store_true", help="run each launch as it is written")
    parser.add_argument("--skip-syncs", action="store_true", help="skip the waits that only timers can notice")
    options.add_reports(parser)


def run(arguments: argparse.Namespace) -> None:
    destinations = [path for path in (arguments.html, arguments.json) if path is not None]
    for path in destinations:
        check_destination(path)
    try:
        with _handling(_PASSED_ON, _stop):
            status, report = _build_and_run(arguments)
    except _Stopped as stopped:
        status, report = -stopped.args[0], None
    if arguments.report or destinations:
        _hand_over(report, arguments)
    if status:
        _end_like(status)


def _build_and_run(arguments: argparse.Namespace) -> tuple[int, Report | None]:
    words = options.for_preprocessor(arguments) + arguments.nvcc
    words += [f"-L{folder}" for folder in arguments.library_folders]
    words += [word for name in arguments.libraries for word in ("-l", name)]
    asked = Settings(arguments.device, fuses=not arguments.no_fusion, skips_syncs=arguments.skip_syncs)
    with private_folder() as folder:
        job = prepare(arguments.files, arguments.rest[1:], words, asked, folder)
        if job.log:
            print(job.log, file=sys.stderr, flush=True)
        with started(job, folder) as child:
            status = _wait(child)
        was_interrupted = -status in _FROM_THE_TERMINAL + _PASSED_ON
        return status, None if was_interrupted else report_in(folder)


def _hand_over(report: Report | None, arguments: argparse.Namespace) -> None:
    if report is None:
        print("kfuse: there is no report, since the program did not exit normally", file=sys.stderr)
        return
    try:
        if arguments.report:
            print(report._with_advice(), file=sys.stderr)
    finally:  # its reader may be gone, as `head` soon is
        if arguments.html is not None:
            report.save_html(arguments.html)
        if arguments.json is not None:
            save_json(report, arguments.json)


def _wait(child: "subprocess.Popen[bytes]") -> int:
    """Return the program's status. Meanwhile, signals are the program's business."""
    with _handling(_FROM_THE_TERMINAL, lambda _: None), _handling(_PASSED_ON, child.send_signal):
        return child.wait()


@contextlib.contextmanager
def _handling(numbers: Iterable[int], handle: Callable[[int], None]) -> Iterator[None]:
    """A signal that is ignored, as under nohup, stays so for the program to inherit."""
    with contextlib.ExitStack() as handlers:
        for number in numbers:
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, lambda got, _: handle(got)))
        yield


def _stop(number: int) -> NoReturn:
    raise _Stopped(number)


def _end_like(status: int) -> NoReturn:
    """End with the program's status, or by its signal."""
    if status < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # this process's core would overwrite the program's
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status > 0 else 128 - status)
