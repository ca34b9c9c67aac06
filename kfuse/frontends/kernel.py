"""A kernel: the signature that its author sees, and the normalised code that the rest of kfuse sees."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

from kfuse.errors import UnsupportedError
from kfuse.frontends.declared_types import DeclaredTypes
from kfuse.frontends.declared_types import Kind as Kind
from kfuse.frontends.listing import Listing
from kfuse.ir.model import Module

Dim3 = tuple[int, int, int]


@dataclass(frozen=True)
class Parameter:
    """One parameter as the author declared it. `name`, `spelling` and `size` are public."""

    name: str
    """The author's name where it can be found, and otherwise the one in the compiled code."""
    kind: Kind
    size: int
    """In bytes."""
    align: int
    spelling: str
    """The type in the author's language, such as `float const*`."""


@dataclass(eq=False)
class Variable:
    """A `__device__` or `__constant__` variable. Each device holds one copy, which all kernels share."""

    name: str
    initial: bytes
    pointers: list[tuple[int, "Variable", int]] = field(default_factory=list)
    """Addresses in the initial value: where each stands, the variable it points into, and how far."""


@dataclass(frozen=True)
class Field:
    """The bytes of one of the author's arguments that start at `offset`."""

    argument: int
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Body:
    """A kernel's normalised code, the same for fused and unfused runs. Never edit it: copy it.

    - `module` holds one kernel and only what that reaches. All calls are inlined but recursive and indirect ones.
    - The kernel's parameters are generic pointers, integers and floats, without attributes. `inputs` says where each
      comes from: structs are taken apart, and variables are passed by address. The module's own variables are
      shared memory and private constants.
    - Floating-point operations have no fast-math flags, and nothing gives poison or traps where a GPU gives a value.
    - An access that can reach only one parameter, variable or alloca has as its address that root itself, or
      `getelementptr i8, root, i64 offset`, where the offset is plain integer arithmetic that does not depend on any
      address. Pointer arithmetic that nothing uses any more is gone.
    - There is no `switch`, and loops are in LLVM's simplified and loop-closed forms.
    """

    listing: Listing
    inputs: tuple[Field | Variable, ...]

    @property
    def module(self) -> Module:
        return self.listing.module


@dataclass(eq=False, repr=False)
class Kernel:
    """A kernel of a `Program`, ready for `Queue.launch`. Get one with `program[name]`.

    Only `name`, `symbol` and `parameters` are public. The other members, and the constructor, serve kfuse's own stages
    and may change in any release. A kernel pickles with its program, and a copy of it is the kernel itself.
    """

    name: str
    """The name in the source, such as `ns::scale<float>`."""
    symbol: str
    """The name in the compiled code, which C++ mangles."""
    parameters: tuple[Parameter, ...]
    """The parameters as declared, each with a `name`, the `spelling` of its type, and its `size` in bytes."""
    _normalize: Callable[[], Body] = field(repr=False)
    max_threads: int | None = None
    """The most threads in a block that its launch bounds allow."""
    required_block: Dim3 | None = None
    original_ptx: str | None = field(default=None, repr=False)
    """What a GPU runs if the kernel cannot be lifted."""
    _declared_types: Callable[[], DeclaredTypes] = field(default=dict, repr=False)
    """The members of its struct parameters. This may compile, so it is called only for a tuple."""
    _per_device: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What the scheduler has prepared for each device. It lives here so that it dies with the kernel."""
    _program: object = field(default=None, init=False, repr=False)

    @functools.cached_property
    def body(self) -> Body:
        """The normalised code, made on first use. Raises `CompileError` if the kernel cannot be lifted."""
        return self._normalize()

    @functools.cached_property
    def _twin(self) -> "Kernel":
        """The same kernel for kfuse's caches to hold, so that they do not keep the user's program alive."""
        if self._program is None:
            return self
        self._normalize = functools.cache(self._normalize)
        return replace(self, _per_device={})

    def input_name(self, index: int) -> str:
        """Return what the author calls an input of the body."""
        source = self.body.inputs[index]
        return self.parameters[source.argument].name if isinstance(source, Field) else source.name

    def __repr__(self) -> str:
        return f"<kfuse.Kernel {self.name}({', '.join(each.name for each in self.parameters)})>"

    def __dir__(self) -> list[str]:
        """Offer only what is public for completion."""
        return ["name", "parameters", "symbol"]

    def __reduce__(self) -> tuple[Any, ...]:
        if self._program is None:
            raise UnsupportedError(f"the kernel {self.name} belongs to no Program: pickle what it was made from")
        return operator.getitem, (self._program, self.symbol)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


def interface_of(kernel: Kernel) -> dict[str, Any]:
    """Return all that a launch is checked against, as plain data for the caches and as keywords for `Kernel`."""
    return {name: getattr(kernel, name) for name in ("name", "symbol", "parameters", "max_threads", "required_block")}
