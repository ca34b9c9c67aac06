"""LLVM's parser, optimiser and code generators. They may end the process, so they are run in a worker."""

import functools
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from llvmlite import binding

_SEARCHED_BLOCKS, _SEARCHED_BLOCKS_BY_DEFAULT = 32, 200  # the default is that of LLVM 22


class InvalidIRError(ValueError):
    """LLVM's parser or verifier rejected a module. The text is LLVM's message."""


class Machine(NamedTuple):
    """What to generate code for, in the words of llvmlite's `create_target_machine`."""

    triple: str
    cpu: str
    features: str
    opt: int = 3
    reloc: str = "default"
    codemodel: str = "default"


class Pipeline(NamedTuple):
    passes: tuple[str, ...] = ()
    """Those that llvmlite calls `add_<name>_pass`."""
    level: int | None = None
    """Of LLVM's standard pipeline, if that is to follow."""
    vectorize: bool = False


def reprint(source: str | bytes) -> str:
    try:
        with parsed(source) as module:
            return str(module)
    except UnicodeDecodeError:  # LLVM prints the names of attributes, and its messages, without escapes
        raise InvalidIRError("it has a name that is not UTF-8") from None


def transform(source: str, machine: Machine, pipeline: Pipeline) -> str:
    with _transformed(source, machine, pipeline) as module:
        return str(module)


def emit_assembly(source: str, machine: Machine, pipeline: Pipeline) -> str:
    with _searching_nearby(), _transformed(source, machine, pipeline) as module:
        return str(target_machine(machine).emit_assembly(module))


def emit_object(source: str, machine: Machine, pipeline: Pipeline) -> bytes:
    with _transformed(source, machine, pipeline) as module:
        return bytes(target_machine(machine).emit_object(module))


@functools.cache
def initialize() -> None:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()


@functools.cache
def target_machine(machine: Machine) -> Any:
    initialize()
    settings = machine._asdict()
    return binding.Target.from_triple(settings.pop("triple")).create_target_machine(**settings)


@contextmanager
def parsed(source: str | bytes, machine: Machine | None = None) -> Iterator[Any]:
    """Yield a verified llvmlite module, from text or bitcode, in a context of its own."""
    initialize()
    parse = binding.parse_assembly if isinstance(source, str) else binding.parse_bitcode
    with closing(binding.create_context()) as context:  # freed after its module, or LLVM segfaults
        try:
            module = parse(source, context)
        except RuntimeError as error:
            raise InvalidIRError(str(error)) from None
        with closing(module):
            if machine is not None:
                module.triple, module.data_layout = machine.triple, str(target_machine(machine).target_data)
            try:
                module.verify()
            except RuntimeError as error:
                raise InvalidIRError(str(error)) from None
            yield module


@contextmanager
def _transformed(source: str, machine: Machine, pipeline: Pipeline) -> Iterator[Any]:
    with parsed(source, machine) as module:
        if pipeline.passes:
            with _pass_builder(machine, 2) as builder, _freeing(binding.create_new_module_pass_manager()) as manager:
                for name in pipeline.passes:
                    getattr(manager, f"add_{name}_pass")()
                manager.run(module, builder)
        if pipeline.level is not None:
            with (
                _pass_builder(machine, pipeline.level, pipeline.vectorize) as builder,
                _freeing(builder.getModulePassManager()) as manager,
            ):
                manager.run(module, builder)
        yield module


@contextmanager
def _searching_nearby() -> Iterator[None]:
    """Bound how many blocks GVN searches for an earlier access to the address of each load.

    NVPTX runs GVN three times, and with LLVM's own bound that takes most of the time of a kernel with many branches.
    EarlyCSE still removes a plainly repeated load from further away. The option is global, so it is set back.
    """
    binding.set_option("kfuse", f"-memdep-block-number-limit={_SEARCHED_BLOCKS}")
    try:
        yield
    finally:
        binding.set_option("kfuse", f"-memdep-block-number-limit={_SEARCHED_BLOCKS_BY_DEFAULT}")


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
    return closing(binding.create_pass_builder(target_machine(machine), options))
