"""The key under which the disk cache keeps a Numba kernel, if one can be made without compiling it.

A kernel without one is compiled by Numba. Its plans and its machine code are still found, by its IR.
"""

import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kfuse.cache import digest, installation, toolkit
from kfuse.frontends.numba.description import Describer, IndescribableError
from kfuse.frontends.numba.extensions import is_numba_extended
from kfuse.frontends.numba.forms import Form
from kfuse.frontends.numba.internals import name_of

_CONFIGURATIONS = ("numba.cuda.core.config", "numba.core.config")


@dataclass
class _History:
    """A device function's history. Numba compiles it once, and it then keeps the values that its globals had."""

    description: str
    overloads: frozenset[Any] = frozenset()
    """Those that were compiled while it had that description."""
    callers: list[str] = field(default_factory=list)
    """The keys of the kernels that have used it."""
    was_skipped: bool = False
    """Whether one of those came from the disk, so that Numba did not compile it then."""


_HISTORIES: weakref.WeakKeyDictionary[Any, _History] = weakref.WeakKeyDictionary()


class Key:
    """A digest of a kernel, its arguments' forms, and all that it and its device functions read.

    There is none unless those values are the ones that Numba would compile in. It would take older ones from a kernel
    or a device function that it has compiled already, so the history of each device function is kept and compared.
    """

    def __init__(self, dispatcher: Any, forms: Sequence[Form]) -> None:
        self.text: str | None = None
        """None if the kernel must be compiled."""
        self._callees: dict[Any, _History] = {}
        describer = Describer()
        try:
            description = describer.describe((dispatcher, *forms))
        except IndescribableError:
            description = None
        met = {function: text for function, text in describer.functions.items() if text and function is not dispatcher}
        callees = {function: _HISTORIES.setdefault(function, _History(text)) for function, text in met.items()}
        changed = {function: past for function, past in callees.items() if past.description != met[function]}
        self.earlier_callers = [key for past in changed.values() for key in past.callers]
        """The keys of the kernels that used one of this one's device functions before its globals changed."""
        self.unfrozen = [name_of(each) for each, past in changed.items() if past.was_skipped and not each.overloads]
        """The device functions whose globals have changed, and which only a cache hit kept Numba from freezing."""
        if description is None or changed or dispatcher.overloads or is_numba_extended():
            return
        if all(past.overloads == function.overloads.keys() for function, past in callees.items()):
            self.text, self._callees = digest(description, _installation()), callees

    def note_use(self, *, was_found: bool) -> None:
        """Call this once the kernel has been compiled or found."""
        for function, past in self._callees.items():
            past.overloads = frozenset(function.overloads)
            past.was_skipped |= was_found
            past.callers.append(str(self.text))


def _installation() -> object:
    """Installing any package counts as a change, since it may bring an extension that Numba loads by itself."""
    modules = [sys.modules[name] for name in _CONFIGURATIONS if name in sys.modules]
    settings = [
        (name, value)
        for module in modules
        for name, value in sorted(vars(module).items())
        if name.isupper() and isinstance(value, int | float | str | tuple | None) and "THREAD" not in name
    ]
    return settings, [installation.stamp(str(module.__file__)) for module in modules], toolkit.search_conditions()
