"""The door to Numba's private compiler, which kfuse knows for one series of releases."""

import functools
import importlib
import importlib.metadata
import operator
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np

from kfuse.frontends.numba.forms import Untakeable

_SERIES = "0.30"
_ADVICE = f"kfuse needs numba-cuda {_SERIES}: pip install 'kfuse[numba]'"
NARROW_FLOATS = ("cuda_fp16", "cuda_bf16", "cuda_fp8")
_PRIVATE = {
    **{f"_internal.{name}": ("shim_obj",) for name in NARROW_FLOATS},
    "cext._dispatcher": ("get_current_launch_config",),
    "compiler": ("compile_cuda", "kernel_fixup"),
    "core.errors": ("NumbaError",),
    "cudadrv.nvvm": ("NVVM", "_datalayout", "llvm_replace"),
    "dispatcher": ("CUDADispatcher._reset_overloads", "get_current_device", "global_compiler_lock", "reshape_funcs"),
    "np.numpy_support": ("as_dtype", "from_dtype"),
    "types": ("Array", "BaseTuple.from_types"),
    "typing.typeof": ("typeof",),
}
"""The modules below `numba.cuda` that kfuse uses, and what each must have."""


def require_known_release() -> None:
    """Raise `ImportError` unless the numba-cuda that is installed is one that kfuse knows."""
    try:
        version = importlib.metadata.version("numba-cuda")
    except importlib.metadata.PackageNotFoundError:
        raise ImportError(f"numba-cuda is not installed, and {_ADVICE}") from None
    if not version.startswith(f"{_SERIES}."):
        raise ImportError(f"numba-cuda {version} is installed, and {_ADVICE}")


def find(module: str, name: str = "") -> Any:
    """Return `numba.cuda`, a module below it, or something in one. Raise `ImportError` if that is missing."""
    try:
        found = importlib.import_module(f"numba.cuda.{module}" if module else "numba.cuda")
        return operator.attrgetter(name)(found) if name else found
    except (AttributeError, ImportError) as error:
        raise ImportError(f"numba-cuda is not as expected ({error}); {_ADVICE}") from None


@functools.cache
def private_modules() -> SimpleNamespace:
    """Return the modules of `_PRIVATE`, each under the last part of its name, having checked them."""
    try:
        require_known_release()
        supply_row_stack()
        for module, names in _PRIVATE.items():
            for name in names:
                find(module, name)
    except ImportError as error:
        raise Untakeable(str(error)) from None
    return SimpleNamespace(**{module.rpartition(".")[2]: find(module) for module in _PRIVATE})


def supply_row_stack() -> None:
    """numba-cuda's compiler asks for a name that NumPy 2.5 has dropped."""
    if "row_stack" not in vars(np):
        vars(np)["row_stack"] = lambda arrays, **options: np.vstack(arrays, **options)


def is_dispatcher(candidate: object) -> bool:
    """Whether something is a `@cuda.jit` function. Asking does not import Numba."""
    return any(each.__name__ == "CUDADispatcher" for each in type(candidate).__mro__)


def name_of(dispatcher: Any) -> str:
    return str(dispatcher.py_func.__name__)


def on_recompiling(dispatcher: Any, forget: Callable[[], None]) -> None:
    """Have `dispatcher.recompile()` call `forget`."""

    def reset() -> None:
        forget()
        type(dispatcher)._reset_overloads(dispatcher)

    dispatcher._reset_overloads = reset
