"""What kfuse asks of LLVM. All of it runs in a worker, and is a `CompileError` if LLVM ends that process."""

from llvmlite import binding

from kfuse import workers
from kfuse.ir import native
from kfuse.ir.model import NVPTX_TRIPLE, Module
from kfuse.ir.native import InvalidIRError as InvalidIRError
from kfuse.ir.native import Machine, Pipeline
from kfuse.ir.printer import print_module
from kfuse.ir.reader import read_printed


def version() -> str:
    return ".".join(map(str, binding.llvm_version_info))


def warm_up(count: int = 1) -> None:
    """Get workers ready in the background, since LLVM will be needed soon."""
    workers.warm_up(native.initialize, count)


def reprint(source: str | bytes) -> str:
    """Return IR text or bitcode, of any dialect that LLVM can upgrade, verified and as this LLVM prints it."""
    return workers.call(native.reprint, source)


def read(source: str | bytes) -> Module:
    """Return the model of anything that `reprint` takes. Raises `InvalidIRError` if LLVM rejects it."""
    return read_printed(reprint(source))


def run_passes(source: Module | str, *passes: str) -> Module:
    """Return an NVPTX module after the passes that llvmlite calls `add_<name>_pass`."""
    return read_printed(workers.call(native.transform, _text(source), _nvptx("sm_90", 80), Pipeline(passes)))


def emit_ptx(source: Module | str, architecture: str, ptx_version: int, *, optimize: bool = True) -> str:
    """Return a module's PTX. `ptx_version` is written as LLVM's features write it: 88 for 8.8."""
    pipeline = Pipeline(level=3 if optimize else None)
    return workers.call(native.emit_assembly, _text(source), _nvptx(architecture, ptx_version), pipeline)


def _nvptx(architecture: str, ptx_version: int) -> Machine:
    return Machine(NVPTX_TRIPLE, architecture, f"+ptx{ptx_version}")


def _text(source: Module | str) -> str:
    return source if isinstance(source, str) else print_module(source)
