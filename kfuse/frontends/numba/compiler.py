"""Asks Numba for a kernel's LLVM IR, with or without a GPU."""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NoReturn

from kfuse.errors import CompileError, LaunchError
from kfuse.frontends.numba.forms import Form, Untakeable
from kfuse.frontends.numba.internals import NARROW_FLOATS, find, name_of, private_modules
from kfuse.frontends.numba.signatures import choose_signature, converted, type_of

_CAPABILITY = (9, 0)  # Numba wants one, but only passes it on to NVVM
_IR_VERSION = (2, 0, 3, 1)  # what libNVVM would answer
_RESHAPE_FILE = "reshape_funcs.cu"
_CONFIGURED = "its code depends on the launch's configuration"


@dataclass(frozen=True)
class Code:
    """What Numba would hand to NVVM."""

    modules: tuple[str, ...]
    shims: tuple[str, ...]
    """The parts of Numba itself that are in CUDA C++, and that the modules may call."""
    entry: str
    """The kernel's symbol."""
    names: tuple[str, ...]
    """Those of the function's parameters."""
    forms: tuple[Form, ...]
    """Those of the arguments, with the conversions that an explicit signature asks for."""
    fastmath: bool
    launch_bounds: tuple[int, ...]
    max_registers: int | None


def compile_for(dispatcher: Any, forms: Sequence[Form]) -> Code:
    """Return a kernel's code for some arguments. Raise `Untakeable` if only Numba can run it."""
    numba, name, options = private_modules(), name_of(dispatcher), dispatcher.targetoptions
    names = tuple(dispatcher.py_func.__code__.co_varnames[: dispatcher.py_func.__code__.co_argcount])
    if options.get("device"):
        raise LaunchError(f"{name} is a device function, and cannot be launched: call it from a kernel")
    if cause := _obstacle_in_options(dispatcher):
        raise Untakeable.because(name, cause)
    if len(forms) != len(names):
        raise LaunchError(f"{name}({', '.join(names)}) takes {len(names)} arguments, and was given {len(forms)}")
    try:
        given = tuple(map(type_of, forms))
    except (numba.errors.NumbaError, NotImplementedError, ValueError) as error:
        raise Untakeable.because(name, f"Numba has no type for an argument: {error}") from None

    with numba.dispatcher.global_compiler_lock:
        declared = given if dispatcher._can_compile else choose_signature(dispatcher, given)
        forms = tuple(converted(dispatcher, *pair) for pair in zip(forms, declared, strict=True))
        # What Numba has compiled already holds the values that global variables had then.
        library = getattr(dispatcher.overloads.get(declared), "_codelibrary", None) or _compile(dispatcher, declared)
        if cause := _obstacle_in_library(library):
            raise Untakeable.because(name, cause)
        library = _through_disk_cache(dispatcher, declared) or library
        modules = tuple(map(numba.nvvm.llvm_replace, dict.fromkeys(library.llvm_strs)))
    bounds = options.get("launch_bounds") or ()
    bounds = (bounds,) if isinstance(bounds, int) else tuple(bounds)
    fastmath = bool(options.get("fastmath"))
    max_registers = options.get("max_registers")
    return Code(modules, _shims(library), library._entry_name, names, forms, fastmath, bounds, max_registers)


def _through_disk_cache(dispatcher: Any, arguments: tuple[Any, ...]) -> Any:
    """With `cache=True`, Numba's code may hold the values that global variables had in an earlier process."""
    if dispatcher.stats.cache_path is None or not find("").is_available():
        return None
    try:
        return dispatcher.compile(arguments)._codelibrary
    except Exception:  # some kernels cannot be saved, so there is no earlier code
        return None


def _obstacle_in_options(dispatcher: Any) -> str | None:
    options = dispatcher.targetoptions
    if options.get("debug"):
        return "with debug=True it reports exceptions to the host"
    if options.get("extensions"):
        return "it has argument extensions"
    if options.get("link"):
        return "it links other files"
    if dispatcher._launch_config_sensitive:
        return _CONFIGURED
    return None


