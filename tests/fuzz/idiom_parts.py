"""The launches of an idiom."""

from typing import NamedTuple


class Struct(list):
    """The fields of an argument."""


class Launch(NamedTuple):
    kernel: str
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    arguments: tuple[str | tuple[str, int] | int | Struct, ...]
    """An array's name, that with an offset, an integer, or a struct of those."""
