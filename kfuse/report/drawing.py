"""Draws one row of the graph as SVG. It has no ids, so any number of pictures can share a notebook."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree.ElementTree import Element

from kfuse.report.layout import LINE, PADDING, Box, Layer, Strand
from kfuse.report.markup import tag
from kfuse.report.outline import Kind
from kfuse.report.wording import clipped

_GAP = 26  # above each layer
_FOOT = 12  # below the last
_MARGIN = 14
_ARROW = 6
_LONGEST_TOOLTIP = 300


class _Stroke(NamedTuple):
    path: str
    is_refused: bool


def width_for(layers: Iterable[Layer]) -> int:
    """Return a width that all these layers fit in. Rows must share it, for their edges to meet."""
    return 2 * (max((reach for layer in layers for reach in layer.reach.values()), default=0) + _MARGIN)


def draw_row(layers: list[Layer], width: int) -> list[Element]:
    """Return the picture, and a second one that stretches to carry its edges down past the text beside it."""
    strokes: list[_Stroke] = []
    shapes: list[Element] = []
    bottom = 0
    for layer in layers:
        top = bottom + _GAP
        bottom = top + max(box.height for box in layer.boxes) + (_FOOT if layer is layers[-1] else 0)
        strokes += (_curve(strand, top) for strand in sorted(layer.strands))
        strokes += (_Stroke(f"M{stem.x} {top + stem.top}V{bottom}", stem.is_refused) for stem in sorted(layer.stems))
        shapes += (_arrow(strand, top) for strand in sorted(layer.strands) if strand.has_arrow)
        shapes += (_node(box, top) for box in layer.boxes)
    onward = [_Stroke(f"M{stem.x} 0V1", stem.is_refused) for stem in sorted(layers[-1].stems)]
    return [
        _picture("svg", [*_edges(strokes), *shapes], width, bottom, font_family="monospace", font_size=12),
        _picture("svg.onward", _edges(onward), width, 1, preserveAspectRatio="none"),
    ]


def _picture(name: str, shapes: Iterable[Element], width: int, height: int, **attributes: object) -> Element:
    view = f"{-width // 2} 0 {width} {height}"
    return tag(name, *shapes, viewBox=view, width=width, height=height, fill="currentColor", **attributes)


def _curve(strand: Strand, layer_top: int) -> _Stroke:
    start, end = layer_top - _GAP, layer_top - (_ARROW if strand.has_arrow else 0)
    middle = (start + end) // 2
    path = f"M{strand.x_above} {start}C{strand.x_above} {middle} {strand.x} {middle} {strand.x} {end}"
    return _Stroke(path, strand.is_refused)


def _arrow(strand: Strand, layer_top: int) -> Element:
    return tag(
        "path.arrow.refused" if strand.is_refused else "path.arrow", d=f"M{strand.x} {layer_top}l-3.5 -{_ARROW}h7z"
    )


def _edges(strokes: list[_Stroke]) -> Iterator[Element]:
    """The attributes keep the picture legible where a viewer strips the style sheet."""
    if solid := "".join(each.path for each in strokes if not each.is_refused):
        yield tag("path.edge", d=solid, fill="none", stroke="currentColor")
    if dashed := "".join(each.path for each in strokes if each.is_refused):
        yield tag("path.edge.refused", d=dashed, fill="none", stroke="currentColor", stroke_dasharray="4 3")


def _node(box: Box, top: int) -> Element:
    label, left = box.label, box.x - box.width // 2
    radius = box.height // 2 if box.node.kind is Kind.REFUSAL else 6
    x, baseline = left + PADDING[0], top + PADDING[1] + LINE - 4
    positions = tag("tspan.muted", f"{label.positions} ") if label.positions else None
    tooltip = clipped(box.node.label, _LONGEST_TOOLTIP)
    return tag(
        f"g.{box.node.kind.value}",
        tag("title", tooltip) if tooltip != label.name else None,
        tag("rect", x=left, y=top, width=box.width, height=box.height, rx=radius, fill="none", stroke="currentColor"),
        tag("text", positions, label.name, x=x, y=baseline),
        *(tag("text.temporary", note, x=x, y=baseline + LINE * line) for line, note in enumerate(label.notes, start=1)),
    )
