"""A report as a graph for Graphviz."""

import collections
import textwrap
from collections.abc import Iterator

from kfuse.report.history import History
from kfuse.report.records import Submission
from kfuse.report.wording import clipped, size

_LONGEST_TEXT = 500  # Graphviz refuses a string of more than 16 KiB, and escapes lengthen a text


def write_dot(history: History) -> str:
    """Return every launch as a node, each fused kernel as a cluster, and refusals as dashed edges."""
    statements = (line for start, submission in history for line in _statements(submission, start))
    return "\n  ".join(["digraph kfuse {", "node [shape=box];", *statements]) + "\n}\n"


def _statements(submission: Submission, start: int) -> Iterator[str]:
    notes = collections.defaultdict(list)
    for each in submission.temporaries_from(start):
        notes[each.position].append(f"{each.parameter}: {size(each.nbytes)} eliminated")
    for kernel in submission.kernels_from(start):
        nodes = [
            f"n{position} [label={_label(f'{position}: {name}', *notes[position])}];"
            for position, name in zip(kernel.members, kernel.member_names, strict=True)
        ]
        if len(nodes) > 1:
            yield f"subgraph cluster_{kernel.members[0]} {{"
            yield from (f"  {line}" for line in (f"label={_label(kernel.name)};", *nodes))
            yield "}"
        else:
            yield from nodes
    for before, after in submission.dependencies_from(start):
        yield f"n{before} -> n{after};"
    for refusal in submission.refusals_from(start):
        label = _label(refusal.reason.name, *textwrap.wrap(clipped(refusal.detail, _LONGEST_TEXT), 40))
        yield f"n{refusal.first} -> n{refusal.second} [style=dashed, label={label}];"


def _label(*lines: str) -> str:
    """Graphviz reads backslashes and HTML's entities in a label. Strings joined by `+` are one."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + '\\n" + "'.join(clipped(line, _LONGEST_TEXT).translate(escapes) for line in lines) + '"'
