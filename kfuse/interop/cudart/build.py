"""Compiles each of a program's sources with nvcc, and links the objects into an executable."""

import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from kfuse.errors import CompileError
from kfuse.frontends.cuda.nvcc import Compiled, Job
from kfuse.frontends.cuda.nvcc import find_nvcc as find_nvcc
from kfuse.interop.cudart import linking
from kfuse.interop.cudart.inputs import Input
from kfuse.interop.cudart.options import for_the_linker, parse_options
from kfuse.interop.cudart.target import Target
from kfuse.interop.driver import start


class Build:
    """The building of one program. All files are made in `folder`."""

    def __init__(self, options: Sequence[str], target: Target, folder: Path) -> None:
        self._options, self._target, self._folder = parse_options(options), target, folder
        self._nvcc, self._compiler, self._nm = find_tools()

    def executable(self, inputs: Sequence[Input]) -> tuple[Path, str]:
        """Return the program, and the compiler's warnings."""
        files, logs = [each.path for each in inputs], []
        for k, source in enumerate(inputs):
            if source.language:
                code, log = self.compile(source)
                files[k] = self._folder / f"{k}.o"
                files[k].write_bytes(code)
                logs.append(log)
        return self._link(files, inputs[0]), "\n".join(filter(None, logs))

    def compile(self, source: Input) -> Compiled:
        assert source.language
        command = [self._nvcc, *self._architectures(), *self._options.nvcc]
        return self._job(source).compile(command, self._options.preprocessor, source.language, "o")

    def _job(self, source: Input) -> Job:
        return Job(source.path, source.name, self._folder)

    def _architectures(self) -> list[str]:
        """Fusion needs PTX. A GPU gets machine code too, since its driver may be too old for that PTX."""
        own = str(self._target.capability)
        asked = self._options.capability or own
        machine_code = "" if self._target.emulated else f",sm_{asked if asked.rstrip('af') == own else own}"
        return [f"-arch=compute_{asked}", f"-code=compute_{asked}{machine_code}"]

    def _link(self, files: Sequence[Path], first: Input) -> Path:
        """Messages name the program after its `first` file."""
        defined = self._symbols(files, "--defined-only", first)
        if "main" not in defined:
            raise CompileError(f"{first.name} has no main function; for kernels alone, use kfuse.Program")
        if self._target.emulated:
            defined |= self._symbols([start.RUNTIME, start.EMULATOR], "--defined-only", first)
            whole = [file for file in files if file.suffix != ".a"]  # the linker takes only what it needs of an archive
            linking.check_calls(self._symbols(whole, "--undefined-only", first) - defined, first.name)
        ordered = sorted(files, key=lambda file: file.suffix != ".o")  # a library serves only what comes before it
        folders = [word for file in files if linking.is_shared(file) for word in linking.searched(file.parent)]
        libraries = linking.libraries(for_the_linker(self._options), self._nvcc, bool(self._target.emulated))
        command = [self._compiler, "-pthread", *map(str, ordered), *folders, *libraries, "-o", "program"]
        self._job(first).run(command, "link")
        if not os.access(program := self._folder / "program", os.X_OK):
            raise CompileError(f"the program cannot be run from {self._folder.parent}: TMPDIR must allow code to run")
        return program

    def _symbols(self, files: Sequence[Path], which: str, about: Input) -> set[str]:
        commands = ([self._nm, "-gPD" if linking.is_shared(file) else "-gP", which, str(file)] for file in files)
        listings = (self._job(about).run(each, "link") for each in commands)
        return {name for each in listings for name in re.findall(r"^\w+", each, re.MULTILINE)}


def find_tools() -> tuple[str, str, str]:
    """Return nvcc, g++ and nm."""
    nvcc, compiler, nm = find_nvcc(), shutil.which("g++"), shutil.which("nm")
    if nvcc and compiler and nm:
        return nvcc, compiler, nm
    missing = [] if nvcc else ["nvcc (pip install 'kfuse[run]')"]
    missing += [] if compiler and nm else ["g++ and binutils (from the system's packages, such as apt install g++)"]
    raise CompileError(f"running a whole CUDA program needs {' and '.join(missing)}")
