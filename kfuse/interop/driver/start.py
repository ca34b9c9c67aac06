"""Turns this process into a command that has the forwarder in the driver's place.

Everything here delays the command, so the heavy imports are the daemons'.
"""

import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from kfuse.errors import DeviceError
from kfuse.interop.driver import daemon
from kfuse.interop.driver.attaching import FORWARDER, find_driver
from kfuse.interop.driver.settings import Flag, Settings
from kfuse.settings import is_on

_INTEROP = Path(__file__).absolute().parents[1]
EMULATOR = _INTEROP / "emulator/client/libemulator.so"
RUNTIME = _INTEROP / "cudart/runtime/libruntime.so"
_SITE = _INTEROP / "guests/site"


def execute(command: Sequence[str], settings: Settings, program: str | None = None) -> NoReturn:
    """`program` is the file to run, if the first word does not name it. Raise `OSError` if it cannot start."""
    environment, command_id = _environment_as_given(), os.getpid()
    settings = settings._replace(has_terminal=os.isatty(2))
    if not settings.fuses or is_on("KFUSE_DISABLE"):
        settings = settings._replace(fuses=False, waits=False, skips_syncs=False)
    elif is_on("KFUSE_VERIFY"):  # a plan that is checked would lose every trial
        settings = settings._replace(verifies=True, waits=True)
    if settings.device is not None:
        environment["KFUSE_EMULATOR"] = daemon.start(lambda: _emulator(settings))
    if driver := str(EMULATOR) if settings.device else find_driver():
        libraries = [FORWARDER, RUNTIME] if settings.device else [FORWARDER]
        environment |= _preloading(libraries, environment) | {"KFUSE_DRIVER": driver}
        environment["PYTHONPATH"] = ":".join(filter(None, [str(_SITE), environment.get("PYTHONPATH")]))
        socket_name = daemon.start(lambda: _sessions(settings, command_id))
        environment["KFUSE_FORWARDER"] = f"{_flags(settings)}:{command_id}:{socket_name}"
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(program or command[0], list(command), environment)


def _sessions(settings: Settings, command_id: int) -> daemon.Serve:
    from kfuse.interop.driver.reception import server

    return server(settings, command_id)


def _emulator(settings: Settings) -> daemon.Serve:
    from kfuse.interop.emulator.server import server

    return server(settings)


def _flags(settings: Settings) -> int:
    flags = {
        Flag.FUSES: settings.fuses,
        Flag.WAITS: settings.waits,
        Flag.SKIPS_SYNCS: settings.skips_syncs,
        Flag.REPORTS: settings.reports,
        Flag.DEFERS_ALL: settings.defers_all,
        Flag.LOGS: is_on("KFUSE_LOG"),
    }
    return sum(flag for flag, is_set in flags.items() if is_set)


def _preloading(libraries: Sequence[Path], environment: dict[str, str]) -> dict[str, str]:
    """The loader cuts LD_PRELOAD at spaces too, so a library in a folder that has one goes by its name alone."""

    def added(name: str, words: Sequence[object]) -> dict[str, str]:
        return {name: ":".join(filter(None, [environment.get(name), *map(str, words)]))} if words else {}

    if missing := [each for each in libraries if not each.exists()]:
        raise DeviceError(f"{missing[0]} has not been built: install kfuse with pip, which compiles it")
    if {":", ";"} & set(str(_INTEROP)):
        raise DeviceError(f"the loader cannot take a path with a colon or a semicolon: move kfuse out of {_INTEROP}")
    folders = [each.parent for each in libraries if " " in str(each)]
    names = [each.name if folders else each for each in libraries]
    tolerant = added("ASAN_OPTIONS", ["verify_asan_link_order=0"])  # or a sanitized program would refuse to start
    return added("LD_PRELOAD", names) | added("LD_LIBRARY_PATH", folders) | tolerant


def _environment_as_given() -> dict[str, str]:
    """In the C locale, Python sets LC_CTYPE for itself."""
    environment = dict(os.environ)
    if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
        environment.pop("LC_CTYPE", None)
    return environment
