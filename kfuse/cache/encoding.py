"""Values as JSON followed by raw bytes. Reading one builds only the records that its reader names, and runs nothing."""

import dataclasses
import enum
import json
from collections.abc import Mapping
from typing import Any

_SEPARATOR = b"\n"  # JSON escapes its own
_COLLECTIONS: dict[str, type] = {each.__name__: each for each in (tuple, list, frozenset, dict)}


def encode(value: object) -> bytes:
    """Take numbers, text, bytes, None, tuples, lists, frozen sets, dicts, enums, named tuples and dataclasses.

    All but the simplest become `{tag: parts}`, where the tag is the name of the class.
    """
    raw = bytearray()

    def plain(value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, bytes):
            raw.extend(value)
            return {"bytes": [len(raw) - len(value), len(raw)]}
        if isinstance(value, enum.Enum):
            parts = [value.value]
        elif dataclasses.is_dataclass(value):
            parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
        else:
            parts = list(value.items() if isinstance(value, dict) else value)
        return {type(value).__name__: list(map(plain, parts))}

    return json.dumps(plain(value), separators=(",", ":")).encode() + _SEPARATOR + raw


def decode(data: bytes, records: Mapping[str, type]) -> Any:
    """Undo `encode`. `records` has the classes that may be built, by name."""
    text, _, raw = data.partition(_SEPARATOR)

    def build(tagged: dict[str, list[Any]]) -> Any:
        ((tag, parts),) = tagged.items()
        if tag == "bytes":
            return raw[slice(*parts)]
        return _COLLECTIONS[tag](parts) if tag in _COLLECTIONS else records[tag](*parts)

    return json.loads(text, object_hook=build)
