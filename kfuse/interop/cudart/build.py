"""Compiles a program into PTX and an object file with nvcc, and links that with kfuse's runtime into a library.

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
from kfuse.interop.cudart.options import parse_options

_ROLLED_LOOPS = "-Xcicc=--Xopt=-unroll-runtime=false"
"""As for NVRTC: unrolling a loop whose trip count is unknown would hide it from fusion."""
_NVIDIA_CALL = re.compile(r"_*(cu(da|blas|blasLt|fft|rand|sparse|solver|dnn|tensor)?|nccl|nvrtc)[A-Z]")
_PER_THREAD = re.compile(r"_pt(sz|ds)$")
"""What `--default-stream per-thread` appends to the names of calls."""
_FEATURES = {
    "__cudaRegisterManagedVar": "__managed__ variables (use cudaMallocManaged)",
    "__cudaRegisterHostVar": "variables that host and device share by address",
}


class Compiled(NamedTuple):
    ptx: str
    host_code: bytes
    log: str
    """The compiler's warnings."""


_COMPILATIONS: Shelf[Compiled] = Shelf("nvcc", Compiled)


class Build:
    """`name` is what messages call the source. All files are made in `folder`."""

    def __init__(self, source: Path, name: str, options: Sequence[str], capability: int, folder: Path) -> None:
        self._source, self._name, self._folder = source.absolute(), name, folder
        self._options = parse_options(options, capability)
        self._nvcc, self._compiler, self._nm = find_tools()

    def compile(self) -> Compiled:
        """Run nvcc, unless the disk cache has its output for the same preprocessed text."""
        options, folder = self._options, self._folder
        folder.joinpath("program.cu").write_bytes(os.fsencode(_include(self._source)))
        words = list(options.preprocessor)
        if "=" not in self._name:  # the option has no way to escape one
            words.append(f"-fmacro-prefix-map={self._source}={self._name}")  # so that __FILE__ is the name as given
        folder.joinpath("options").write_bytes(os.fsencode("\n".join(map(_quoted, words))))
        architecture = f"compute_{options.capability}"
        command = [self._nvcc, f"-arch={architecture}", f"-code={architecture}", "-Xcompiler=-fPIC,@options"]
        command += [_ROLLED_LOOPS, *options.nvcc, "program.cu"]
        key = self._key(command) if store.is_on() else None
        if key and (found := _COMPILATIONS.get(key)):
            return found
        log = self._run([*command, "--keep", "-c"], "compile")
        ptx, host_code = (folder.joinpath(name).read_bytes() for name in ("program.ptx", "program.o"))
        compiled = Compiled(ptx.decode(errors="replace"), host_code, log)
        if key and key == self._key(command):  # or else a file was edited meanwhile
            _COMPILATIONS.put(key, compiled)
        return compiled

    def _key(self, command: list[str]) -> str:
        """Stands for the tools, and for the text that the device's and the host's compiler would each read."""
        texts = []
        for side in ([], ["-Xcompiler=-U__CUDA_ARCH__"]):
            self._run([*command, *side, "-E", "-o", "preprocessed.ii"], "compile")
            texts.append(self._folder.joinpath("preprocessed.ii").read_bytes().replace(os.fsencode(self._folder), b""))
        tools = [installation.stamp(each) for each in (self._nvcc, self._compiler)], installation.packages()
        settings = sorted(item for item in os.environ.items() if item[0].startswith("NVCC_"))
        return digest(command, self._name, tools, settings, [hashlib.sha256(text).hexdigest() for text in texts])

    def link(self, compiled: Compiled, shim: str) -> Path:
        """Return the library. `shim` is the source of the runtime's functions."""
        self._folder.joinpath("program.o").write_bytes(compiled.host_code)
        calls = self._nvidia_calls()
        if missing := sorted({call for call in calls.values() if not re.search(rf"[ *]{call}\(", shim)}):
            names = ", ".join(_FEATURES.get(call, call) for call in missing)
            raise CompileError(f"{self._name} uses what kfuse does not support: {names}", file=self._name)
        self._folder.joinpath("shim.cpp").write_text(shim)
        aliases = [f"-Wl,--defsym={name}={call}" for name, call in calls.items() if name != call]
        # With -Bsymbolic, the program's own names win over those that Python has loaded.
        command = [self._compiler, "-shared", "-fPIC", "-pthread", "-Wl,-Bsymbolic,--no-undefined,--wrap=exit"]
        self._run([*command, "program.o", "shim.cpp", *aliases, *self._options.linker, "-o", "program.so"], "link")
        return self._folder / "program.so"

    def _nvidia_calls(self) -> dict[str, str]:
        """Return each of NVIDIA's symbols that the program needs, with the call that it stands for."""
        lines = self._run([self._nm, "-gP", "program.o"], "link").splitlines()
        kinds = {name: kind for name, kind, *_ in map(str.split, lines)}
        if kinds.get("main") != "T":
            raise CompileError(f"{self._name} has no main function; for kernels alone, use kfuse.Program")
        undefined = (name for name, kind in kinds.items() if kind == "U")
        return {name: _PER_THREAD.sub("", name) for name in undefined if _NVIDIA_CALL.match(name)}

    def _run(self, command: list[str], verb: str) -> str:
        """Run a tool and return what it printed. `verb` says in an error what the program does not do."""
        environment = os.environ | {"TMPDIR": "."}  # nvcc would show the shell its path
        done = subprocess.run(
            command, cwd=self._folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
        log = os.fsdecode(done.stdout + done.stderr).replace('"program.cu"', f'"{self._source}"')
        log = log.replace(str(self._source), self._name).strip()
        if done.returncode:
            found = re.search(r"^(.+?)(?:\((\d+)\)|:(\d+):\d+): (?:catastrophic |fatal )?error", log, re.MULTILINE)
            file, line = (found[1], int(found[2] or found[3])) if found else (self._name, None)
            raise CompileError(f"{self._name} does not {verb}:\n{log}", log=log, file=file, line=line)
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
