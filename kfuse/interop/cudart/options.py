"""The user's options for nvcc, divided among the tools that they are meant for.

nvcc runs its tools through a shell and splits options at commas, so it gets only plain words. Paths and macros, which
may be any text, go to the preprocessor and the linker directly.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kfuse.errors import CompileError
from kfuse.interop.cudart.linking import searched

_TAKES_A_VALUE = ("-I", "-D", "-U", "-L", "-l", "-isystem", "-include", "-arch")
_LONG_NAMES = {"--include-path": "-I", "--define-macro": "-D", "--undefine-macro": "-U", "--gpu-architecture": "-arch"}
_ALWAYS_LINKED = ("cuda", "cudart", "cudart_static", "cudadevrt")
_PLAIN_WORD = re.compile(r"[\w=.,+:/-]+", re.ASCII)
_SET_BY_KFUSE = re.compile(
    r"--?(o|output-file|c|compile|dc|rdc|relocatable-device-code|gencode|generate-code|code|x)(=|$)"
)


@dataclass
class Options:
    capability: str
    """As in `compute_90a`, without the prefix."""
    nvcc: list[str] = field(default_factory=list)
    preprocessor: list[str] = field(default_factory=list)
    linker: list[str] = field(default_factory=list)


def parse_options(given: Sequence[str], capability: int) -> Options:
    """`capability` is the device's, which `-arch` overrides."""
    options, words = Options(str(capability)), iter(given)
    for word in words:
        name, equals, value = word.partition("=")
        word = _LONG_NAMES.get(name, name) + equals + value
        if flag := next((flag for flag in _TAKES_A_VALUE if word.startswith(flag) and word != "-lineinfo"), None):
            value = word.removeprefix(flag).removeprefix("=") or next(words, "")
            if not value:
                raise CompileError(f"the option {flag} needs a value")
            _add_option(options, flag, value)
        elif _SET_BY_KFUSE.match(word):
            raise CompileError(f"kfuse builds one program for one device, and cannot take the option {word}")
        elif _PLAIN_WORD.fullmatch(word):
            options.nvcc.append(word)
            if "-fopenmp" in word:  # as in -Xcompiler=-fopenmp, which needs a library too
                options.linker.append("-fopenmp")
        else:
            raise CompileError(f"nvcc would hand the option {word!r} to a shell: only -I, -D and -L take any text")
    return options


def _add_option(options: Options, flag: str, value: str) -> None:
    if flag == "-arch":
        if found := re.fullmatch(r"(?:sm|compute)_(\d+[af]?)", value):
            options.capability = found[1]
        elif value != "native":
            raise CompileError(f"-arch takes one architecture, such as sm_80, and not {value!r}")
    elif flag == "-include":
        raise CompileError("kfuse cannot take the option -include: write #include in the source")
    elif flag in ("-I", "-isystem"):
        options.preprocessor += [flag, str(Path(value).absolute())]
    elif flag in ("-D", "-U"):
        options.preprocessor.append(flag + value)
    elif flag == "-L":
        options.linker += searched(Path(value).absolute())
    elif value not in _ALWAYS_LINKED:
        options.linker.append(flag + value)