def _obstacle_in_library(library: Any) -> str | None:
    if library.use_cooperative:
        return "it uses cooperative groups, which need a cooperative launch"
    if any(hasattr(each, "__cuda_array_interface__") for each in library.referenced_objects.values()):
        return "it uses a device array that is not an argument; pass that array instead"
    if not library._linking_files <= {*_narrow_float_shims(), str(_reshape_file())}:
        return "it links other files"
    return None


def _shims(library: Any) -> tuple[str, ...]:
    sources = [shim.data for shim in _narrow_float_shims() if shim in library._linking_files]
    if any(name in module for name in private_modules().dispatcher.reshape_funcs for module in library.llvm_strs):
        sources.append(_reshape_file().read_text())
    return tuple(sources)


def _narrow_float_shims() -> list[Any]:
    return [getattr(private_modules(), name).shim_obj for name in NARROW_FLOATS]


def _reshape_file() -> Path:
    return Path(private_modules().dispatcher.__file__).absolute().with_name(_RESHAPE_FILE)


def _compile(dispatcher: Any, arguments: tuple[Any, ...]) -> Any:
    """Run Numba's compiler as far as LLVM IR, and return its library of modules. The dispatcher learns nothing."""
    numba, options, function = private_modules(), dispatcher.targetoptions, dispatcher.py_func
    fastmath, configuration = options.get("fastmath", False), _Configuration()
    try:
        with _apart_from_the_gpu(configuration):
            result = numba.compiler.compile_cuda(
                function,
                numba.types.void,
                arguments,
                forceinline=options.get("forceinline", False),
                fastmath=fastmath,
                nvvm_options={"fastmath": fastmath, "opt": 3 if options.get("opt") else 0},
                cc=_CAPABILITY,
            )
    except Exception as error:  # users' extensions run here too, and may raise anything
        if configuration.was_read:
            raise Untakeable.because(name_of(dispatcher), _CONFIGURED) from None
        file, line = _place_of(error, function.__code__)
        message = f"Numba cannot compile {name_of(dispatcher)}({', '.join(map(str, arguments))}):\n{error}"
        raise CompileError(message, log=str(error), file=file, line=line) from error
    if configuration.was_read:
        raise Untakeable.because(name_of(dispatcher), _CONFIGURED)
    library = result.library
    library._entry_name = result.fndesc.llvm_func_name
    numba.compiler.kernel_fixup(library.get_function(library._entry_name), False)
    return library


def _place_of(error: Exception, code: CodeType) -> tuple[str, int]:
    """Return the first line in the kernel's file that a message shows. Numba gives paths relative to here."""
    for file, line in re.findall(r'^File "(.*)", line (\d+):', str(error), re.MULTILINE):
        if Path(file).name == Path(code.co_filename).name:
            return code.co_filename, int(line)
    return code.co_filename, code.co_firstlineno


class _Configuration:
    """Stands for the launch's grid and block, which extensions may read while a kernel is compiled."""

    was_read = False

    def _is_kernel_launch_config_sensitive(self) -> bool:
        return False

    def __getattr__(self, name: str) -> NoReturn:
        self.was_read = True
        raise AttributeError(name)


@contextmanager
def _apart_from_the_gpu(configuration: _Configuration) -> Iterator[None]:
    """Answer what Numba would ask of a GPU, of the launch, and of libNVVM, which it needs only for two constants."""
    numba = private_modules()
    with ExitStack() as stack:
        device = SimpleNamespace(compute_capability=_CAPABILITY)
        stack.enter_context(_answering(numba.dispatcher, "get_current_device", device))
        stack.enter_context(_answering(numba._dispatcher, "get_current_launch_config", configuration))
        try:
            numba.nvvm.NVVM()
        except Exception:  # each loader has an error of its own
            nvvm = SimpleNamespace(data_layout=numba.nvvm._datalayout, get_ir_version=lambda: _IR_VERSION)
            stack.enter_context(_answering(numba.nvvm, "NVVM", nvvm))
        yield


@contextmanager
def _answering(module: Any, function: str, answer: object) -> Iterator[None]:
    """Make a function return `answer` on this thread. Numba's compiler lock must be held."""
    original, thread = getattr(module, function), threading.get_ident()
    setattr(module, function, lambda: answer if threading.get_ident() == thread else original())
    try:
        yield
    finally:
        setattr(module, function, original)
