"""LLVM's parser, optimiser and code generators, through llvmlite."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from llvmlite import binding

from kfuse.ir.model import NVPTX_TRIPLE, Module
from kfuse.ir.printer import print_module
from kfuse.ir.reader import read_printed

Machine = Any
"""An llvmlite target machine."""


class InvalidIRError(ValueError):
    """LLVM's parser or verifier rejected a module. The text is LLVM's message."""


def version() -> str:
    return ".".join(map(str, binding.llvm_version_info))


@functools.cache
def _initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@functools.cache
def nvptx_machine(architecture: str = "sm_90", ptx_version: int = 80) -> Machine:
    _initialize()
    target = binding.Target.from_triple(NVPTX_TRIPLE)
    return target.create_target_machine(architecture, f"+ptx{ptx_version}", opt=3, codemodel="default")


@functools.cache
def host_machine() -> Machine:
    _initialize()
    target, features = binding.Target.from_default_triple(), binding.get_host_cpu_features().flatten()
    return target.create_target_machine(binding.get_host_cpu_name(), features, opt=3, reloc="pic", codemodel="small")


@contextmanager
def parsed(source: Module | str | bytes, machine: Machine | None = None) -> Iterator[Any]:
    """Yield a verified llvmlite module, from the model, text or bitcode, in a context of its own."""
    _initialize()
    if isinstance(source, Module):
        source = print_module(source)
    parse = binding.parse_assembly if isinstance(source, str) else binding.parse_bitcode
    with closing(binding.create_context()) as context:  # freed after its module, or LLVM segfaults
        try:
            module = parse(source, context)
        except RuntimeError as error:
            raise InvalidIRError(str(error)) from None
        with closing(module):
            if machine is not None:
                module.triple, module.data_layout = machine.triple, str(machine.target_data)
            try:
                module.verify()
            except RuntimeError as error:
                raise InvalidIRError(str(error)) from None
            yield module


def read(source: str | bytes) -> Module:
    """Return the model of IR text or bitcode in any dialect that LLVM can upgrade."""
    with parsed(source) as module:
        return read_printed(str(module))


def run_passes(module: Module, *passes: str) -> Module:
    """Return an NVPTX module after the passes that llvmlite calls `add_<name>_pass`."""
    machine = nvptx_machine()
    with parsed(module, machine) as native:
        apply_passes(native, machine, *passes)
        return read_printed(str(native))


def apply_passes(native: Any, machine: Machine, *passes: str) -> None:
    """Run the named passes on a module from `parsed`."""
    with _pass_builder(machine, 2) as builder, _freeing(binding.create_new_module_pass_manager()) as manager:
        for name in passes:
            getattr(manager, f"add_{name}_pass")()
        manager.run(native, builder)


def optimize(native: Any, machine: Machine, level: int = 3, *, vectorize: bool = False) -> None:
    """Run LLVM's standard pipeline on a module from `parsed`."""
    with _pass_builder(machine, level, vectorize) as builder, _freeing(builder.getModulePassManager()) as manager:
        manager.run(native, builder)


@contextmanager
def _freeing(manager: Any) -> Iterator[Any]:
    """In llvmlite 0.50, closing a pass manager frees nothing: one base class hides the other's `_dispose`."""
    try:
        yield manager
    finally:
        binding.newpassmanagers.NewPassManager._dispose(manager)
        manager.detach()


def _pass_builder(machine: Machine, level: int, vectorize: bool = False) -> Any:
    options = binding.create_pipeline_tuning_options(speed_level=level)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = vectorize
    return closing(binding.create_pass_builder(machine, options))


def emit_ptx(source: Module | str, architecture: str, ptx_version: int) -> str:
    """Return the PTX of a module, after LLVM's standard pipeline."""
    machine = nvptx_machine(architecture, ptx_version)
    with parsed(source, machine) as native:
        optimize(native, machine)
        return str(machine.emit_assembly(native))
