"""Keeps NVRTC's output on disk, so that a later process need not even wait for a worker."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from kfuse import workers
from kfuse.cache import Shelf, installation, store, toolkit
from kfuse.frontends.cuda import includes, nvrtc
from kfuse.frontends.cuda.nvrtc import Output, Unit
from kfuse.ir import llvm


class _Compilation(NamedTuple):
    output: Output
    files: dict[str, includes.State]


_COMPILATIONS: Shelf[_Compilation] = Shelf("ptx", _Compilation, Output)


def output_of(unit: Unit, purpose: object, compile_it: Callable[[], Output]) -> Output:
    """Return the stored output, or else compile. `purpose` is whatever `compile_it` depends on beside the unit."""
    if not store.is_on():
        _warm_up()
        return compile_it()
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NVRTC_"))
    key = unit, purpose, settings, _library(), toolkit.search_conditions(), nvrtc.first_gpu_capability()
    if found := _COMPILATIONS.get(key, lambda found: includes.are_unchanged(found.files)):
        return found.output
    _warm_up()
    files, output = _dependencies(unit), compile_it()
    if files is not None and includes.are_unchanged(files):  # or else one was edited while NVRTC ran
        _COMPILATIONS.put(key, _Compilation(output, files))
    return output


@functools.cache
def _library() -> installation.Stamp | None:
    return toolkit.located("nvrtc", nvrtc.library_path)


def _warm_up() -> None:
    nvrtc.warm_up()  # while the headers are found
    llvm.warm_up()  # while NVRTC works


def _dependencies(unit: Unit) -> dict[str, includes.State] | None:
    if workers.in_batch() and "include" in unit.source:  # reading many headers would hold up the other threads
        return workers.call(includes.dependencies, unit, nvrtc.toolkit_includes())
    return includes.dependencies(unit, nvrtc.toolkit_includes())
