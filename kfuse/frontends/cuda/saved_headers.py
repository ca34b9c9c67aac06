"""Lets NVIDIA's compilers read headers on disk, however an editor saved them.

If there is one that a compiler would misread, it gets decoded copies of all the user's headers. A copy cannot be found
by searching folders, so each `#include` is made to name the one that the search would have found. The same is done
if an `#include` has Windows' backslashes.
"""

import codecs
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from kfuse.cache import installation
from kfuse.errors import CompileError
from kfuse.frontends import sources
from kfuse.frontends.cuda import includes
from kfuse.frontends.cuda.nvrtc import Unit

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(?:"(?P<quoted>[^"\n]+)"|<(?P<angled>[^>\n]+)>)', re.MULTILINE)
_NOT_FOUND = re.compile(r'(?:cannot|could not) open source file "(.+?)"|fatal error: (.+): No such file')
_LONE_RETURN = re.compile(rb"\r(?!\n)")


def for_nvrtc(unit: Unit) -> Unit:
    """Return the unit, with its headers in memory if NVRTC cannot read them from the disk."""
    copies = _Copies(includes.folders_in(unit.options), str, _suits_nvrtc, {name: name for name in unit.headers})
    source = copies.redirected(unit.source, Path(unit.file))
    headers = {name: copies.redirected(text, Path(name)) for name, text in unit.headers.items()}
    texts = {str(path): text for path, text in copies.finish().items()}
    return replace(unit, source=source, headers=texts | headers) if copies.are_needed else unit


def for_nvcc(path: Path, options: Sequence[str], folder: Path) -> Path:
    """Return `path`, or a copy of it below `folder` if nvcc cannot read it or its headers."""
    data = sources.read_bytes(path)
    if not (text := sources.decode(data, str(path), str(path))).strip():
        raise CompileError(f"{path} is empty", file=str(path))
    copy = _copy_all(Unit(text, str(path), {}, tuple(options)), folder, is_needed=not _suits_nvcc(data))
    return copy or path


def write_for_nvcc(unit: Unit, folder: Path) -> tuple[Path, list[str]]:
    """Write a unit below `folder`. Return its source's path, and the options that lead from there to its headers."""
    given = [str(_home_of(number, folder)) for number in range(len(unit.headers))]
    quoted = [f"-iquote{each}" for each in (*given, Path(unit.file).absolute().parent)]
    path = _copy_all(unit, folder, is_needed=bool(given)) or _write(unit.file, unit.source, folder / "source")
    return path, [*quoted, *(f"-I{each}" for each in given)]


def texts_of(unit: Unit) -> list[str]:
    """Return the user's headers that a unit may include."""
    copies = _Copies(includes.folders_in(unit.options), str, _suits_nvcc, {name: name for name in unit.headers})
    copies.redirected(unit.source, Path(unit.file))
    return [*unit.headers.values(), *copies.finish().values()]


@contextmanager
def explaining(folders: Sequence[str]) -> Iterator[None]:
    """Add to an error about a missing header that Windows would have found it.

    That one is not simply taken, since `<time.h>` must not be the user's `Time.h`.
    """
    try:
        yield
    except CompileError as error:
        if missing := _NOT_FOUND.search(error.log):
            name = (missing[1] or missing[2]).replace("\\", "/")
            places = [Path(error.file or "").parent, *map(Path, folders)]
            found = next((path for place in places for path in _in_any_case(place, Path(name).parts)), None)
            if found and not found.as_posix().endswith(name):
                error.args = (f"{error}\nThere is {found}, but letter case matters here: correct the #include",)
        raise


def include_of(name: str) -> str:
    """Return the line that includes a file. Its name can have no escapes, so it gets brackets that it does not hold."""
    for opening, closing in ('""', "<>"):
        if not {closing, "\n", "\r"} & set(name):
            return f"#include {opening}{name}{closing}"
    raise CompileError(f"the preprocessor cannot name the file {name!r}: rename it", file=name)


