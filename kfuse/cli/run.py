"""Compile a CUDA C++ program with a host main, and run it with its launches fused."""

import argparse
import contextlib
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from kfuse.cli import options
from kfuse.frontends.cuda import saved_headers
from kfuse.interop.cudart.process import Job, outcome_in, private_folder, started
from kfuse.report import Report
from kfuse.saving import check_destination

_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
"""These reach the program by themselves."""
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] APP.cu [-- ARGS]"
    parser.add_argument("file", metavar="APP.cu", help="the program; what follows -- are its arguments")
    options.add_preprocessor(parser)
    options.add_repeatable(
        parser, "--nvcc", dest="nvcc", metavar="OPTION", help="give nvcc an option, as in --nvcc=-O2"
    )
    options.add_device(parser)
    parser.add_argument("--no-fusion", action="store_true", help="run each launch as it is written")
    parser.add_argument("--report", action="store_true", help="print what was fused to stderr, at the end")
    parser.add_argument("--html", metavar="PATH", help="save what was fused as a page, at the end")


def run(arguments: argparse.Namespace) -> None:
    if arguments.html is not None:
        check_destination(arguments.html)
    file, fuse = arguments.file, not arguments.no_fusion
    nvcc_options = options.for_preprocessor(arguments) + arguments.nvcc
    with private_folder() as folder:
        source = saved_headers.for_nvcc(Path(file), nvcc_options, folder / "decoded")
        job = Job(source, file, arguments.passed_on, nvcc_options, arguments.device, fuse, shows_warnings=True)
        with started(job, folder) as child:
            status = _wait(child)
        was_interrupted = -status in _FROM_THE_TERMINAL + _PASSED_ON
        report = None if was_interrupted else outcome_in(folder).report
    if arguments.report or arguments.html is not None:
        _hand_over(report, arguments)
    if status:
        _end_like(status)


def _hand_over(report: Report | None, arguments: argparse.Namespace) -> None:
    if report is None:
        print("kfuse: there is no report, since the program did not exit normally", file=sys.stderr)
        return
    if arguments.report:
        print(report, file=sys.stderr)
    if arguments.html is not None:
        report.save_html(arguments.html)


def _wait(child: "subprocess.Popen[bytes]") -> int:
    """Return the program's status. Meanwhile, signals are the program's business."""
    with contextlib.ExitStack() as handlers:
        for number in _FROM_THE_TERMINAL:
            handlers.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
        for number in _PASSED_ON:
            handlers.callback(signal.signal, number, signal.signal(number, lambda got, _: child.send_signal(got)))
        return child.wait()


def _end_like(status: int) -> NoReturn:
    """End with the program's status, or by its signal."""
    if status < 0:
        sys.stderr.flush()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # this process's core would overwrite the program's
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status > 0 else 128 - status)
