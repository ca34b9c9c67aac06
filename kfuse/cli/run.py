"""Compile a CUDA C++ program with a host main, and run it with its launches fused."""

import argparse
import contextlib
import resource
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from kfuse.frontends import saved_headers
from kfuse.interop.runtime.process import Job, outcome_in, private_folder, started
from kfuse.scheduler.report import Report, check_destination

_FROM_THE_TERMINAL = (signal.SIGINT, signal.SIGQUIT)
"""These reach the program by themselves."""
_PASSED_ON = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] APP.cu [-- ARGS]"
    parser.add_argument("file", metavar="APP.cu", help="the program; what follows -- are its arguments")
    for flag, name, metavar, text in (
        ("-I", "folders", "FOLDER", "look for headers here too"),
        ("-D", "macros", "NAME[=VALUE]", "define a macro"),
        ("--nvcc", "options", "OPTION", "give nvcc an option, as in --nvcc=-O2"),
    ):
        parser.add_argument(flag, dest=name, metavar=metavar, help=text, action="append", default=[])
    parser.add_argument("--device", metavar="NAME", help="cuda, cpu or sim; by default the GPU if there is one")
    parser.add_argument("--no-fusion", action="store_true", help="run each launch as it is written")
    parser.add_argument("--report", action="store_true", help="print what was fused to stderr, at the end")
    parser.add_argument("--html", metavar="PATH", help="save what was fused as a page, at the end")


def run(arguments: argparse.Namespace) -> None:
    if arguments.html is not None:
        check_destination(arguments.html)
    options = [*(f"-I{each}" for each in arguments.folders), *(f"-D{each}" for each in arguments.macros)]
    file, options, fuse = arguments.file, options + arguments.options, not arguments.no_fusion
    with private_folder() as folder:
        source = saved_headers.for_nvcc(Path(file), options, folder / "decoded")
        job = Job(source, file, arguments.passed_on, options, arguments.device, fuse, shows_warnings=True)
        with started(job, folder) as child:
            status = _wait(child)
        report = None if -status in _FROM_THE_TERMINAL + _PASSED_ON else outcome_in(folder).report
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
