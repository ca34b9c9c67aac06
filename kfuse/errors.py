"""The errors that kfuse raises."""


class Error(Exception):
    """The base of every kfuse error."""


class CompileError(Error):
    """A program cannot be compiled. `log` is the compiler's output; `file` and `line` say where, if it told."""

    def __init__(self, message: str, *, log: str = "", file: str | None = None, line: int | None = None) -> None:
        super().__init__(message)
        self.log = log
        self.file = file
        self.line = line


class LaunchError(Error):
    """A command was given something that it cannot take. Nothing was recorded, and the queue stays usable."""


class DeviceError(Error):
    """A device is missing, or failed."""


class LocalMemoryError(DeviceError):
    """The local memory of a kernel does not fit on the device. Other launches still run."""


class VerificationError(Error):
    """With `KFUSE_VERIFY`, a fused kernel gave other results than its members. Everything has run, fused."""


class UnknownKernelError(LaunchError, KeyError):
    """A program has no kernel of this name."""

    def __str__(self) -> str:  # KeyError would print the message's repr
        return str(self.args[0])


class UnsupportedError(Error, TypeError):
    """An object was asked for what it cannot do, such as arithmetic on an array."""


class ViewError(Error, IndexError, ValueError):
    """An index, a shape or a type does not give a view of an array."""


class ReplayWarning(UserWarning):
    """A graph is replayed many times, and each does what the first did."""


class InternalErrorWarning(RuntimeWarning):
    """kfuse failed to fuse some launches through a fault of its own, and ran them unfused."""
