"""Launches Numba's `@cuda.jit` functions on a queue."""

import functools
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from kfuse.frontends.numba import Specialization, Untakeable, is_dispatcher, name_of, on_recompiling, specialize
from kfuse.frontends.numba.forms import Form
from kfuse.interop.numba.arguments import Nesting, form_of, pack_shared_bytes, put_together, take_apart, values_of
from kfuse.interop.numba.binding import binder_for
from kfuse.scheduler.commands import Command
from kfuse.scheduler.event import Event
from kfuse.scheduler.launcher import Shape, launcher_for
from kfuse.scheduler.scheduler import NO_EVENTS, Scheduler

_MOST_SPELLINGS = 4096
_MOST_RECENT = 8


class _Known:
    """What has been learnt about one dispatcher. Nothing here may keep it alive."""

    def __init__(self) -> None:
        self.specializations: dict[tuple[Form, ...], Specialization | str] = {}
        """For each choice of arguments, the kernel or why there is none."""
        self.recent: dict[tuple[Any, ...], tuple[Shape, ...]] = {}
        """For each device and spelling of a grid and a block, the shapes that it had with the latest arguments."""

    def remember(self, spelling: tuple[Any, ...], shape: Shape) -> None:
        if len(self.recent) >= _MOST_SPELLINGS:
            self.recent.clear()
        others = (each for each in self.recent.get(spelling, ()) if each is not shape)
        self.recent[spelling] = (shape, *others)[:_MOST_RECENT]

    def forget(self) -> None:
        self.specializations.clear()
        self.recent.clear()


_KNOWN: weakref.WeakKeyDictionary[Any, _Known] = weakref.WeakKeyDictionary()


def launch(
    scheduler: Scheduler,
    dispatcher: Any,
    grid: Any,
    block: Any,
    shared_bytes: Any,
    args: Sequence[Any],
    after: Iterable[Event],
) -> Event | None:
    """Return None if this is no Numba kernel. Raise `Untakeable`, with nothing recorded, if only Numba can run it."""
    try:
        shapes = _KNOWN[dispatcher].recent[scheduler.device, grid, block, shared_bytes, type(grid), type(block)]
    except (KeyError, TypeError):
        shapes = ()
    for shape in shapes if after is NO_EVENTS else ():
        if (event := scheduler.launch(shape, args)) is not None:
            return event
    if not is_dispatcher(dispatcher):
        return None
    leaves: list[Any] = []
    build = functools.partial(_build, take_apart(tuple(args), leaves))
    return scheduler.submit(build, (dispatcher, grid, block, shared_bytes, *leaves), after)


def specialization_for(dispatcher: Any, args: Sequence[Any]) -> Specialization:
    """Return the kernel that takes these arguments, among which every array is kfuse's."""
    name, known = name_of(dispatcher), _known_about(dispatcher)
    forms = tuple(form_of(each, name) for each in args)
    if (found := known.specializations.get(forms)) is None:
        try:
            found = specialize(dispatcher, forms)
        except Untakeable as refusal:
            known.specializations[forms] = str(refusal)
            raise
        found = known.specializations.setdefault(forms, found)
    if isinstance(found, str):
        raise Untakeable(found)
    return found


def _known_about(dispatcher: Any) -> _Known:
    if (known := _KNOWN.get(dispatcher)) is None:
        known = _KNOWN.setdefault(dispatcher, _Known())
        on_recompiling(dispatcher, known.forget)
    return known


def _build(
    nesting: Nesting, scheduler: Scheduler, dispatcher: Any, grid: Any, block: Any, shared: Any, *leaves: Any
) -> list[Command]:
    """The slow way to a command, which also leaves the shape for the next launch to find."""
    args = put_together(nesting, iter(leaves))
    kernel, forms = specialization_for(dispatcher, args)
    shape = launcher_for(kernel, scheduler, functools.partial(binder_for, forms)).shape(grid, block, shared)
    if isinstance(grid, int | tuple) and isinstance(block, int | tuple):
        with suppress(TypeError):  # an extent may be an array without dimensions, which has no hash
            _known_about(dispatcher).remember((scheduler.device, grid, block, shared, type(grid), type(block)), shape)
    values = [value for pair in zip(forms, args, strict=True) for value in values_of(*pair)]
    return shape.commands([*values, pack_shared_bytes(shape.shared_bytes)])
