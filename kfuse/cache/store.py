"""The cache's files. Any number of processes may use them at once, and no failure here is more than a miss.

An entry appears whole, by a rename, and starts with a checksum of its name and its contents. So there is no lock and
no `fsync`: what a crash or a full disk leaves behind fails the check, and is written again.
"""

import hashlib
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kfuse.cache.installation import VERSION
from kfuse.errors import Error

_DEFAULT_MEBIBYTES = 1024
_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096
_SWEEPS_PER_FILLING = 32
_SHARE_AFTER_SWEEP = 0.8
_SECONDS_BETWEEN_TOUCHES = 60
_WRITABLE_BY_OTHERS = 0o022
_VERSION_FOLDER = re.compile(r"kfuse-[0-9a-f]{16}")
_ENTRY = re.compile(r"[a-z]+-[0-9a-f]{64}(\.[0-9a-f]{16})?")  # with the suffix, it is still being written


class File(NamedTuple):
    """An entry on disk. Files sort by when they were last used."""

    last_used: float
    nbytes: int
    path: Path


def root() -> Path:
    """Return the folder that holds the folders of all versions."""
    if chosen := os.environ.get("KFUSE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))  # noqa: PTH111 (Path's would raise where there is no home)
    import platformdirs  # slow to import, and most workers never ask

    try:
        return platformdirs.user_cache_path("kfuse")
    except RuntimeError:  # the user has no home, and so no cache
        return Path(os.devnull)


def folder() -> Path:
    """Return where this version of kfuse keeps its entries."""
    return root() / f"kfuse-{VERSION}"


def limit() -> int:
    """Return how many bytes all versions together may take. At 0 the cache is off."""
    text = os.environ.get("KFUSE_CACHE_MB") or str(_DEFAULT_MEBIBYTES)
    if not text.isdecimal():
        raise Error(f"KFUSE_CACHE_MB is {text!r}, and must be a whole number of mebibytes, or 0 for no disk cache")
    return int(text) << 20


def is_on() -> bool:
    return limit() > 0 and not os.environ.get("KFUSE_DUMP")  # a dump shows passes, so they must run


def read(name: str) -> bytes | None:
    """Return an entry's contents, or None if it is missing, damaged or not safely the user's own."""
    try:
        with open(folder() / name, "rb", buffering=0, opener=_open) as file:
            status = os.fstat(file.fileno())
            if status.st_uid != os.geteuid() or status.st_mode & _WRITABLE_BY_OTHERS:  # entries hold code that is run
                return None
            contents = file.read(status.st_size) or b""
            if time.time() - status.st_mtime > _SECONDS_BETWEEN_TOUCHES:
                with suppress(OSError):
                    os.utime(file.fileno())  # a sweep takes this for the time of its last use
    except OSError:
        return None
    data = contents[_CHECKSUM_BYTES:]
    return data if contents[:_CHECKSUM_BYTES] == _checksum(name, data) else None


def write(name: str, data: bytes) -> None:
    """Store an entry if that is possible, and now and then make room."""
    checksum, nbytes, most = _checksum(name, data), _on_disk(_CHECKSUM_BYTES + len(data)), limit()
    if nbytes > most // 4:  # it would push out too much else
        return
    draft = folder() / f"{name}.{os.urandom(8).hex()}"
    try:
        for each in (root(), folder()):
            each.mkdir(0o700, parents=True, exist_ok=True)
        with open(draft, "xb", opener=_open) as file:
            file.write(checksum + data)
        draft.replace(draft.with_name(name))
    except OSError:
        with suppress(OSError):
            draft.unlink()
        return
    # Nobody counts what all processes write, so each write sweeps with a chance in proportion to its size. The checksum
    # is the random number.
    bytes_between_sweeps = most // _SWEEPS_PER_FILLING
    if int.from_bytes(checksum) % bytes_between_sweeps < nbytes:
        with suppress(OSError):
            _sweep(most)


def files() -> Iterator[File]:
    """Yield the entries of every version, and nothing else that may be in the same folders."""
    for version in _version_folders():
        with suppress(FileNotFoundError, PermissionError), os.scandir(version) as found:
            for each in found:
                if _ENTRY.fullmatch(each.name) and each.is_file(follow_symlinks=False):
                    with suppress(FileNotFoundError):
                        status = each.stat()
                        yield File(status.st_mtime, _on_disk(status.st_size), Path(each))


def remove(doomed: list[File]) -> None:
    """Delete some entries, and the folders of versions that have none left."""
    for file in doomed:
        file.path.unlink(missing_ok=True)
    for version in _version_folders():
        with suppress(OSError):  # it is not empty
            version.rmdir()


def _sweep(most: int) -> None:
    """Make room for the writes up to the next sweep, by removing what was used least recently."""
    kept, doomed = 0, []
    for file in sorted(files(), reverse=True):
        kept += file.nbytes
        if kept > most * _SHARE_AFTER_SWEEP:
            doomed.append(file)
    remove(doomed)


def _version_folders() -> list[Path]:
    try:
        named = [each for each in root().iterdir() if _VERSION_FOLDER.fullmatch(each.name)]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [each for each in named if each.is_dir() and not each.is_symlink()]


def _open(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(f"{VERSION}/{name}".encode() + data).digest()


def _on_disk(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES
