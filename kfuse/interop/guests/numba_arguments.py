"""The arguments of a Numba kernel as Numba passes them, for the kinds that nearly all launches have."""

import functools
import math
import struct
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_LEGACY_STREAM = 1
_LARGEST_TABLE = 1 << 16
_HEAD = "Q7IQQ"  # as `kfuse_launch_packed` reads it
_NUMBERS = {bool: "?", int: "q", float: "d"}
_NUMPY_NUMBERS = "?bBhHiIlLqQfd"
_TUPLE, _ARRAY = "tuple", "array"

Form = tuple[Any, ...]


class UnusualError(Exception):
    """Numba must make this launch."""


class Arguments:
    """The arguments of one launch on a stream.

    An argument's *form* decides its type, and all of its bytes but one value: a number, or an array's address. A
    number's form is its code in `struct`, with its type. An array's has its dtype, shape and strides.
    """

    def __init__(self, stream: int, given: tuple[Any, ...]) -> None:
        self.values: list[Any] = []
        self.tables: list[tuple[int, Any]] = []
        """The host arrays, each with the place of its address among the values."""
        self._copies: list[Any] = []
        self.only_numba = True
        """Whether no device array is another library's."""
        self.stream = stream or _LEGACY_STREAM
        self.form = self._tuple(given)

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

    def _number(self, number: Any, code: str) -> Form:
        if type(number) is int and number >= 1 << 63:  # Numba types it as unsigned
            raise UnusualError
        self.values.append(number)
        return code, type(number)

    def _tuple(self, parts: tuple[Any, ...]) -> Form:
        """`tuple(map(...))` would count towards a garbage collection, which can take a tenth of a second."""
        return _TUPLE, type(parts), *[_reader_of(type(each))(self, each) for each in parts]  # type: ignore[arg-type]

    def _numba_array(self, array: Any) -> Form:
        self.values.append(_address_of(array))
        return _ARRAY, array.dtype, tuple(array.shape), tuple(array.strides), type(array)

    def _cupy_array(self, array: Any) -> Form:
        self._share(sys.modules["cupy"].cuda.get_current_stream().ptr, array.data.ptr)
        return _ARRAY, array.dtype, array.shape, array.strides, type(array)

    def _torch_tensor(self, array: Any) -> Form:
        if not array.is_cuda or array.requires_grad or array.is_sparse or array.is_conj() or array.is_neg():
            raise UnusualError
        self._share(sys.modules["torch"].cuda.current_stream().cuda_stream, array.data_ptr())
        return _ARRAY, array.dtype, array.shape, (*[each * array.itemsize for each in array.stride()],), type(array)

    def _share(self, stream: int, address: int) -> None:
        """Numba would wait for another library's stream, if that is not the launch's."""
        if (stream or _LEGACY_STREAM) != self.stream:
            raise UnusualError
        self.only_numba = False
        self.values.append(address)

    def _host_array(self, array: Any) -> Form:
        if not array.flags.c_contiguous or array.nbytes > _LARGEST_TABLE or array.dtype.hasobject:
            raise UnusualError
        self.tables.append((len(self.values), array))
        self.values.append(0)
        return _ARRAY, array.dtype, array.shape, array.strides, type(array), array.flags.writeable

    def _unusual(self, _argument: Any) -> Form:
        raise UnusualError


class Layout:
    """Packs the launches whose arguments have one form."""

    def __init__(self, form: Form) -> None:
        codes, self._parts = "", list[Any]()
        self.offsets = []
        """Of each value, among the kernel's arguments."""
        for before, code, after in _fields_of([form]):
            codes += f"0{code}{len(before)}s"
            self.offsets.append(struct.calcsize(codes))
            codes += f"{code}{len(after)}s"
            self._parts += before, None, after
        self._size, self._pack = struct.calcsize(codes), struct.Struct(_HEAD + codes).pack

    def pack(self, handle: int, configuration: Any, stream: int, values: list[Any]) -> bytes:
        """Raise `struct.error` if a number is out of range."""
        parts, grid, block = self._parts.copy(), configuration.griddim, configuration.blockdim
        parts[1::3] = values
        return self._pack(handle, *grid, *block, configuration.sharedmem, stream, self._size, *parts)


def _fields_of(forms: Iterable[Form]) -> Iterator[tuple[bytes, str, bytes]]:
    """Yield each value's code, between the bytes that come before and after it."""
    for kind, *rest in forms:
        if kind == _TUPLE:
            yield from _fields_of(rest[1:])
        elif kind == _ARRAY:
            dtype, shape, strides, *_ = rest
            if not (size := math.prod(shape)):
                raise UnusualError
            extents = struct.pack(f"{2 * len(shape)}q", *shape, *strides)
            yield struct.pack("4q", 0, 0, size, dtype.itemsize), "Q", extents
        else:
            yield b"", kind, b""


_ARRAYS = {
    ("numba", "DeviceNDArray"): Arguments._numba_array,
    ("cupy", "ndarray"): Arguments._cupy_array,
    ("torch", "Tensor"): Arguments._torch_tensor,
    ("numpy", "ndarray"): Arguments._host_array,
}


@functools.lru_cache(maxsize=256)
def _reader_of(kind: type) -> Callable[[Arguments, Any], Form]:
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
