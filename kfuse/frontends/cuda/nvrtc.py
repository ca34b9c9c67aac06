"""CUDA C++ to PTX, in memory. NVRTC runs in a worker, since it may crash, run on or take all memory."""

import ctypes
import functools
import os
import re
import resource
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kfuse import workers
from kfuse.errors import CompileError

MOST_MEMORY = min(8 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
"""What one compilation may take, in bytes. Thirty lines of macros can ask for any amount."""

_DEFAULT_CAPABILITY = 90
_ARCHITECTURE = re.compile(r"--?(?:arch|gpu-architecture)\b")
_MAY_LOOP = re.compile(r'\b(?:for|while)\b|#\s*include\s*"')
_TO_OPTIMIZER, _UNROLL = "-Xnvvm=-Xopt", "-Xnvvm=-unroll-runtime"
_REJECTED = re.compile(r"-Xnvvm|-Xopt|unroll-runtime")
_OUT_OF_MEMORY = re.compile(r"(?:error|ERROR): out of memory|NVRTC_ERROR_OUT_OF_MEMORY|std::bad_alloc")


@dataclass(frozen=True)
class Unit:
    """Everything that one compilation reads."""

    source: str
    file: str
    headers: Mapping[str, str]
    options: tuple[str, ...]

    @property
    def names_an_architecture(self) -> bool:
        return any(map(_ARCHITECTURE.match, self.options))


@dataclass(frozen=True)
class Output:
    ptx: str
    log: str
    symbols: dict[str, str]
    """The mangled name of each name expression."""
    cubin: bytes = b""
    """If the options name a real architecture."""


@dataclass(frozen=True)
class _Job:
    """What a worker is sent."""

    unit: Unit
    capability: int | None
    """That of the GPU, unless the options choose an architecture."""
    options: list[str]
    unrolling: list[str] | None
    """More options, or None if only the front end is to run."""
    expressions: tuple[str, ...]
    most_memory: int


def warm_up(count: int = 1) -> None:
    """Have workers load NVRTC in the background."""
    workers.warm_up(_version, count)


def version() -> tuple[int, int]:
    """Return the CUDA release of the copy that workers load, which need not be one that this process has loaded."""
    return workers.call(_version)


def library_path() -> str | None:
    """Return the file of the copy that workers load, or None if there is none."""
    return workers.call(_library_path)


def compile_unit(unit: Unit, expressions: Sequence[str] = (), *, check_only: bool = False) -> Output:
    """Compile a unit. With `check_only`, stop after the C++ front end, which is enough to get the symbols."""
    capability = None if unit.names_an_architecture else default_capability()
    options = [*unit.options, *(f"-I{folder}" for folder in toolkit_includes())]
    options.append("--no-cache")  # NVRTC's own cache would have the worker start the driver
    job = _Job(unit, capability, options, None if check_only else _unrolling(unit), tuple(expressions), MOST_MEMORY)
    try:
        return workers.call(_run, job)
    except CompileError as error:
        error.file = error.file or unit.file
        if _OUT_OF_MEMORY.search(error.log):
            error.args = (f"{error}\nNVRTC ran out of memory, of which it may take {MOST_MEMORY >> 20:,} MiB",)
        raise


def compile_as_given(unit: Unit, expressions: Sequence[str]) -> Output:
    """Compile as another library has, with no option that changes the code."""
    unrolling = [_TO_OPTIMIZER, f"{_UNROLL}=true"]
    return workers.call(
        _run, _Job(unit, None, [*unit.options, "--no-cache"], unrolling, tuple(expressions), MOST_MEMORY)
    )


def default_capability() -> int:
    """Return what is compiled for, unless the options choose an architecture."""
    return first_gpu_capability() or _DEFAULT_CAPABILITY


def is_exhausted(error: CompileError) -> bool:
    """Whether NVRTC died or ran out of memory, as it would again on much the same source."""
    return isinstance(error, workers.WorkerDiedError) or bool(_OUT_OF_MEMORY.search(error.log))


def _unrolling(unit: Unit) -> list[str]:
    """Return options that keep NVRTC from unrolling loops of unknown length, which would hide them from fusion.

    The setting is one of LLVM's globals inside NVRTC and outlasts a compilation, so each one states it, either way.
    """
    has_loop = any(map(_MAY_LOOP.search, (unit.source, *unit.headers.values())))
    return [_TO_OPTIMIZER, f"{_UNROLL}={'false' if has_loop else 'true'}"]


def _version() -> tuple[int, int]:
    _, major, minor = _api().nvrtcVersion()
    return major, minor


def _library_path() -> str | None:
    """Load NVRTC to find its file. A function of this package runs in a worker that will need NVRTC anyway."""
    from kfuse.cache import toolkit  # slow to import, and needed once for each installation

    return toolkit.load("nvrtc")


def _run(job: _Job) -> Output:
    options = [*([] if job.capability is None else [_architecture(job.capability)]), *job.options]
    with _limited_memory(job.most_memory):
        if job.unrolling is None:
            return _compile(job.unit, [*options, "--fdevice-syntax-only"], job.expressions)
        return _compile_to_ptx(job.unit, options, job.unrolling, job.expressions)


@contextmanager
def _limited_memory(most: int) -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if workers.in_worker() and not 0 <= soft <= most:  # never in the user's process, nor above the user's own limit
        resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
    try:
        yield
    except MemoryError:
        raise CompileError("NVRTC's output cannot be read", log="error: out of memory") from None
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _compile_to_ptx(unit: Unit, options: Sequence[str], unrolling: Sequence[str], expressions: Sequence[str]) -> Output:
    try:
        output = _compile(unit, [*options, *unrolling], expressions)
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
        cubin = _fetch_bytes(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN, program)
        return Output(_fetch(api.nvrtcGetPTXSize, api.nvrtcGetPTX, program), log, symbols, cubin)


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
    return _fetch_bytes(get_size, get, program).rstrip(b"\0").decode(errors="replace")


def _fetch_bytes(get_size: Any, get: Any, program: Any) -> bytes:
    buffer = bytearray(get_size(program)[1] or 0)
    if buffer:
        get(program, buffer)
    return bytes(buffer)


def _failure(unit: Unit, log: str) -> CompileError:
    found = re.search(r"^(.+?)\((\d+)\): (?:catastrophic )?error", log, re.MULTILINE)
    file, line = (found[1], int(found[2])) if found else (unit.file, None)
    return CompileError(f"{unit.file} does not compile:\n{log}", log=log, file=file, line=line)


def _architecture(wanted: int) -> str:
    """Return the option for the newest compute capability that NVRTC knows and the GPU runs."""
    supported: list[int] = sorted(_api().nvrtcGetSupportedArchs()[1])
    return f"-arch=compute_{max((each for each in supported if each <= wanted), default=supported[0])}"


@functools.cache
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
