"""Proves which FMAs a kernel's machine code has.

The assembler may contract a multiply and an add that have no rounding, and kfuse never does. So a guess at its choices
is written into the PTX, which is then assembled with contraction off. If that gives the original machine code, the two
compute the same. That option also folds more constants, as in `pow`, so giving the products a rounding is tried too.
"""

import functools
import itertools
import re
from pathlib import Path
from typing import NamedTuple

from kfuse.frontends.binaries import elf, ptxas
from kfuse.frontends.binaries.contraction import has_packed_floats, with_rounded_products
from kfuse.frontends.binaries.fatbin import Image
from kfuse.frontends.binaries.guesses import Contractions
from kfuse.frontends.binaries.modules import kernels_in, text_of

_MOST_GUESSES, _MOST_ROUNDED = 24, 4
_FIRST_TO_ROUND_PAIRS = 13010
_CODE = re.compile(r"\.(?:text|nv\.constant2)\.(.*)")  # a function's instructions, and its literals


class Unproved(NamedTuple):
    why: str


class NativeCode:
    """A cubin, and the PTX that it may have been assembled from."""

    def __init__(self, ptx: Image, cubin: Image) -> None:
        self._ptx, self._cubin, self._options = ptx, cubin, ptxas.known_options(ptx.options)

    @functools.cached_property
    def kernels(self) -> set[str]:
        return set(kernels_in(self._cubin))

    def with_its_fmas(self, symbol: str) -> str | Unproved:
        """Return PTX in which a kernel, with nothing contracted, computes what its machine code does."""
        if (assembler := self._assembler) is None:
            return Unproved("no ptxas here gives that code again, as the one that built it may")
        if has_packed_floats(text_of(self._ptx), symbol) and (ptxas.version_of(assembler) or 0) < _FIRST_TO_ROUND_PAIRS:
            return Unproved("before CUDA 13.1, the assembler contracts f32x2 operations whatever their rounding")
        options = [*(each for each in self._options if "fmad" not in each), "--fmad=false"]
        others = self.kernels - {symbol}
        wanted = code_of(self._cubin.data, others)
        guesses = list(itertools.islice(Contractions(text_of(self._ptx), symbol).guesses(), _MOST_GUESSES))
        attempts = [(text, text, options) for text in guesses]
        rounded = ((text, with_rounded_products(text, symbol)) for text in guesses[:_MOST_ROUNDED])
        attempts[1:1] = [(text, closed, self._options) for text, closed in rounded if closed]  # after the likeliest
        for text, closed, its_options in attempts:
            cubin = ptxas.assemble(assembler, closed, self._cubin.architecture, its_options)
            if cubin and code_of(cubin, others) == wanted:
                return text
        return Unproved("no choice that was tried gives that code")

    @functools.cached_property
    def _assembler(self) -> Path | None:
        wanted = code_of(self._cubin.data, set())
        for each in ptxas.installed():
            cubin = ptxas.assemble(each, text_of(self._ptx), self._cubin.architecture, self._options)
            if cubin and code_of(cubin, set()) == wanted:
                return each
        return None


def code_of(cubin: bytes, left_out: set[str]) -> dict[str, bytes]:
    """Return the sections that hold the machine code of each function, but for those that are `left_out`."""
    return elf.sections_of(cubin, lambda name: (found := _CODE.match(name)) and found[1] not in left_out)
