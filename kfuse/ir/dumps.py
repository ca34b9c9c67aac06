"""`KFUSE_DUMP`: the IR after each pass, as files in a folder."""

import os
import re
import warnings
from pathlib import Path

from kfuse.ir.model import Module
from kfuse.ir.printer import print_module

_LONGEST_STEM = 100


def is_dumping() -> bool:
    return bool(os.environ.get("KFUSE_DUMP"))


def dump(kernel: str, stage: str, code: Module | str) -> None:
    """Write `<kernel>.<stage>`. Kernels of one name are numbered from the second on."""
    if not (folder := os.environ.get("KFUSE_DUMP")):
        return
    stem = re.sub(r"\W", "_", kernel, flags=re.ASCII)[:_LONGEST_STEM]
    content = (code if isinstance(code, str) else print_module(code)).encode()
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        path, number = Path(folder, f"{stem}.{stage}"), 1
        while path.exists() and path.read_bytes() != content:
            number += 1
            path = Path(folder, f"{stem}-{number}.{stage}")
        path.write_bytes(content)
    except OSError as error:
        warnings.warn(f"KFUSE_DUMP is {folder!r}, which cannot be written: {error.strerror}", stacklevel=2)
