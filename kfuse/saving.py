"""Saves a report to a file, whole or not at all."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from kfuse.errors import Error

StrPath = str | os.PathLike[str]


def check_destination(path: StrPath) -> None:
    """Raise now the error that saving is likely to raise after a long run."""
    with _explained(path):
        _file_to_replace(path)


def save_text(path: StrPath, text: str) -> None:
    """Write UTF-8. A file that is there keeps its permissions, and its contents if writing fails."""
    with _explained(path):
        if (file := _file_to_replace(path)) is None:
            Path(path).write_text(text, encoding="utf-8")
            return
        draft = file.with_name(f".kfuse-{secrets.token_hex(8)}")
        try:
            draft.write_text(text, encoding="utf-8")
            if file.exists():
                shutil.copymode(file, draft)
            draft.replace(file)
        finally:
            draft.unlink(missing_ok=True)


def _file_to_replace(path: StrPath) -> Path | None:
    """Return where a path's links lead, or None for a pipe or a device, which must be written and not replaced."""
    given = Path(path)
    if given.is_dir() or os.fspath(path).endswith(os.sep):
        raise OSError(errno.EISDIR, "it names a folder, and not a file")
    if given.exists() and not given.is_file():
        return None
    file = Path(os.path.realpath(given))
    if not file.parent.is_dir():
        raise OSError(errno.ENOENT, "its folder does not exist")
    if not os.access(file.parent, os.W_OK):
        raise OSError(errno.EACCES, "its folder is read-only")
    if file.exists() and not os.access(file, os.W_OK):
        raise OSError(errno.EACCES, "the file is read-only")
    return file


@contextlib.contextmanager
def _explained(path: object) -> Iterator[None]:
    name = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(name, str):
        raise Error(f"a report is saved to a path, as str or os.PathLike, and not to {type(name).__name__}")
    try:
        yield
    except (OSError, ValueError) as error:  # a path may hold a zero byte, or what the file system cannot encode
        cause = error.strerror if isinstance(error, OSError) else error
        raise Error(f"cannot save the report to {name!r}: {cause}") from error
