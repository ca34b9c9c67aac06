"""How the program's calls reach Python.

A method with the name of one of the driver's functions answers it, and fails by raising `Failure`. A parameter is a
pointer or a size unless its annotation says more. A method may leave out the last parameters, so a call that only adds
flags or options is a second name.
"""

import contextlib
import itertools
from typing import Annotated, ClassVar, Self

from cuda.bindings.driver import CUresult as Status

__all__ = ["Failure", "Int", "Resource", "Status", "Unsigned", "require"]

Int = Annotated[int, "32 bits, with a sign"]
Unsigned = Annotated[int, "32 bits"]


class Failure(Exception):
    """A call returns an error code to the program."""

    def __init__(self, status: int = Status.CUDA_ERROR_INVALID_VALUE) -> None:
        self.status = int(status)


def require(condition: object, otherwise: int = Status.CUDA_ERROR_INVALID_VALUE) -> None:
    if not condition:
        raise Failure(otherwise)


class Resource:
    """What the program knows by a handle. It ends when any of its owners does."""

    if_unknown: ClassVar[int] = Status.CUDA_ERROR_INVALID_HANDLE
    _live: ClassVar[dict[int, "Resource"]] = {}
    _handles: ClassVar = itertools.count(1 << 40, 16)  # like addresses, they do not fit 32 bits

    def __init__(self, *owners: "Resource") -> None:
        self.handle = next(self._handles)
        self.at_release = contextlib.ExitStack()
        self._owned: dict[int, Resource] = {}
        for table in (self._live, *(owner._owned for owner in owners)):
            table[self.handle] = self
            self.at_release.callback(table.pop, self.handle)

    @classmethod
    def find(cls, handle: int) -> Self | None:
        return found if isinstance(found := cls._live.get(handle), cls) else None

    @classmethod
    def of(cls, handle: int) -> Self:
        if (found := cls.find(handle)) is None:
            raise Failure(cls.if_unknown)
        return found

    def clear(self) -> None:
        """Release all that it owns."""
        for each in list(self._owned.values()):
            each.release()

    def release(self) -> None:
        self.clear()
        self.at_release.close()
