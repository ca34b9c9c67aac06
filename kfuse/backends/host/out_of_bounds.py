"""Says which of the author's arrays an access that sim has stopped was meant for."""

import ctypes
from collections.abc import Callable

from kfuse.backends.device import Call, NamedArray
from kfuse.backends.host.checks import checked_accesses
from kfuse.backends.host.faults import OutOfBounds
from kfuse.backends.host.slices import sources_of
from kfuse.fusion.bounds import describe_room
from kfuse.ir.model import Module, argument_offsets

Locate = Callable[[int], range | None]
"""Returns the addresses of the allocation that a pointer belongs to."""


def describe_out_of_bounds(
    access: OutOfBounds, module: Module, call: Call, arguments: bytes, locate: Locate
) -> str | None:
    """Of the arguments that the address is computed from, blame the one whose allocation is nearest."""
    places = _argument_bytes_behind(access.site, module)
    candidates: list[tuple[NamedArray, int, range]] = []
    for array in call.arrays():
        pointer = int.from_bytes(arguments[array.place : array.place + 8], "little") + array.shift
        if array.place in places and (room := locate(pointer)) is not None:
            candidates.append((array, pointer, room))
    if not candidates:
        return None

    def remoteness(candidate: tuple[NamedArray, int, range]) -> tuple[int, bool]:
        """Among arrays of one allocation, prefer one that the kernel uses as the access does."""
        array, _, room = candidate
        return max(room.start - access.address, access.address - room.stop, 0), array.is_written != access.writes

    array, pointer, room = min(candidates, key=remoteness)
    first_outside = room.stop if access.address in room else access.address  # a wide access may start inside
    index = ctypes.c_int64(first_outside - pointer).value // array.itemsize  # addresses wrap around
    extent = describe_room(array.name, array.itemsize, pointer - room.start, len(room))
    return f"That is {array.name}[{index}] of {array.kernel}, {extent}"


def _argument_bytes_behind(site: int, module: Module) -> set[int]:
    """Return the places in the packed arguments that the address of an access is computed from."""
    module = module.reachable_from(module.entry.name)
    kernel, (function, _, pointer) = module.entry, checked_accesses(module)[site]
    sources = sources_of(kernel, [pointer]) if function is kernel else ()
    parameters = zip(kernel.parameters, argument_offsets(kernel.parameters), strict=True)
    places = (range(start, start + each.passed_type.size) for each, start in parameters if each.value in sources)
    return {byte for place in places for byte in place}
