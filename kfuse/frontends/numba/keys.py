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

_CONFIGURATIONS = ("numba.cuda.core.config", "numba.core.config")


@dataclass
class _Past:
    """Numba compiles a device function once, and it then keeps the values that global variables had."""

    description: str
    overloads: frozenset[Any] = frozenset()
    """Those that were compiled while it had that description."""
    callers: list[str] = field(default_factory=list)
    """The keys of the kernels that have used it."""


_PASTS: weakref.WeakKeyDictionary[Any, _Past] = weakref.WeakKeyDictionary()


class Key:
    def __init__(self, dispatcher: Any, forms: Sequence[Form]) -> None:
        self.text: str | None = None
        self.forerunners: list[str] = []
        """The keys of earlier kernels whose being compiled fixed the values in one of this one's device functions."""
        self._callees: dict[Any, _Past] = {}
        describer = Describer()
        try:
            description = describer.describe((dispatcher, *forms))
        except IndescribableError:
            description = None
        met = {function: text for function, text in describer.functions.items() if text and function is not dispatcher}
        callees = {function: _PASTS.setdefault(function, _Past(text)) for function, text in met.items()}
        changed = [past for function, past in callees.items() if past.description != met[function]]
        self.forerunners = [key for past in changed for key in past.callers]
        if description is None or changed or dispatcher.overloads or is_numba_extended():
            return
        if all(past.overloads == function.overloads.keys() for function, past in callees.items()):
            self.text, self._callees = digest(description, _installation()), callees

    def note_use(self) -> None:
        """Call this once the kernel has been compiled or found."""
        for function, past in self._callees.items():
            past.overloads = frozenset(function.overloads)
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
