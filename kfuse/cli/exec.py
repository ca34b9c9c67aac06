"""Run any command with its GPU work fused."""

import argparse
import errno
import os
import re
import sys
from pathlib import Path

from kfuse.cli import options
from kfuse.errors import DeviceError, Error
from kfuse.interop.driver import start
from kfuse.interop.driver.settings import Settings
from kfuse.saving import check_destination

_NOT_FOUND, _CANNOT_RUN = 127, 126  # as a shell has them
_OWN_DESCRIPTOR = re.compile(r"/dev/(std(in|out|err)|tty)|/(dev|proc/self)/fd/.*")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGS]"
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    options.add_reports(parser)
    parser.add_argument("--no-fusion", action="store_true", help="only watch, and report what would fuse")
    parser.add_argument("--skip-syncs", action="store_true", help="skip the waits that only timers can notice")
    parser.add_argument("--wait", action="store_true", help="wait for plans, so that every run fuses alike")
    parser.add_argument("--device", metavar="NAME", help="sim or cpu, in place of the machine's GPUs")


def run(arguments: argparse.Namespace) -> None:
    # Once the command has begun, a `--` is its own.
    command = arguments.words + arguments.rest if arguments.words else arguments.rest[1:]
    if not command:
        sys.exit("kfuse: name the command to run, as in: kfuse exec -- ./simulation")
    settings = _settings(arguments)
    try:
        start.execute(command, settings)
    except OSError as error:
        print(f"kfuse: cannot run {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_FOUND if error.errno == errno.ENOENT else _CANNOT_RUN)


def _settings(arguments: argparse.Namespace) -> Settings:
    html, json = (_destination(path) for path in (arguments.html, arguments.json))
    device = _emulated_device(arguments.device or os.environ.get("KFUSE_DEVICE") or "cuda")
    return Settings(
        device,
        fuses=not arguments.no_fusion,
        waits=arguments.wait,
        skips_syncs=arguments.skip_syncs,
        prints_report=arguments.report,
        html=html,
        json=json,
    )


def _emulated_device(name: str) -> str | None:
    if name == "cuda":
        return None
    if name.startswith("cuda:"):
        raise DeviceError(f"the program chooses its own GPU: set CUDA_VISIBLE_DEVICES in place of {name!r}")
    from kfuse.backends.registry import checked_name  # slow, but so is what follows

    return checked_name(name)


def _destination(path: str | None) -> Path | None:
    if path is None:
        return None
    if _OWN_DESCRIPTOR.fullmatch(str(Path(path).absolute())):
        raise Error(f"cannot save the report to {path!r}: another process writes it, so name a file or a FIFO")
    check_destination(path)
    return Path(path).absolute()