def start_of(name: str) -> str:
    """Return the line that makes a compiler take what follows for the start of a file."""
    return '#line 1 "{}"'.format(name.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n"))


def _copy_all(unit: Unit, folder: Path, *, is_needed: bool) -> Path | None:
    """Write the source and its headers, if that `is_needed` or one of them shows it to be, and return the source."""

    def place(original: Path) -> str:
        return f"{folder}{original}"

    given = {name: str(_home_of(number, folder) / _without_parents(name)) for number, name in enumerate(unit.headers)}
    copies = _Copies(includes.folders_in(unit.options), place, _suits_nvcc, given)
    source = copies.redirected(unit.source, Path(unit.file))
    headers = {name: copies.redirected(text, Path(name)) for name, text in unit.headers.items()}
    texts = copies.finish()
    if not (is_needed or copies.are_needed):
        return None
    for name, text in headers.items():
        _write(name, text, Path(given[name]))
    for original, text in texts.items():
        _write(str(original), text, Path(place(original)))
    return _write(unit.file, source, Path(place(Path(unit.file).resolve())))


def _write(name: str, text: str, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(f"{start_of(name)}\n{text}".encode(errors="surrogateescape"))
    return path


def _home_of(number: int, folder: Path) -> Path:
    """Each header from memory gets a folder, so that no two names can clash."""
    return folder / "given" / str(number)


def _without_parents(name: str) -> Path:
    """Drop each `..`, so that a header is written below its folder whatever it is called."""
    return Path(*(part for part in name.split("/") if part != ".."))


def _in_any_case(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    if not parts:
        yield folder
    elif os.access(folder, os.R_OK) and folder.is_dir():
        for name in ("..", *sorted(os.listdir(folder))):  # noqa: PTH208
            if name.casefold() == parts[0].casefold():
                yield from _in_any_case(folder / name, parts[1:])


def _suits_nvcc(data: bytes) -> bool:
    return not sources.is_wide(data) and not data.endswith(b"\x1a")


def _suits_nvrtc(data: bytes) -> bool:
    return _suits_nvcc(data) and not data.startswith(codecs.BOM_UTF8) and not _LONE_RETURN.search(data)


class _Copies:
    """Decoded copies of the user's headers. `place` names a copy.

    Headers in memory hide any on disk. `given` has the name by which the compiler finds each.
    """

    def __init__(
        self,
        folders: Iterable[str],
        place: Callable[[Path], str],
        suits: Callable[[bytes], bool],
        given: Mapping[str, str],
    ) -> None:
        self._folders, self._place, self._suits, self._given = list(map(Path, folders)), place, suits, given
        self._texts: dict[Path, str] = {}
        self._unread: list[Path] = []
        self.are_needed = False

    def redirected(self, text: str, includer: Path) -> str:
        """Return a text whose includes name copies, and note those headers for `finish`."""

        def redirect(directive: re.Match[str]) -> str:
            folders = [includer.parent, *self._folders] if directive["quoted"] else self._folders
            if (written := directive["quoted"] or directive["angled"]) in self._given:
                return directive[0] if self._given[written] == written else include_of(self._given[written])
            self.are_needed |= "\\" in written
            if (found := self._find(re.sub(r"\\+", "/", written), folders)) is None:
                return re.sub(r"\\+", "/", directive[0])
            if (path := found.resolve()) not in self._texts:  # one name for each file, as `#pragma once` needs
                self._texts[path] = ""
                self._unread.append(found)
            return include_of(self._place(path))

        return _INCLUDE.sub(redirect, text)

    def finish(self) -> dict[Path, str]:
        """Return the text of every header that has been mentioned, and of all that those include."""
        while self._unread:
            path = self._unread.pop()
            self._texts[path.resolve()] = self.redirected(self._read(path), path)
        return self._texts

    def _find(self, name: str, folders: list[Path]) -> Path | None:
        found = next(filter(os.path.isfile, (folder / name for folder in folders)), None)
        if found is None or any(map(found.is_relative_to, installation.package_folders())):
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
