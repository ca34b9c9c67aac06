"""Compiles many programs at once."""

import numbers
import os
import re
from collections.abc import Iterable
from typing import TypeAlias

from kfuse import workers
from kfuse.errors import CompileError
from kfuse.frontends import sources
from kfuse.frontends.cuda.declarations import without_comments
from kfuse.frontends.llvm_ir import is_bitcode
from kfuse.frontends.program import Program

Item: TypeAlias = str | bytes | os.PathLike[str]

_ONLY_IN_SOURCE = re.compile(r"[\n;{]|^\s*$")
_PTX = re.compile(r"\s*\.version\s")
_LLVM = re.compile(r'^[ \t]*(?:define [^\n@]*@|target triple = ")', re.MULTILINE)
_MOST_LISTED = 10


class SomeFailedError(CompileError):
    """Some items of `compile_all` do not compile. `log`, `file` and `line` are those of the first."""

    programs: list[Program | None]
    """In the order of the items, with None for each that failed."""


def compile_all(items: Iterable[Item], *, jobs: int | None = None) -> list[Program]:
    """Compile paths and source strings in `jobs` processes, by default one for each core. Return programs in order.

    A string with a line break, a semicolon or a brace is CUDA C++, PTX or LLVM IR, and any other a path. If some items
    fail, the rest are still compiled, and are the `programs` of the `CompileError`.
    """
    if isinstance(items, str | bytes | bytearray) or not isinstance(items, Iterable):
        raise CompileError(f"compile_all takes a list of paths and source strings, not a {type(items).__name__}")
    jobs = None if jobs is None else _checked_jobs(jobs)
    listed = list(items)
    outcomes = workers.run_each(_compile, listed, jobs)
    failures = {position: each for position, each in enumerate(outcomes) if isinstance(each, Exception)}
    if not failures:
        return [each for each in outcomes if isinstance(each, Program)]
    error = _summary(failures, listed)
    error.programs = [each if isinstance(each, Program) else None for each in outcomes]
    raise error from next((each for each in failures.values() if not isinstance(each, CompileError)), None)


def _checked_jobs(jobs: object) -> int:
    if isinstance(jobs, bool) or not isinstance(jobs, numbers.Integral) or jobs < 1:
        raise CompileError(f"jobs must be a positive integer, or None for one on each core, and not {jobs!r}")
    return int(jobs)


def _is_path(item: object) -> bool:
    return isinstance(item, os.PathLike) or (isinstance(item, str) and not _ONLY_IN_SOURCE.search(item))


def _compile(item: Item) -> Program:
    if isinstance(item, os.PathLike) or (isinstance(item, str) and _is_path(item)):
        return Program.from_file(item)
    if is_bitcode(item):
        return Program.from_llvm(item)
    text = sources.decode(item, "the source")
    code = without_comments(text)
    if _PTX.match(code):
        return Program.from_ptx(text)
    return Program.from_llvm(text) if _LLVM.search(code) else Program.from_cuda(text)


def _summary(failures: dict[int, Exception], items: list[Item]) -> SomeFailedError:
    lines = [f"{len(failures)} of {len(items)} items failed, and the others are in this error's `programs`"]
    for position, failure in list(failures.items())[:_MOST_LISTED]:
        path = f" ({items[position]!s})" if _is_path(items[position]) else ""
        lines.append(f"item {position}{path}: {failure if isinstance(failure, CompileError) else repr(failure)}")
    if rest := list(failures)[_MOST_LISTED:]:
        lines.append(f"and likewise the items {', '.join(map(str, rest))}")
    first = next(iter(failures.values()))
    if not isinstance(first, CompileError):
        return SomeFailedError("\n".join(lines))
    return SomeFailedError("\n".join(lines), log=first.log, file=first.file, line=first.line)
