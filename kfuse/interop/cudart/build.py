"""Compiles each of a program's sources with nvcc, and links the objects into an executable.

nvcc runs its tools through a shell, so it sees only fixed file names. The user's paths and macros reach the
preprocessor in a file of options, and the source through an `#include`.
"""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kfuse.cache import Shelf, digest, installation, store
from kfuse.errors import CompileError
from kfuse.interop.cudart import linking
from kfuse.interop.cudart.inputs import Input
from kfuse.interop.cudart.options import parse_options
from kfuse.interop.cudart.target import Target
from kfuse.interop.driver import start

_ROLLED_LOOPS = "-Xcicc=--Xopt=-unroll-runtime=false"
"""As for NVRTC: unrolling a loop whose trip count is unknown would hide it from fusion."""


class Compiled(NamedTuple):
    code: bytes
    """An object file."""
    log: str
    """The compiler's warnings."""


_COMPILATIONS: Shelf[Compiled] = Shelf("nvcc", Compiled)


class Build:
    """All files are made in `folder`."""

    def __init__(self, options: Sequence[str], target: Target, folder: Path) -> None:
        self._options, self._target, self._folder = parse_options(options, target.capability), target, folder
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
        """Run nvcc, unless the disk cache has its output for the same preprocessed text."""
        options, folder, file = self._options, self._folder, f"program.{source.language}"
        folder.joinpath(file).write_bytes(os.fsencode(_include(source.path)))
        words = list(options.preprocessor)
        if "=" not in source.name:  # the option has no way to escape one
            words.append(f"-fmacro-prefix-map={source.path}={source.name}")  # so that __FILE__ is the name as given
        folder.joinpath("options").write_bytes(os.fsencode("\n".join(map(_quoted, words))))
        command = [self._nvcc, *self._architectures(), "-Xcompiler=@options", _ROLLED_LOOPS, *options.nvcc, file]
        key = self._key(command, source) if store.is_on() else None
        if key and (found := _COMPILATIONS.get(key)):
            return found
        log = self._run([*command, "-c"], source, "compile")
        compiled = Compiled(folder.joinpath("program.o").read_bytes(), log)
        if key and key == self._key(command, source):  # or else a file was edited meanwhile
            _COMPILATIONS.put(key, compiled)
        return compiled

    def _architectures(self) -> list[str]:
        """Fusion needs PTX. A GPU gets machine code too, since its driver may be too old for that PTX."""
        asked, own = self._options.capability, str(self._target.capability)
        machine_code = "" if self._target.emulated else f",sm_{asked if asked.rstrip('af') == own else own}"
        return [f"-arch=compute_{asked}", f"-code=compute_{asked}{machine_code}"]

    def _key(self, command: list[str], source: Input) -> str:
        """Stands for the tools, and for the text that the device's and the host's compiler would each read."""
        texts = []
        for side in ([], ["-Xcompiler=-U__CUDA_ARCH__"]) if source.language == "cu" else ([],):
            self._run([*command, *side, "-E", "-o", "preprocessed.ii"], source, "compile")
            texts.append(self._folder.joinpath("preprocessed.ii").read_bytes().replace(os.fsencode(self._folder), b""))
        tools = [installation.stamp(each) for each in (self._nvcc, self._compiler)], installation.packages()
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
        return digest(command, source.name, tools, settings, [hashlib.sha256(text).hexdigest() for text in texts])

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
        libraries = linking.libraries(self._options.linker, self._nvcc, bool(self._target.emulated))
        self._run(
            [self._compiler, "-pthread", *map(str, ordered), *folders, *libraries, "-o", "program"], first, "link"
        )
        if not os.access(program := self._folder / "program", os.X_OK):
            raise CompileError(f"the program cannot be run from {self._folder.parent}: TMPDIR must allow code to run")
        return program

    def _symbols(self, files: Sequence[Path], which: str, about: Input) -> set[str]:
        commands = ([self._nm, "-gPD" if linking.is_shared(file) else "-gP", which, str(file)] for file in files)
        return {name for each in commands for name in re.findall(r"^\w+", self._run(each, about, "link"), re.MULTILINE)}

    def _run(self, command: list[str], source: Input, verb: str) -> str:
        """Run a tool and return what it printed. `verb` says in an error what the source does not do."""
        environment = os.environ | {"TMPDIR": "."}  # nvcc would show the shell its path
        done = subprocess.run(
            command, cwd=self._folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        log = os.fsdecode(done.stdout + done.stderr).replace('"program.cu"', f'"{source.path}"')
        log = log.replace(str(source.path), source.name).strip()
        if done.returncode:
            found = re.search(r"^(.+?)(?:\((\d+)\)|:(\d+):\d+): (?:catastrophic |fatal )?error", log, re.MULTILINE)
            file, line = (found[1], int(found[2] or found[3])) if found else (source.name, None)
            raise CompileError(f"{source.name} does not {verb}:\n{log}", log=log, file=file, line=line)
        return log


def find_nvcc() -> str | None:
    """Prefer the wheel's to the system's."""
    from cuda.pathfinder import find_nvidia_binary_utility

    found: str | None = find_nvidia_binary_utility("nvcc")
    return found or shutil.which("nvcc")


def find_tools() -> tuple[str, str, str]:
    """Return nvcc, g++ and nm."""
    nvcc, compiler, nm = find_nvcc(), shutil.which("g++"), shutil.which("nm")
    if nvcc and compiler and nm:
        return nvcc, compiler, nm
    missing = [] if nvcc else ["nvcc (pip install 'kfuse[run]')"]
    missing += [] if compiler and nm else ["g++ and binutils (from the system's packages, such as apt install g++)"]
    raise CompileError(f"running a whole CUDA program needs {' and '.join(missing)}")


def _include(source: Path) -> str:
    """Return the line that includes a file. Its name can have no escapes, so it gets brackets that it does not hold."""
    for opening, closing in ('""', "<>"):
        if not {closing, "\n", "\r"} & set(str(source)):
            return f"#include {opening}{source}{closing}\n"
    raise CompileError(f"the preprocessor cannot name the file {str(source)!r}: rename it", file=str(source))


def _quoted(word: str) -> str:
    """Return a word as g++ reads it from a file of options."""
    return '"' + word.replace("\\", "\\\\").replace('"', '\\"') + '"'
