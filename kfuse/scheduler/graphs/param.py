"""Arguments of a recorded graph that can change between replays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kfuse.errors import LaunchError


@dataclass(frozen=True, eq=False)
class Param:
    """A number or an array that `graph.replay(name=...)` can replace. Wherever it is not replaced, it is `default`."""

    name: str
    default: Any

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or self.name == "times":
            raise LaunchError(f"a Param's name is a str other than 'times', which replay takes, and not {self.name!r}")
        if isinstance(self.default, Param | list | range):
            raise LaunchError(f"the Param {self.name!r} needs one value, not a {type(self.default).__name__}")


def defaults(arguments: Sequence[Any]) -> list[Any]:
    return [each.default if isinstance(each, Param) else each for each in arguments]
