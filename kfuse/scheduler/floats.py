"""The quick way to replay a graph with other floats. No plan depends on a float, so only its bytes are replaced."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from kfuse.scheduler.arguments import Converter
from kfuse.scheduler.commands import Command


class FloatUse(NamedTuple):
    """One input of one recorded command."""

    position: int
    input: int
    convert: Converter


def with_floats(
    commands: list[Command], uses: Mapping[str, list[FloatUse]], values: Mapping[str, Any]
) -> list[Command] | None:
    """Return the commands with new values, or None if one is no number or does not fit; the usual way says why."""
    commands = commands.copy()
    try:
        for name, value in values.items():
            for position, index, convert in uses[name]:
                shape, facts, pointers, inputs = commands[position]
                commands[position] = shape, facts, pointers, (*inputs[:index], convert(value), *inputs[index + 1 :])
    except ValueError:
        return None
    return commands
