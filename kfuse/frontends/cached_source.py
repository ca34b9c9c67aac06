"""Takes a program's kernels from the disk cache, and starts its front end only for what is not there."""

import collections
import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

from kfuse.cache import Shelf, digest
from kfuse.frontends.declared_types import RECORDS, DeclaredTypes
from kfuse.frontends.kernel import Body, Field, Kernel, Kind, Parameter, Variable, interface_of
from kfuse.frontends.listing import Listing
from kfuse.frontends.ptx.source import kernels_in_compiled
from kfuse.frontends.recipe import Recipe


class Source(Protocol):
    """The kernels and variables of one file, as a front end offers them."""

    @property
    def symbols(self) -> Iterable[str]: ...

    def kernel(self, symbol: str, name: str) -> Kernel: ...

    def variable(self, name: str) -> Variable: ...


class _Image(NamedTuple):
    """A `Variable` as plain data: those that it points into are named."""

    name: str
    nbytes: int
    head: bytes
    """All the rest is zero."""
    pointers: list[tuple[int, str, int]]


class _Code(NamedTuple):
    """A `Body` as plain data: the variables among its inputs are named."""

    listing: Listing
    inputs: tuple[Field | str, ...]
    images: list[_Image]


_SYMBOLS: Shelf[tuple[str, ...]] = Shelf("program")
_SIGNATURES: Shelf[dict[str, Any]] = Shelf("signature", Parameter, Kind)
_TYPES: Shelf[DeclaredTypes] = Shelf("types", *RECORDS)
_CODE: Shelf[_Code] = Shelf("ir", _Code, _Image, Listing, Field)
_IMAGES: Shelf[list[_Image]] = Shelf("variable", _Image)


class CachedSource:
    """A `Source` in front of another, which `start` makes when it is first needed."""

    def __init__(self, recipe: Recipe, start: Callable[[Recipe], Source]) -> None:
        self._recipe, self._key = recipe, digest(recipe.language, recipe.code)
        self._front_end = functools.cache(lambda: start(recipe))
        self._ptx = recipe.code if recipe.language == "ptx" and isinstance(recipe.code, str) else None
        self._lock = threading.Lock()
        self._variables: dict[str, Variable] = {}
        """The program's own, whether a kernel that uses one comes from the disk or from the front end."""
        if self._ptx and recipe.declaration_of:
            self.symbols = kernels_in_compiled(self._ptx)
        else:  # the user's own text is read at once, unless it was found valid before
            self.symbols = _SYMBOLS.fetch(self._key, lambda: tuple(self._front_end().symbols))

    def kernel(self, symbol: str, name: str) -> Kernel:
        declaration_of = self._recipe.declaration_of
        key = self._key, symbol, name, declaration_of and declaration_of(symbol)
        fresh = functools.cache(lambda: self._front_end().kernel(symbol, name))

        def body() -> Body:
            code = _CODE.fetch(key, lambda: _code_of(fresh().body))
            self._adopt(code.images)
            return Body(code.listing, tuple(self._variables[x] if isinstance(x, str) else x for x in code.inputs))

        @functools.cache
        def declared_types() -> DeclaredTypes:
            if self._recipe.declared_types_of:
                return self._recipe.declared_types_of(symbol)
            return _TYPES.fetch(key, lambda: fresh()._declared_types())

        interface = _SIGNATURES.fetch(key, lambda: interface_of(fresh()))
        return Kernel(**interface, _normalize=body, original_ptx=self._ptx, _declared_types=declared_types)

    def variable(self, name: str) -> Variable:
        if not isinstance(name, str):
            return self._front_end().variable(name)  # which says what is wrong
        images = _IMAGES.fetch((self._key, name), lambda: _images_of([self._front_end().variable(name)]))
        self._adopt(images)
        return self._variables[images[0].name]

    def _adopt(self, images: list[_Image]) -> None:
        """Enter the variables that the program does not have yet."""
        with self._lock:
            new = [image for image in images if image.name not in self._variables]
            for image in new:
                self._variables[image.name] = Variable(image.name, image.head.ljust(image.nbytes, b"\0"))
            for image in new:
                pointers = [(start, self._variables[name], offset) for start, name, offset in image.pointers]
                self._variables[image.name].pointers = pointers


def _code_of(body: Body) -> _Code:
    inputs = tuple(each.name if isinstance(each, Variable) else each for each in body.inputs)
    return _Code(body.listing, inputs, _images_of([each for each in body.inputs if isinstance(each, Variable)]))


def _images_of(variables: list[Variable]) -> list[_Image]:
    """Return the images of these variables, and then of all that they lead to."""
    images: dict[str, _Image] = {}
    pending = collections.deque(variables)
    while pending:
        variable = pending.popleft()
        if (name := variable.name) not in images:
            pointers = [(start, target.name, offset) for start, target, offset in variable.pointers]
            images[name] = _Image(name, len(variable.initial), variable.initial.rstrip(b"\0"), pointers)
            pending += [target for _, target, _ in variable.pointers]
    return list(images.values())
