"""The quick way from a Numba kernel's everyday arguments to a command, as `scheduler.binding` is for other kernels.

The function that is written here takes arrays, numbers and tuples of one choice of forms, and returns None for anything
else. No text of the user's goes into it.
"""

import itertools
import struct
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kfuse.frontends.kernel import Field, Kernel
from kfuse.frontends.numba.forms import ArrayForm, Form, NumberForm, TupleForm
from kfuse.interop.numba.arguments import PYTHON_NUMBERS, geometry, pack_shared_bytes, packers
from kfuse.scheduler.binding import Binder, decline
from kfuse.scheduler.commands import ADDRESS

_UNUSUAL = (AttributeError, TypeError, ValueError, OverflowError, struct.error)
_TEMPLATE = """
def bind(shape, owner, arguments):
    try:
        [{arguments}] = arguments
        {steps}
        return shape, ({facts}), ({pointers}), ({values})
    except UNUSUAL:
        return None
"""


def binder_for(forms: Sequence[Form], kernel: Kernel, pointers: Collection[int], indices: Collection[int]) -> Binder:
    """`pointers` and `indices` are the inputs that the code uses as such."""
    writer = _Writer()
    arguments = [writer.fresh() for _ in forms]
    if not all(map(writer.take, forms, arguments)):
        return decline
    parameters = [*writer.parameters, f"{writer.constant(pack_shared_bytes)}(shape.shared_bytes)"]
    values = [parameters[each.argument] for each in kernel.body.inputs if isinstance(each, Field)]
    if len(values) != len(kernel.body.inputs):
        return decline
    source = _TEMPLATE.format(
        arguments=", ".join(arguments),
        steps="\n        ".join(writer.steps),
        facts="".join(f"{ADDRESS if k in pointers else v if k in indices else None}, " for k, v in enumerate(values)),
        pointers="".join(f"{values[k]}, " for k in sorted(pointers)),
        values="".join(f"{value}, " for value in values),
    )
    exec(source, writer.names)
    binder: Binder = writer.names["bind"]
    return binder


class _Writer:
    """Collects the lines of a binder, and the objects that they name."""

    def __init__(self) -> None:
        self.names: dict[str, Any] = {"UNUSUAL": _UNUSUAL, "geometry": geometry}
        self.steps: list[str] = []
        self.parameters: list[str] = []
        """The variable that holds each of the kernel's parameters."""
        self._numbers = itertools.count()

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def constant(self, value: object) -> str:
        self.names[name := self.fresh()] = value
        return name

    def take(self, form: Form, argument: str) -> bool:
        """Write the steps for one argument, and return whether its form has any."""
        match form:
            case ArrayForm():
                self._take_array(form, argument)
                return True
            case NumberForm(given) if given.kind not in "mM":  # a time's class does not tell its unit
                self._take_number(form, argument)
                return True
            case TupleForm(kind, items):
                parts = [self.fresh() for _ in items]
                self._require(f"type({argument}) is {self.constant(kind)}")
                self.steps.append(f"[{', '.join(parts)}] = {argument}")
                return all(map(self.take, items, parts))
        return False

    def _take_array(self, form: ArrayForm, argument: str) -> None:
        start, size, *axes = (self.fresh() for _ in range(2 + 2 * form.ndim))
        self.steps.append(f"view = {argument}._view; {start} = view.start")
        self.steps.append(f"form, {', '.join([size, *axes])} = geometry(view.shape, view.strides, view.dtype)")
        is_aligned = f"not {start}.offset % {form.dtype.alignment}"
        self._require(f"form is {self.constant(form)} and {start}.allocation.owner is owner and {is_aligned}")
        self.parameters += [size, start, *axes]

    def _take_number(self, form: NumberForm, argument: str) -> None:
        kinds = {form.given.type, *(kind for kind, dtype in PYTHON_NUMBERS.items() if dtype == form.given)}
        self._require(f"type({argument}) in {self.constant(kinds)}")
        if int in kinds:
            self._require(f"{np.iinfo(np.int64).min} <= {argument} <= {np.iinfo(np.int64).max}")
        for pack in packers(form.passed):
            self.parameters.append(self.fresh())
            self.steps.append(f"{self.parameters[-1]} = {self.constant(pack)}({argument})")

    def _require(self, condition: str) -> None:
        self.steps.append(f"if not ({condition}): return None")
