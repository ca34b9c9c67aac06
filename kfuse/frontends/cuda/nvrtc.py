"""CUDA C++ to PTX, in memory. NVRTC is loaded on first use.

A lone program is compiled in this process, which is quicker than waiting for a worker. Several are compiled in workers.
"""

import ctypes
import functools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfuse import workers
from kfuse.errors import CompileError

_DEFAULT_CAPABILITY = 90
_ARCHITECTURE = re.compile(r"--?(?:arch|gpu-architecture)\b")
_MAY_LOOP = re.compile(r'\b(?:for|while)\b|#\s*include\s*"')
_TO_OPTIMIZER, _UNROLL = "-Xnvvm=-Xopt", "-Xnvvm=-unroll-runtime"
_REJECTED = re.compile(r"-Xnvvm|-Xopt|unroll-runtime")


@dataclass(frozen=True)
class Unit:
    """Everything that one compilation reads."""

    source: str
    file: str
    headers: Mapping[str, str]
    options: tuple[str, ...]


@dataclass(frozen=True)
class Output:
    ptx: str
    log: str
    symbols: dict[str, str]
    """The mangled name of each name expression."""


class _RolledLoops:
    """Keeps NVRTC from unrolling loops whose trip count is unknown, which would hide them from fusion.

    The setting is one of LLVM's globals inside NVRTC. It outlasts the compilation, and would change what CuPy and Numba
    get, so the last compilation to finish sets it back by compiling nothing.
    """

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0

    @contextmanager
    def options(self, architecture: Sequence[str]) -> Iterator[list[str]]:
        with self._lock:
            self._users += 1
        try:
            yield [_TO_OPTIMIZER, f"{_UNROLL}=false"]
        finally:
            with self._lock, suppress(CompileError):
                self._users -= 1
                if not self._users:
                    _compile(Unit("", "reset", {}, ()), [*architecture, "--no-cache", _TO_OPTIMIZER, f"{_UNROLL}=true"])


_rolled_loops = _RolledLoops()


def compile_unit(unit: Unit, expressions: Sequence[str] = (), *, check_only: bool = False) -> Output:
    """Compile a unit. With `check_only`, stop after the C++ front end, which is enough to get the symbols."""
    options = [*_default_options(unit.options), *unit.options, *(f"-I{folder}" for folder in toolkit_includes())]
    if workers.in_batch():  # NVRTC's own cache would have each worker start the driver
        return workers.call(_compile_with, unit, [*options, "--no-cache"], tuple(expressions), check_only)
    return _compile_with(unit, options, expressions, check_only)


def _compile_with(unit: Unit, options: Sequence[str], expressions: Sequence[str], check_only: bool) -> Output:
    if check_only:
        return _compile(unit, [*options, "--fdevice-syntax-only"], expressions)
    if any(map(_MAY_LOOP.search, (unit.source, *unit.headers.values()))):
        with _rolled_loops.options(_architecture_options(options)) as rolled:
            try:
                output = _compile(unit, [*options, *rolled], expressions)
                if output.ptx and not _REJECTED.search(output.log):
                    return output
            except CompileError as error:
                if not _REJECTED.search(error.log):  # the setting is undocumented, so any release may lack it
                    raise
    output = _compile(unit, options, expressions)
    if not output.ptx:
        raise CompileError(
            f"NVRTC made no PTX of {unit.file} with the options {' '.join(unit.options)}", log=output.log
        )
    return output


def _compile(unit: Unit, options: Sequence[str], expressions: Sequence[str] = ()) -> Output:
    api = _api()
    with _program(unit) as program:
        for expression in expressions:
            api.nvrtcAddNameExpression(program, expression.encode())
        (status,) = api.nvrtcCompileProgram(program, len(options), list(map(_bytes, options)))
        log = _fetch(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog, program).strip()
        if status != api.nvrtcResult.NVRTC_SUCCESS:
            raise _failure(unit, log or status.name)
        lowered = {expression: api.nvrtcGetLoweredName(program, expression.encode())[1] for expression in expressions}
        symbols = {expression: symbol.decode() for expression, symbol in lowered.items() if symbol}
        return Output(_fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX, program), log, symbols)


@functools.cache
def _api() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError, OSError) as error:
        raise CompileError(f"CUDA C++ needs NVRTC: pip install 'cuda-toolkit[nvrtc]' ({error})") from None
    return nvrtc


@contextmanager
def _program(unit: Unit) -> Iterator[Any]:
    names, texts = list(map(_bytes, unit.headers)), list(map(_bytes, unit.headers.values()))
    status, program = _api().nvrtcCreateProgram(_bytes(unit.source), _bytes(unit.file), len(names), texts, names)
    if status != _api().nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"NVRTC cannot take {unit.file}: {status.name}", file=unit.file)
    try:
        yield program
    finally:
        _api().nvrtcDestroyProgram(program)


def _bytes(text: str) -> bytes:
    """A path need not be UTF-8."""
    return text.encode(errors="surrogateescape")


def _fetch(get_size: Any, get: Any, program: Any) -> str:
    buffer = bytearray(get_size(program)[1] or 0)
    if buffer:
        get(program, buffer)
    return buffer.rstrip(b"\0").decode(errors="replace")


def _failure(unit: Unit, log: str) -> CompileError:
    found = re.search(r"^(.+?)\((\d+)\): (?:catastrophic )?error", log, re.MULTILINE)
    file, line = (found[1], int(found[2])) if found else (unit.file, None)
    return CompileError(f"{unit.file} does not compile:\n{log}", log=log, file=file, line=line)


def _default_options(given: Sequence[str]) -> list[str]:
    return [] if any(map(_ARCHITECTURE.match, given)) else [f"-arch=compute_{_capability()}"]


def _architecture_options(options: Sequence[str]) -> list[str]:
    """Return the options that choose the architecture, whose value may be an option of its own."""
    pairs = zip(["", *options], options, strict=False)
    return [option for before, option in pairs if _ARCHITECTURE.match(option) or _ARCHITECTURE.fullmatch(before)]


@functools.cache
def _capability() -> int:
    """Return the newest compute capability that NVRTC knows and the first GPU runs."""
    supported: list[int] = sorted(_api().nvrtcGetSupportedArchs()[1])
    wanted = first_gpu_capability() or _DEFAULT_CAPABILITY
    return max((capability for capability in supported if capability <= wanted), default=supported[0])


def first_gpu_capability() -> int | None:
    """Return a number such as 90, or None if there is no GPU."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
    failed = (  # none of these calls creates a context
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), device)
    )
    return None if failed else 10 * major.value + minor.value


@functools.cache
def toolkit_includes() -> tuple[str, ...]:
    """Return the folders that every compilation searches for headers, after the user's own."""
    from cuda.pathfinder import find_nvidia_header_directory

    folders = [find_nvidia_header_directory("cudart"), find_nvidia_header_directory("cccl")]
    if folders[0] is None or not Path(folders[0], "crt").is_dir():
        folders.append(find_nvidia_header_directory("nvcc"))  # slow, and seldom a folder of its own
    folders.append(str(Path(__file__).with_name("include")))  # stand-ins for the C library's headers
    return tuple(dict.fromkeys(folder for folder in folders if folder))
