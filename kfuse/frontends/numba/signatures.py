"""Numba's types for the forms of arguments, and what an explicit signature makes of them."""

from dataclasses import replace
from typing import Any

from kfuse.errors import LaunchError
from kfuse.frontends.numba.forms import ArrayForm, EnumForm, Form, NumberForm, RecordForm, TupleForm, Untakeable
from kfuse.frontends.numba.internals import name_of, private_modules

_CONVERTS_FROM = {"i": "biu", "u": "biu", "f": "biuf", "c": "biufc"}
"""For each of NumPy's kinds of number, the kinds that a signature may convert to it."""


def type_of(form: Form) -> Any:
    """Return the type that Numba would give an argument of this form."""
    numba = private_modules()
    match form:
        case ArrayForm(dtype, ndim, layout):
            return numba.types.Array(numba.numpy_support.from_dtype(dtype), ndim, layout)
        case NumberForm(dtype) | RecordForm(dtype):
            return numba.numpy_support.from_dtype(dtype)
        case EnumForm(kind):
            return numba.typeof.typeof(kind).member_type
        case TupleForm(kind, items):
            return numba.types.BaseTuple.from_types(list(map(type_of, items)), kind)


def choose_signature(dispatcher: Any, given: tuple[Any, ...]) -> tuple[Any, ...]:
    """Choose among explicit signatures. Numba takes that of a specialised kernel whatever the arguments are."""
    signatures = dispatcher.nopython_signatures
    if dispatcher.specialized:
        return tuple(signatures[0].args)
    resolve = dispatcher.typingctx.resolve_overload
    try:
        chosen = resolve(dispatcher.py_func, signatures, given, {}, allow_ambiguous=False)
    except TypeError:
        chosen = None
    if chosen is None:
        known = " and ".join(str(each.args) for each in signatures)
        raise LaunchError(f"no one signature of {name_of(dispatcher)} fits the arguments {given} best: it has {known}")
    return tuple(chosen.args)


def converted(dispatcher: Any, form: Form, declared: Any) -> Form:
    """Return the form in which an argument is passed for a parameter of the type `declared`."""
    types, given = private_modules().types, type_of(form)
    if given == declared:
        return form
    match form:
        case NumberForm(dtype) if isinstance(declared, types.Integer | types.Float | types.Complex):
            passed = private_modules().numpy_support.as_dtype(declared)
            if dtype.kind in _CONVERTS_FROM[passed.kind]:
                return replace(form, passed=passed)
        case ArrayForm() if isinstance(declared, types.Array) and dispatcher.typingctx.can_convert(given, declared):
            return form
        case TupleForm(kind, items) if isinstance(declared, types.BaseTuple) and len(declared) == len(items):
            return TupleForm(kind, tuple(converted(dispatcher, *pair) for pair in zip(items, declared, strict=True)))
    raise Untakeable.because(name_of(dispatcher), f"its signature has {declared} where the argument is {given}")
