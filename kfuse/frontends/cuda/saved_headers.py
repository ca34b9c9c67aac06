"""Lets NVIDIA's compilers read headers on disk, however an editor saved them.

If there is one that a compiler would misread, it gets decoded copies of all the user's headers. A copy cannot be found
by searching folders, so each `#include` is made to name the one that the search would have found.
"""

import codecs
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from kfuse.cache import installation
from kfuse.errors import CompileError
from kfuse.frontends import sources
from kfuse.frontends.cuda import includes
from kfuse.frontends.cuda.nvrtc import Unit

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^>\n]+)>)', re.MULTILINE)
_LONE_RETURN = re.compile(rb"\r(?!\n)")


def for_nvrtc(unit: Unit) -> Unit:
    """Return the unit, with its headers in memory if NVRTC cannot read them from the disk."""
    copies = _Copies(includes.folders_in(unit.options), str, _suits_nvrtc, given=unit.headers)
    source = copies.redirected(unit.source, Path(unit.file))
    headers = {name: copies.redirected(text, Path(name)) for name, text in unit.headers.items()}
    texts = {str(path): text for path, text in copies.finish().items()}
    return replace(unit, source=source, headers=texts | headers) if copies.are_needed else unit


def for_nvcc(path: Path, options: Sequence[str], folder: Path) -> Path:
    """Return `path`, or a copy of it below `folder` if nvcc cannot read it or its headers."""

    def place(original: Path) -> str:
        return f"{folder}{original}"

    data = sources.read_bytes(path)
    if not (text := sources.decode(data, str(path), str(path))).strip():
        raise CompileError(f"{path} is empty", file=str(path))
    copies = _Copies(includes.folders_in(options), place, _suits_nvcc)
    texts = {path.resolve(): copies.redirected(text, path)} | copies.finish()
    if _suits_nvcc(data) and not copies.are_needed:
        return path
    for original, text in texts.items():
        name = str(path if original == path.resolve() else original).replace("\\", "\\\\").replace('"', '\\"')
        (copy := Path(place(original))).parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(f'#line 1 "{name}"\n{text}'.encode(errors="surrogateescape"))
    return Path(place(path.resolve()))


def _suits_nvcc(data: bytes) -> bool:
    return not sources.is_wide(data) and not data.endswith(b"\x1a")


def _suits_nvrtc(data: bytes) -> bool:
    return _suits_nvcc(data) and not data.startswith(codecs.BOM_UTF8) and not _LONE_RETURN.search(data)


class _Copies:
    """Decoded copies of the user's headers. `place` names a copy, and headers `given` in memory hide any on disk."""

    def __init__(
        self,
        folders: Iterable[str],
        place: Callable[[Path], str],
        suits: Callable[[bytes], bool],
        given: Collection[str] = (),
    ) -> None:
        self._folders, self._place, self._suits, self._given = list(map(Path, folders)), place, suits, given
        self._texts: dict[Path, str] = {}
        self._unread: list[Path] = []
        self.are_needed = False

    def redirected(self, text: str, includer: Path) -> str:
        """Return a text whose includes name copies, and note those headers for `finish`."""

        def redirect(directive: re.Match[str]) -> str:
            folders = [includer.parent, *self._folders] if directive["quoted"] else self._folders
            if (found := self._find(directive["quoted"] or directive["angled"], folders)) is None:
                return directive[0]
            if (path := found.resolve()) not in self._texts:  # one name for each file, as `#pragma once` needs
                self._texts[path] = ""
                self._unread.append(found)
            name = self._place(path)
            return f"#include <{name}>" if '"' in name else f'#include "{name}"'

        return _INCLUDE.sub(redirect, text)

    def finish(self) -> dict[Path, str]:
        """Return the text of every header that has been mentioned, and of all that those include."""
        while self._unread:
            path = self._unread.pop()
            self._texts[path.resolve()] = self.redirected(self._read(path), path)
        return self._texts

    def _find(self, name: str, folders: list[Path]) -> Path | None:
        found = next(filter(os.path.isfile, (folder / name for folder in folders)), None)
        if name in self._given or found is None or any(map(found.is_relative_to, installation.package_folders())):
            return None
        return found

    def _read(self, path: Path) -> str:
        try:
            data = sources.read_bytes(path)
            self.are_needed |= not self._suits(data)
            return sources.decode(data, "this header")
        except CompileError as error:  # it matters only if the preprocessor gets this far
            self.are_needed = True
            return f"#error {error}\n"
