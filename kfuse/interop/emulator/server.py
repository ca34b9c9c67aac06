"""The process that is one program's driver: it takes each call to the method of that name."""

import contextlib
import ctypes
import functools
import inspect
import os
import pickle
import re
import select
import signal
import socket
import threading
import traceback
from collections.abc import Callable
from typing import Any

from kfuse.backends.registry import find_device
from kfuse.errors import CompileError, Error, LocalMemoryError
from kfuse.interop.driver import daemon
from kfuse.interop.driver.settings import Settings
from kfuse.interop.emulator import error_texts
from kfuse.interop.emulator.abi import Failure, Int, Status, Unsigned, require
from kfuse.interop.emulator.captures import Captures
from kfuse.interop.emulator.code import Function
from kfuse.interop.emulator.contexts import Contexts
from kfuse.interop.emulator.copies import Copies
from kfuse.interop.emulator.devices import Devices, Ordinal
from kfuse.interop.emulator.engine import Engine
from kfuse.interop.emulator.graphs import Graphs
from kfuse.interop.emulator.host import STDERR, Host
from kfuse.interop.emulator.kernels import Kernels
from kfuse.interop.emulator.link import Link, Order, Request
from kfuse.interop.emulator.memory import Memory
from kfuse.interop.emulator.modules import Modules
from kfuse.interop.emulator.pools import Pools
from kfuse.interop.emulator.streams import Stream, Streams

_BEFORE_INIT = ("cuInit", "cuGetErrorName", "cuGetErrorString")
_CALL = re.compile("cu[A-Z]")
_EXIT, _ERROR_TEXTS = "kfuse_exit", "kfuse_error_texts"

Decoder = Callable[[int], object]


def server(settings: Settings) -> daemon.Serve:
    return functools.partial(_serve, settings)


class Driver:
    """All the parts that answer calls."""

    def __init__(self, settings: Settings, host: Host, process: int) -> None:
        self._engine = engine = Engine(find_device(settings.device), host)
        self._devices = devices = Devices(engine)
        contexts = Contexts(engine, devices)
        streams, memory = Streams(engine, contexts), Memory(engine, devices, contexts)
        copies, kernels = Copies(engine, memory, streams), Kernels(engine, devices, streams)
        modules = Modules(engine, devices, contexts, memory, settings.sources, process)
        graphs, captures, pools = Graphs(host, streams, copies, modules, kernels), Captures(host), Pools(host, memory)
        parts = devices, contexts, streams, memory, copies, kernels, modules, graphs, captures, pools
        self._methods = {name: getattr(part, name) for part in parts for name in dir(part) if _CALL.match(name)}
        self._decoders: dict[Any, Decoder] = {
            int: int,
            Int: lambda word: ctypes.c_int32(word).value,
            Unsigned: lambda word: word % 2**32,
            Ordinal: devices.ordinal,
            Stream: streams.named,
            Function: modules.function,
        }
        self._signature_of = functools.cache(self._signature)
        self._is_exiting, self._process, self._outcome = False, process, settings.pickle

    def answer(self, request: Request) -> int:
        self._is_exiting |= request.name == _EXIT
        try:
            if request.name != _EXIT:
                require(self._devices.is_initialized or request.name in _BEFORE_INIT, Status.CUDA_ERROR_NOT_INITIALIZED)
                words = zip(self._signature_of(request.name), request.arguments, strict=False)
                self._methods[request.name](*(decode(word) for decode, word in words))
            if self._is_exiting:  # a later destructor may launch, and there will be no other chance
                self._engine.report()
        except Failure as failure:
            return failure.status
        except CompileError as error:
            if self._outcome:  # as `run_cuda` promises
                self._outcome.write_bytes(pickle.dumps(error))
                os.kill(self._process, signal.SIGKILL)
            self._engine.complain(str(error))
            return int(Status.CUDA_ERROR_INVALID_PTX)
        except LocalMemoryError as error:
            self._engine.complain(str(error))
            return int(Status.CUDA_ERROR_INVALID_VALUE)
        except Exception as error:
            self._engine.complain(_describe(error))
            return int(Status.CUDA_ERROR_UNKNOWN)
        return 0

    def _signature(self, name: str) -> list[Decoder]:
        kinds = (each.annotation for each in inspect.signature(self._methods[name]).parameters.values())
        return [self._decoders.get(kind) or kind.of for kind in kinds]


def _serve(settings: Settings, connection: socket.socket, process: int) -> None:
    threading.Thread(target=_end_with, args=(connection,), daemon=True).start()
    with contextlib.suppress(ConnectionError):
        link = Link(connection)
        request = link.receive()
        host = Host(link)
        try:
            answer = Driver(settings, host, process).answer
        except Exception as error:
            host.print(f"kfuse: {_describe(error)}\n", STDERR)
            answer = _refuse
        while True:
            status = _give_error_texts(host, request) if request.name == _ERROR_TEXTS else answer(request)
            link.order(Order.RETURN, status)
            request = link.receive()


def _give_error_texts(host: Host, request: Request) -> int:
    """A program that gets no device needs them too."""
    try:
        host.store(request.arguments[0], host.constant(error_texts.table()))
    except Failure as failure:
        return failure.status
    return 0


def _refuse(request: Request) -> int:
    return int(Status.CUDA_ERROR_NO_DEVICE)


def _describe(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    return "the emulated driver has failed:\n" + "".join(traceback.format_exception(error)).rstrip()


def _end_with(connection: socket.socket) -> None:
    """The program may be killed while a kernel runs on for ever. The workers end when this process does."""
    poll = select.poll()
    poll.register(connection, select.POLLRDHUP)
    poll.poll()
    os._exit(0)
