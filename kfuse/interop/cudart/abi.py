"""How the program's calls reach Python, and how answers get back.

A method whose name starts with `cuda` is that call of the runtime; one that starts with `kfuse_` serves `shim.cpp`.
A parameter is a pointer or a size unless it is annotated `Int`. A method fails by raising `Failure`. It may leave out
the last parameters, as C's calling conventions allow, so a call that only adds a stream or flags is a second name.
"""

import ctypes
import inspect
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from importlib import resources
from typing import Annotated, Any, NoReturn

from cuda.bindings.runtime import cudaError_t as Status

from kfuse.errors import CompileError, DeviceError

__all__ = ["Failure", "Int", "Status", "Table", "calls_of", "require", "shim_source", "store"]

Int = Annotated[int, "32 bits"]
Calls = Mapping[str, Callable[..., None]]

_ANSWERED_AFTER_A_FAULT = ("kfuse_error_", "kfuse_register_", "kfuse_find_", "kfuse_finish")


class Failure(Exception):
    """A call returns an error code to the program."""

    def __init__(self, status: int) -> None:
        self.status = int(status)


def require(condition: object, otherwise: int = Status.cudaErrorInvalidValue) -> None:
    """Make the call return an error code unless a condition holds."""
    if not condition:
        raise Failure(otherwise)


def store(address: int, value: float, of: Any = ctypes.c_uint64) -> None:
    """Answer through one of the program's pointers."""
    require(address)
    of.from_address(address).value = value


def calls_of(parts: Iterable[object]) -> Calls:
    """Return the methods of some objects that answer the program's calls, by name."""
    return {name: getattr(part, name) for part in parts for name in dir(part) if name.startswith(("cuda", "kfuse_"))}


def shim_source(calls: Calls) -> str:
    """Return the C++ that defines the runtime's functions."""
    numbers = ", ".join(name if name.startswith("kfuse_") else f"to_{name}" for name in calls)
    lines = [f"enum kfuse_call_number {{ {numbers} }};", resources.files(__package__).joinpath("shim.cpp").read_text()]
    for name, method in calls.items():
        if name.startswith("cuda"):
            types = ["int" if of is ctypes.c_int else "uint64_t" for of in _parameter_types(method)]
            parameters = ", ".join(f"{of} a{k}" for k, of in enumerate(types))
            arguments = "".join(f", a{k}" for k in range(len(types)))
            lines.append(f'extern "C" int {name}({parameters}) {{ return call(to_{name}{arguments}); }}')
    return "\n".join(lines) + "\n"


def _parameter_types(method: Callable[..., None]) -> list[Any]:
    parameters = inspect.signature(method, eval_str=True).parameters.values()
    return [ctypes.c_int if each.annotation == Int else ctypes.c_uint64 for each in parameters]


class Table:
    """What the shim calls through: the code of the fault, if there has been one, and then each call's address.

    Calls run one at a time. `on_fault` gives a fault's code, which all later calls return. ctypes would swallow any
    other exception, so it goes to `on_error`.
    """

    def __init__(
        self, calls: Calls, on_fault: Callable[[DeviceError], int], on_error: Callable[[BaseException], NoReturn]
    ) -> None:
        self._on_fault, self._on_error, self._lock = on_fault, on_error, threading.RLock()
        self._words = (ctypes.c_int64 * (1 + len(calls)))()
        self._callbacks = [self._callback(name, method) for name, method in calls.items()]
        self._words[1:] = [ctypes.cast(each, ctypes.c_void_p).value or 0 for each in self._callbacks]

    def load(self, library: os.PathLike[str]) -> ctypes.CDLL:
        """Load the program, which runs its static constructors."""
        os.putenv("KFUSE_RUNTIME_TABLE", str(ctypes.addressof(self._words)))
        try:
            return ctypes.CDLL(os.fspath(library))
        except OSError as error:
            raise CompileError(f"the program cannot be loaded (TMPDIR must allow code to run): {error}") from None

    def _callback(self, name: str, method: Callable[..., None]) -> Any:
        """Return a method as a C function that returns a status."""
        words, lock, heeds_faults = self._words, self._lock, not name.startswith(_ANSWERED_AFTER_A_FAULT)

        def answer(*arguments: int) -> int:
            with lock:
                try:
                    if heeds_faults and words[0]:
                        return int(words[0])
                    method(*arguments)
                except Failure as failure:
                    return failure.status
                except DeviceError as fault:
                    words[0] = self._on_fault(fault)
                    return int(words[0])
                except BaseException as error:
                    self._on_error(error)
                return 0

        return ctypes.CFUNCTYPE(ctypes.c_int, *_parameter_types(method))(answer)
