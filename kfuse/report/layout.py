"""Places a section's nodes in layers, from top to bottom, and routes its edges. x counts pixels from the centre.

Each layer belongs to one row, so a row can be drawn alone, beside text of any height. An edge that skips layers runs
in a straight *lane* beside them, which it shares with the other edges from its node.
"""

import collections
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from kfuse.report.labels import Label, label_of
from kfuse.report.outline import Edge, Kind, Node, Row, Section

COLUMN, LINE = 7.3, 16
"""The width and the height of a character."""
PADDING = 11, 6
_WIDEST_LAYER = 470
_BETWEEN_NODES, _BETWEEN_LANES = 12, 12
_REFUSAL_SHIFT = 14  # keeps a refused edge apart from a dependency that meets the same node


@dataclass(eq=False)
class Box:
    """A node in its place. `x` is its middle."""

    node: Node
    label: Label
    width: int
    x: int = 0

    @property
    def height(self) -> int:
        return LINE * (1 + len(self.label.notes)) + 2 * PADDING[1]


class Strand(NamedTuple):
    """The part of an edge between the layer above and this one."""

    x_above: int
    x: int
    is_refused: bool
    has_arrow: bool


class Stem(NamedTuple):
    """The part of an edge that runs straight down to the end of a layer."""

    x: int
    is_refused: bool
    top: int = 0
    """The height of the node that it leaves, or 0 in a lane."""


@dataclass(eq=False)
class Layer:
    boxes: list[Box] = field(default_factory=list)
    strands: set[Strand] = field(default_factory=set)
    stems: set[Stem] = field(default_factory=set)
    reach: dict[int, int] = field(default_factory=dict)
    """How far its nodes and lanes extend to the left (-1) and to the right (1)."""

    @property
    def width_of_boxes(self) -> int:
        return sum(box.width + _BETWEEN_NODES for box in self.boxes) - _BETWEEN_NODES


def lay_out(section: Section) -> list[list[Layer]]:
    """Return the layers of each row."""
    predecessors: dict[Node, list[Node]] = collections.defaultdict(list)
    for edge in section.edges:
        predecessors[edge.after].append(edge.before)
    rows = [_layers_of(row, predecessors) for row in section.rows]
    layers = [layer for row in rows for layer in row]
    boxes = {box.node: box for layer in layers for box in layer.boxes}
    widest = max(layer.width_of_boxes for layer in layers)
    for layer in layers:
        above = {box: [boxes[each].x for each in predecessors[box.node]] or [0] for box in layer.boxes}
        _place(layer, {box: statistics.fmean(xs) for box, xs in above.items()}, widest)
    _Router(layers, section.edges).route()
    return rows


def _layers_of(row: Row, predecessors: dict[Node, list[Node]]) -> list[Layer]:
    """Put each node in the first layer that is below its predecessors and has room."""
    labels = {node: label_of(node) for node in row.nodes}
    layers: dict[int, Layer] = collections.defaultdict(Layer)
    depths: dict[Node, int] = {}
    for node in row.nodes:
        columns = max(labels[each].columns for each in row.nodes if each.kind is node.kind)  # one width looks calmer
        width = math.ceil(columns * COLUMN) + 2 * PADDING[0]
        depth = max((depths[each] + 1 for each in predecessors[node] if each in depths), default=0)
        while layers[depth].boxes and layers[depth].width_of_boxes + _BETWEEN_NODES + width > _WIDEST_LAYER:
            depth += 1
        layers[depth].boxes.append(Box(node, labels[node], width))
        depths[node] = depth
    return list(layers.values())


def _place(layer: Layer, wishes: dict[Box, float], room: int) -> None:
    """Put a layer's boxes side by side, near the x that each wishes for, within a width around the centre."""
    width = layer.width_of_boxes
    slack = (room - width) // 2
    left = max(-slack, min(slack, round(statistics.fmean(wishes.values())))) - width // 2
    layer.reach = {-1: -left, 1: left + width}
    for box in sorted(wishes, key=wishes.__getitem__):
        box.x = left + box.width // 2
        left += box.width + _BETWEEN_NODES


class _Router:
    """Adds strands and stems to layers whose boxes have been placed."""

    def __init__(self, layers: list[Layer], edges: list[Edge]) -> None:
        self._layers, self._edges = layers, edges
        self._box = {box.node: box for layer in layers for box in layer.boxes}
        self._depth = {box.node: depth for depth, layer in enumerate(layers) for box in layer.boxes}
        self._sources = {edge.before for edge in edges if not edge.is_refused}
        self._targets = {edge.after for edge in edges if not edge.is_refused}

    def route(self) -> None:
        """Short and central edges go first, so that the others pass around them."""
        bundles: dict[tuple[Node, bool], list[Node]] = collections.defaultdict(list)
        for edge in self._edges:
            bundles[edge.before, edge.is_refused].append(edge.after)

        def rank(bundle: tuple[Node, bool]) -> tuple[int, int]:
            source, _ = bundle
            return len(self._skipped(source, bundles[bundle])), abs(self._box[source].x)

        for source, is_refused in sorted(bundles, key=rank):
            self._route_bundle(source, is_refused, bundles[source, is_refused])

    def _skipped(self, source: Node, targets: list[Node]) -> list[Layer]:
        return self._layers[self._depth[source] + 1 : max(self._depth[each] for each in targets)]

    def _route_bundle(self, source: Node, is_refused: bool, targets: list[Node]) -> None:
        depth, box = self._depth[source], self._box[source]
        start = x = box.x + (_REFUSAL_SHIFT if is_refused and source in self._sources else 0)
        self._layers[depth].stems.add(Stem(start, is_refused, box.height))
        skipped = self._skipped(source, targets)
        lane = _new_lane(skipped, start, statistics.fmean(self._box[each].x for each in targets)) if skipped else start
        for layer in skipped:
            layer.strands.add(Strand(x, lane, is_refused, has_arrow=False))
            layer.stems.add(Stem(lane, is_refused))
            x = lane
        for target in targets:
            x_above = start if self._depth[target] == depth + 1 else lane
            end = self._box[target].x + (_REFUSAL_SHIFT if is_refused and target in self._targets else 0)
            has_arrow = target.kind is not Kind.REFUSAL
            self._layers[self._depth[target]].strands.add(Strand(x_above, end, is_refused, has_arrow))


def _new_lane(layers: list[Layer], start: int, end: float) -> int:
    """Take a free x to the left or the right of these layers, whichever makes the shorter way from `start` to `end`."""
    lanes = {
        side: side * max(side * start, *(layer.reach[side] + _BETWEEN_LANES for layer in layers)) for side in (-1, 1)
    }
    side = min(lanes, key=lambda side: abs(lanes[side] - start) + abs(lanes[side] - end))
    for layer in layers:
        layer.reach[side] = side * lanes[side]
    return lanes[side]
