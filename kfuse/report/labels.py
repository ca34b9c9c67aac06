"""The text in a node of the picture. It is monospaced, so that its width is known without a browser."""

import unicodedata
from typing import NamedTuple

from kfuse.report.outline import Kind, Node
from kfuse.report.wording import clipped, ranges, size

_LONGEST_NAME, _LONGEST_PARAMETER, _LONGEST_POSITIONS = 28, 16, 15
_MOST_NOTES = 3


class Label(NamedTuple):
    positions: str
    name: str
    notes: list[str]
    """A line for each temporary, or one for all."""

    @property
    def columns(self) -> int:
        return max(map(columns, [f"{self.positions} {self.name}".strip(), *self.notes]))


def label_of(node: Node) -> Label:
    temporaries = node.temporaries
    if len(temporaries) > _MOST_NOTES or (temporaries and node.kind is Kind.FOLD):
        notes = [f"{size(sum(each.nbytes for each in temporaries))} in all"]
    else:
        notes = [f"{_fitted(each.parameter, _LONGEST_PARAMETER)}: {size(each.nbytes)}" for each in temporaries]
    return Label(clipped(ranges(node.positions), _LONGEST_POSITIONS), _fitted(node.label, _LONGEST_NAME), notes)


def columns(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in text)


def _fitted(text: str, most_columns: int) -> str:
    shorter = (clipped(text, length) for length in range(most_columns, 0, -1))
    return next(each for each in shorter if columns(each) <= most_columns)
