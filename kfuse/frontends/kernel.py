"""A kernel: the signature that its author sees, and the normalised code that the rest of kfuse sees."""

import enum
import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from kfuse.errors import UnsupportedError
from kfuse.frontends.listing import Listing
from kfuse.ir.model import Module

Dim3 = tuple[int, int, int]


class Kind(enum.Enum):
    POINTER = "pointer"
    SIGNED = "signed integer"
    UNSIGNED = "unsigned integer"
    INTEGER = "integer"  # PTX and LLVM IR do not say whether it has a sign
    WORD = "pointer or 64-bit integer"  # PTX whose code does not tell which
    BOOL = "bool"
    FLOAT = "float"
    BFLOAT = "bfloat16"
    STRUCT = "struct"


@dataclass(frozen=True)
class Parameter:
    """One parameter as the author declared it."""

    name: str
    kind: Kind
    size: int
    align: int
    spelling: str
    """The type in the author's language, for messages."""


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


@dataclass(eq=False)
class Kernel:
    """A kernel of a `Program`, ready for `Queue.launch`."""

    name: str
    """The name in the source, such as `ns::scale<float>`."""
    symbol: str
    parameters: tuple[Parameter, ...]
    _normalize: Callable[[], Body] = field(repr=False)
    max_threads: int | None = None
    required_block: Dim3 | None = None
    original_ptx: str | None = field(default=None, repr=False)
    """What a GPU runs if the kernel cannot be lifted."""
    per_device: dict[Any, Any] = field(default_factory=dict, repr=False)
    """What later stages have prepared for each device. It lives here so that it dies with the kernel."""
    _program: object = field(default=None, init=False, repr=False)

    @functools.cached_property
    def body(self) -> Body:
        """The normalised code, made on first use. Raises `CompileError` if the kernel cannot be lifted."""
        return self._normalize()

    @functools.cached_property
    def twin(self) -> "Kernel":
        """The same kernel for kfuse's caches to hold, so that they do not keep the user's program alive."""
        if self._program is None:
            return self
        self._normalize = functools.cache(self._normalize)
        return replace(self, per_device={})

    @property
    def signature(self) -> dict[str, Any]:
        """The fields that are plain data, which are those that `repr` shows."""
        return {each.name: getattr(self, each.name) for each in fields(Kernel) if each.repr}

    def input_name(self, index: int) -> str:
        """Return what the author calls an input of the body."""
        source = self.body.inputs[index]
        return self.parameters[source.argument].name if isinstance(source, Field) else source.name

    def __reduce__(self) -> tuple[Any, ...]:
        if self._program is None:
            raise UnsupportedError(f"the kernel {self.name} belongs to no Program: pickle what it was made from")
        return operator.getitem, (self._program, self.symbol)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self
