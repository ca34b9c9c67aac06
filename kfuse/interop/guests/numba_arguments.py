"""The arguments of a Numba kernel as Numba passes them, for the kinds that nearly all launches have."""

import functools
import math
import sys
import threading
from collections.abc import Callable
from typing import Any

_LEGACY_STREAM = 1
_LARGEST_TABLE = 1 << 16
_ADDRESS = 4  # an array is two zeros, its size, its item size, its address, its shape and its strides
_NUMBERS = {bool: "?", int: "q", float: "d"}
_NUMPY_NUMBERS = "?bBhHiIlLqQfd"


class UnusualError(Exception):
    """Numba must make this launch."""


class Arguments:
    """The values of one launch on a stream. `add` returns an argument's *form*, which decides its type."""

    def __init__(self, stream: int) -> None:
        self.values: list[Any] = []
        self.codes = ""
        """Of the values, as `struct` has them."""
        self.tables: list[tuple[int, Any]] = []
        """The host arrays, each with the place of its address among the values."""
        self._copies: list[Any] = []
        self.only_numba = True
        """Whether no device array is another library's."""
        self.stream = stream or _LEGACY_STREAM

    def add(self, argument: Any) -> object:
        return _reader_of(type(argument))(self, argument)  # type: ignore[arg-type]

    def upload_tables(self, kernel: Any) -> None:
        """Put the address of a copy on the device in the place of each host array's.

        A copy is kept for one kernel, since a reset of the context ends both. No two arguments or threads share one,
        since the kernel may turn out to write it.
        """
        for index, table in self.tables:
            user = kernel, index, threading.get_ident(), sys.modules["numba.cuda"].current_context().device.id
            self._copies.append(copy := _on_device(user, table.tobytes()))
            self.values[index] = _address_of(copy)

    def download_tables(self, read_back: Callable[[int, int, int, int], int]) -> tuple[int, bool]:
        """Return the driver's answer, and whether the kernel has changed any of them."""
        numpy, status, is_changed = sys.modules["numpy"], 0, True
        try:
            results = [numpy.empty_like(table) for _, table in self.tables]
            for (index, _), result in zip(self.tables, results, strict=True):
                status = status or read_back(result.ctypes.data, self.values[index], result.nbytes, self.stream)
            pairs = list(zip((table for _, table in self.tables), results, strict=True))
            is_changed = bool(status) or any(table.tobytes() != result.tobytes() for table, result in pairs)
            for table, result in pairs if is_changed and not status else ():
                if table.flags.writeable:
                    table[...] = result
        finally:
            if is_changed:
                _on_device.cache_clear()
        return status, is_changed

    def _number(self, number: Any, code: str) -> object:
        if type(number) is int and number >= 1 << 63:  # Numba types it as unsigned
            raise UnusualError
        self.values.append(number)
        self.codes += code
        return type(number)

    def _tuple(self, parts: tuple[Any, ...]) -> object:
        return type(parts), *map(self.add, parts)

    def _array(self, array: Any, address: int, itemsize: int, strides: tuple[int, ...], stream: int = 0) -> object:
        shape = tuple(array.shape)
        if not (size := math.prod(shape)) or (stream and stream != self.stream):
            raise UnusualError
        self.values += 0, 0, size, itemsize, address, *shape, *strides
        self.codes += "qqqqQ" + "qq" * len(shape)
        return type(array), array.dtype, shape, strides

    def _numba_array(self, array: Any) -> object:
        return self._array(array, _address_of(array), array.dtype.itemsize, tuple(array.strides))

    def _cupy_array(self, array: Any) -> object:
        self.only_numba, stream = False, sys.modules["cupy"].cuda.get_current_stream().ptr or _LEGACY_STREAM
        return self._array(array, array.data.ptr, array.itemsize, array.strides, stream)

    def _torch_tensor(self, array: Any) -> object:
        if not array.is_cuda or array.requires_grad or array.is_sparse or array.is_conj() or array.is_neg():
            raise UnusualError
        self.only_numba, stream = False, sys.modules["torch"].cuda.current_stream().cuda_stream or _LEGACY_STREAM
        strides = tuple(each * array.itemsize for each in array.stride())
        return self._array(array, array.data_ptr(), array.itemsize, strides, stream)

    def _host_array(self, array: Any) -> object:
        if not array.flags.c_contiguous or array.nbytes > _LARGEST_TABLE or array.dtype.hasobject:
            raise UnusualError
        self.tables.append((len(self.values) + _ADDRESS, array))
        return self._array(array, 0, array.itemsize, array.strides), array.flags.writeable

    def _unusual(self, _argument: Any) -> object:
        raise UnusualError


_ARRAYS = {
    ("numba", "DeviceNDArray"): Arguments._numba_array,
    ("cupy", "ndarray"): Arguments._cupy_array,
    ("torch", "Tensor"): Arguments._torch_tensor,
    ("numpy", "ndarray"): Arguments._host_array,
}


@functools.lru_cache(maxsize=256)
def _reader_of(kind: type) -> Callable[[Arguments, Any], object]:
    numpy = sys.modules["numpy"]
    code = numpy.dtype(kind).char if issubclass(kind, numpy.number | numpy.bool_) else _NUMBERS.get(kind)
    if code and code in _NUMPY_NUMBERS:
        return functools.partial(Arguments._number, code=code)
    if issubclass(kind, tuple):
        return Arguments._tuple
    return _ARRAYS.get((kind.__module__.partition(".")[0], kind.__name__), Arguments._unusual)


def _address_of(array: Any) -> int:
    return int(array.gpu_data.device_pointer)


@functools.lru_cache(maxsize=64)
def _on_device(_user: object, data: bytes) -> Any:
    """Numba frees it when it drops out of here, which submits the launches that use it."""
    return sys.modules["numba.cuda"].to_device(sys.modules["numpy"].frombuffer(data, "u1"))
