"""NVIDIA's assembler as nvcc runs it. nvJitLink will not do: it makes relocatable code, which is never nvcc's."""

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_DEADLINE_SECONDS = 120
_KNOWN_OPTIONS = re.compile(
    r"(?<!\S)(-O\d|-g|--?(?:dont-merge-basicblocks|return-at-end|generate-line-info|lineinfo)"
    r"|--?(?:opt-level|maxrregcount|fmad|dlcm|dscm|def-load-cache|def-store-cache)[ =]\w+)(?!\S)"
)
"""Those that shape the code. A binary's other options could name files, and are dropped."""


def installed() -> list[Path]:
    """Return every ptxas at hand, since only the release that built a program is sure to give its code again."""
    from cuda.pathfinder import find_nvidia_binary_utility

    found = [shutil.which("ptxas"), find_nvidia_binary_utility("ptxas"), *_in_toolkits(), *_in_triton()]
    return list(dict.fromkeys(Path(each).resolve() for each in found if each and os.access(each, os.X_OK)))


def _in_toolkits() -> Iterator[Path]:
    homes = [Path(home) for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    return (home / "bin/ptxas" for home in [*homes, *sorted(Path("/usr/local").glob("cuda*"))])


def _in_triton() -> Iterator[Path]:
    """Triton ships the ptxas with which it assembles its kernels."""
    spec = importlib.util.find_spec("triton")
    for folder in (spec and spec.submodule_search_locations) or ():
        yield from sorted(Path(folder).glob("backends/nvidia/bin/ptxas*"))


def version_of(ptxas: Path) -> int | None:
    """Return its release as the driver spells its own: 13000 is 13.0."""
    try:
        text = subprocess.run([ptxas, "--version"], capture_output=True, timeout=_DEADLINE_SECONDS, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rb"release (\d+)\.(\d+)", text)
    return 1000 * int(found[1]) + 10 * int(found[2]) if found else None


def known_options(text: str) -> list[str]:
    return [option.replace(" ", "=") for option in _KNOWN_OPTIONS.findall(text)]


def assemble(ptxas: Path, ptx: str, architecture: str, options: list[str]) -> bytes | None:
    """Return the cubin, or None if this assembler makes none."""
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "module.ptx"), Path(folder, "module.cubin")
        source.write_text(ptx)
        command = [str(ptxas), f"-arch={architecture}", *options, str(source), "-o", str(cubin)]
        try:
            subprocess.run(command, capture_output=True, timeout=_DEADLINE_SECONDS, check=True)
        except (OSError, subprocess.SubprocessError):
            return None
        return cubin.read_bytes()
