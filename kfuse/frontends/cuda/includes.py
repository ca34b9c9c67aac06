"""Finds the files that compiling a unit may read, and the places where a new file would be read instead.

NVRTC does not say what it includes, so the text is searched. Conditions are ignored and every folder is tried, which
finds too much and never too little.
"""

import functools
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kfuse.cache import installation
from kfuse.frontends.cuda.nvrtc import Unit

State = str | installation.Stamp | None
"""A digest of the user's own file, the stamp of an installed one, or None where there is no file."""

_GAP = r"(?:[ \t]|/\*(?:[^*]|\*(?!/))*\*/)*"
_NAME = rf"""{_GAP}(?:"(?P<quoted>[^"\n]*)"|<(?P<angled>[^>\n]*)>)?"""
_MENTIONS = (  # each starts with plain text, which is many times quicker to search for than a choice
    re.compile(rf"#{_GAP}(?:include(?:_next)?|import|embed)\b{_NAME}"),
    re.compile(rf"__has_include(?:_next)?{_GAP}\({_NAME}"),
    re.compile(rf"_HAS_INCLUDE{_GAP}\({_NAME}"),
)
_CLOCK = re.compile(r"__(?:DATE|TIME|TIMESTAMP)__")
_FOLDER_OPTION = re.compile(r"(?:-I|--?include-path)=?\s*(.*)", re.DOTALL)
_HEADER_OPTION = re.compile(r"(?:--?pre-include|-include(?!-path))=?\s*(.*)", re.DOTALL)
_USES_OTHER_FILES = re.compile(r"@|-(?![DUI])[\w-]*(?:pch|optf|options-file|time-trace|profile|isystem)")


class _UnknowableError(Exception):
    """Only the preprocessor could tell what is read."""


def dependencies(unit: Unit, toolkit: Sequence[str]) -> dict[str, State] | None:
    """Return the state of each path that matters, or None if the outcome may depend on more."""
    if any(_USES_OTHER_FILES.match(option) or _CLOCK.search(option) for option in unit.options):
        return None
    search = _Search(folders_in(unit.options), toolkit)
    try:
        for file, text in ((unit.file, unit.source), *unit.headers.items()):
            search.pending += [(file, name) for name in _included_by(text, is_installed=False)]
        search.pending += [("", name) for name in _values(_HEADER_OPTION, unit.options)]
        search.run()
    except (_UnknowableError, OSError):
        return None
    return search.states


def folders_in(options: Sequence[str]) -> list[str]:
    """Return the folders that `-I` and its other spellings name."""
    return [*_values(_FOLDER_OPTION, options)]


def are_unchanged(states: dict[str, State]) -> bool:
    """Whether what `dependencies` found still holds."""
    for path, state in states.items():
        if state != (installation.stamp(path) if isinstance(state, tuple) else _digest(_read(path))):
            return False
    return True


class _Search:
    """Follows includes from file to file, and notes the state of every path that it tries."""

    def __init__(self, folders: Sequence[str], toolkit: Sequence[str]) -> None:
        self._folders = [f"{folder}/" if folder else "" for folder in dict.fromkeys(["", *folders, *toolkit])]
        self._installed = tuple(f"{folder}/" for folder in (*toolkit, *installation.package_folders()))
        self._tried: set[str] = set()
        self._searched: set[tuple[int, int, str]] = set()
        self.states: dict[str, State] = {}
        self.pending: list[tuple[str, str]] = []
        """Each name, after the path of the file that includes it."""

    def run(self) -> None:
        while self.pending:
            includer, name = self.pending.pop()
            for folder in [""] if name.startswith("/") else (includer[: includer.rfind("/") + 1], *self._folders):
                if (path := folder + name) not in self._tried:
                    self._tried.add(path)
                    self._visit(path)

    def _visit(self, path: str) -> None:
        names: Iterable[str]
        if path.startswith(self._installed):
            if (stamp := installation.stamp(path)) is None:
                return  # such folders gain files only along with a package
            self.states[path], names = stamp, _included_by_installed(path, stamp)
        else:
            self.states[path] = _digest(data := _read(path))
            if data is None:
                return
            names = _included_by(data.decode(errors="surrogateescape"), is_installed=False)
        folder, slash, file = path.rpartition("/")
        status = os.stat(f"{folder}{slash}.")  # noqa: PTH116 (a Path costs more)
        if (place := (status.st_dev, status.st_ino, file)) not in self._searched:  # `..` can spell it endlessly
            self._searched.add(place)
            self.pending += [(path, name) for name in names]


@functools.lru_cache(maxsize=8192)
def _included_by_installed(path: str, stamp: installation.Stamp) -> frozenset[str]:
    return frozenset(_included_by((_read(path) or b"").decode(errors="surrogateescape"), is_installed=True))


def _included_by(text: str, *, is_installed: bool) -> Iterator[str]:
    """Yield the names that a text may include. Where a library computes one, it is taken to be of its own headers."""
    text = re.sub(r"\\[ \t]*\r?\n", "", text).replace("%:", "#")
    if not is_installed and ("\0" in text or _CLOCK.search(text)):
        raise _UnknowableError
    for found in (found for pattern in _MENTIONS for found in pattern.finditer(text)):
        if name := found["quoted"] or found["angled"]:
            yield name
        elif not is_installed and not text[text.rfind("\n", 0, found.start()) + 1 :].lstrip().startswith("//"):
            raise _UnknowableError


def _values(option: re.Pattern[str], options: Sequence[str]) -> Iterator[str]:
    """An option's value may be the next option, and may be in quotes."""
    for given, following in zip(options, [*options[1:], ""], strict=False):
        if found := option.fullmatch(given.strip()):
            value = found[1] or following
            yield from dict.fromkeys([value, value.strip('" '), *value.split(",")])


def _read(path: str) -> bytes | None:
    try:
        return Path(path).read_bytes() if os.path.isfile(path) else None  # noqa: PTH113 (a Path costs more)
    except OSError:
        return None


def _digest(data: bytes | None) -> str | None:
    return None if data is None else hashlib.sha256(data).hexdigest()
