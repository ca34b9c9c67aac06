"""A report as HTML: the graph on the left, and beside each row of it what there is to say. It has no scripts."""

import collections
import functools
import importlib.resources
import itertools
from collections.abc import Iterator, Sequence
from xml.etree.ElementTree import Element

from kfuse.report.advice import advice_for
from kfuse.report.drawing import draw_row, width_for
from kfuse.report.layout import lay_out
from kfuse.report.markup import Child, preformatted, tag, to_html
from kfuse.report.outline import FoldRow, KernelRow, RefusalRow, Row, Section, outline
from kfuse.report.records import KernelReport, Temporary
from kfuse.report.summary import NOTHING_SUBMITTED, Summary
from kfuse.report.table import time_lines
from kfuse.report.wording import clipped, counted, extents, microseconds, plural, ranges, size

_CODE_IN_A_FILE, _CODE_IN_A_NOTEBOOK = 8_000_000, 500_000  # characters of IR and PTX
_LONGEST_NAME, _LONGEST_DETAIL = 200, 1000
_MOST_TEMPORARIES = 10

_DOCUMENT = """\
<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
{title}
<style>body {{ margin: 0 auto; padding: 24px 16px; max-width: 1120px; }}</style>
</head>
<body>
{report}
</body>
</html>
"""


def write_page(summary: Summary) -> str:
    """Return a whole document."""
    title = to_html(tag("title", f"kfuse: {summary.headline}"))
    return _DOCUMENT.format(title=title, report=write_fragment(summary, _CODE_IN_A_FILE))


def write_fragment(summary: Summary, room_for_code: int = _CODE_IN_A_NOTEBOOK) -> str:
    """Return HTML that can stand in another page. Its colours are mixed from that page's, whether light or dark."""
    sections = outline(summary.tallies)
    report = tag("div.report", *_header(summary), *_sections(sections, room_for_code), *_footer(summary, sections))
    report.attrib["class"] += " tex2jax_ignore mathjax_ignore"  # or a notebook would take `$` for mathematics
    return f"<style>{_style_sheet()}</style>{to_html(report)}"


@functools.cache
def _style_sheet() -> str:
    return importlib.resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")


def _header(summary: Summary) -> Iterator[Element]:
    if not summary.launches:
        yield tag("p.headline", "0 launches")
        why = "A launch counts once it is submitted, which is usually when its block ends."
        yield tag("p.muted", f"{NOTHING_SUBMITTED[0].upper()}{NOTHING_SUBMITTED[1:]}. {why}")
        return
    yield tag("p.headline", f"{counted(summary.launches, 'launch')} → {counted(summary.kernels, 'kernel')}")
    if times := time_lines(summary):
        yield tag("div.lead", tag("p.name", "Time"), tag("ul", *(tag("li", each) for each in times)))
    if advice := advice_for(summary):
        items = (tag("li", clipped(each, _LONGEST_DETAIL)) for each in advice)
        yield tag("div.lead", tag("p.name", "Advice"), tag("ul", *items))
    yield tag("ul.notes", *(tag("li", *note) for note in _notes(summary)))


def _notes(summary: Summary) -> Iterator[Sequence[Child]]:
    if summary.why_unfused:
        yield [tag("b", summary.why_unfused)]
    if summary.eliminated_bytes:
        yield [tag("b.temporary", size(summary.eliminated_bytes)), " of temporaries eliminated"]
    for reason, times in summary.reasons.items():
        yield [tag("b.refused", counted(times, "refusal")), " for ", tag("code", reason.name)]
    for cause, times in summary.early_submissions.items():
        yield [tag("b", counted(times, "early submission")), f" forced by {cause}"]
    if summary.scratch_bytes:
        yield [tag("b", size(summary.scratch_bytes)), " borrowed by time loops for second copies"]
    if summary.reserved_bytes:
        yield [tag("b", size(summary.reserved_bytes)), " of local memory reserved by the driver"]


def _footer(summary: Summary, sections: list[Section]) -> Iterator[Element]:
    if left_out := summary.launches - sum(len(section.positions) * section.times for section in sections):
        yield tag("p.caption", f"Not drawn, for lack of room: {counted(left_out, 'launch')}. report.to_dict() has all.")
    refusals_alone = sum(times for each, (_, times) in summary.tallies.items() if each.refusals and not each.kernels)
    if refusals_alone > sum(section.times for section in sections if not section.positions):
        yield tag("p.caption", "Some refusals are not drawn, for lack of room. report.refusals has all.")
    key: list[Child] = []
    if any(not edge.is_refused for section in sections for edge in section.edges):
        key.append("A grey arrow leads to a launch that must follow, among those that were planned together. ")
    if summary.eliminated_bytes:
        key += [
            tag("span.temporary", "name: size"),
            " is what a launch writes through that parameter, and is never stored. ",
        ]
    if summary.reasons:
        key.append("A dashed arrow is a refusal, and docs/refusals.md says what to do about each.")
    if key:
        yield tag("p.key", *key)


def _sections(sections: list[Section], room_for_code: int) -> Iterator[Element]:
    layouts = [lay_out(section) for section in sections]
    kernels = sum(isinstance(row, KernelRow) for section in sections for row in section.rows)
    longest_listing = room_for_code // max(2 * kernels, 1)
    for section, layout in zip(sections, layouts, strict=True):
        rows, width = tag("div.rows"), width_for(itertools.chain(*layout))
        for row, layers in zip(section.rows, layout, strict=True):
            graph, text = tag("div.graph", *draw_row(layers, width)), tag("div.text", *_text(row, longest_listing))
            rows.append(tag(_row_tag(row), graph, text))
        if section.is_familiar:
            note = tag("span.muted", " · kernels as above")
            yield tag("details.section", tag("summary.caption", *_caption(section), note), rows)
        elif len(sections) > 1 or section.times > 1:
            yield tag("div.section", tag("p.caption", *_caption(section)), rows)
        else:
            yield tag("div.section", rows)


def _caption(section: Section) -> Iterator[Child]:
    start, first_row = section.positions.start, section.rows[0]
    if section.positions:
        yield _launches(section.positions)
    elif isinstance(first_row, RefusalRow) and first_row.refusal.second < start:
        yield "Among the launches that ran as written"
    else:
        yield f"Before launch {start}"
    if section.times > 1:
        yield from (", and the same ", tag("b", counted(section.times - 1, "more time")))


def _row_tag(row: Row) -> str:
    if isinstance(row, KernelRow):
        return "div.row.kernel.fused" if len(row.kernel.members) > 1 else "div.row.kernel"
    return "div.row.folded" if isinstance(row, FoldRow) else "div.row.apart"


def _text(row: Row, longest_listing: int) -> Iterator[Element]:
    if isinstance(row, KernelRow):
        return _about_kernel(row, longest_listing)
    return _about_fold(row) if isinstance(row, FoldRow) else _about_refusal(row)


def _about_kernel(row: KernelRow, longest_listing: int) -> Iterator[Element]:
    kernel = row.kernel
    names = clipped(" + ".join(dict.fromkeys(kernel.member_names)), _LONGEST_NAME)
    yield tag("p.name", f"A time loop: {kernel.steps} steps of {names}" if kernel.steps > 1 else names)
    fate = ", fused as " if len(kernel.members) > 1 else ", alone as "
    if row.passes > 1:
        fate = f" in {row.passes} passes, of which the first is "
    yield tag("p.muted", _launches(kernel.members), fate, tag("code", clipped(kernel.name, _LONGEST_NAME)))
    yield tag("dl", *(tag("div", tag("dt", name), tag("dd", value)) for name, value in _resources(kernel)))
    if temporaries := [each for node in row.nodes for each in node.temporaries]:
        yield _temporaries(temporaries)
    for title, field, code in ("LLVM IR", "llvm_ir", kernel.llvm_ir), ("PTX", "ptx", kernel.ptx):
        if code is not None:
            yield _listing(title, field, code, longest_listing)


def _resources(kernel: KernelReport) -> Iterator[tuple[str, str]]:
    yield "grid", extents(kernel.grid)
    yield "block", extents(kernel.block)
    if kernel.registers is not None:
        yield "registers", str(kernel.registers)
    for name, nbytes in ("shared", kernel.shared_bytes), ("local", kernel.local_bytes):
        if nbytes is not None:
            yield name, size(nbytes) if nbytes else "0"
    for name, seconds in ("time", kernel.seconds), ("as written", kernel.unfused_seconds):
        if seconds is not None:
            yield name, microseconds(seconds)


def _temporaries(temporaries: list[Temporary]) -> Element:
    alike: dict[tuple[str, str], list[Temporary]] = collections.defaultdict(list)
    for each in temporaries:
        alike[each.kernel, each.parameter].append(each)
    items = [
        tag(
            "li",
            tag("code.temporary", clipped(parameter)),
            f" of {clipped(kernel)}: {_total(own)}",
            tag("span.muted", f" in {_launches([each.position for each in own]).lower()}"),
        )
        for (kernel, parameter), own in alike.items()
    ]
    if len(items) > _MOST_TEMPORARIES:
        items[_MOST_TEMPORARIES:] = [tag("li.muted", f"and {len(items) - _MOST_TEMPORARIES} more")]
    return tag("div.eliminated", tag("p", tag("b.temporary", _total(temporaries)), " eliminated"), tag("ul", *items))


def _listing(title: str, field: str, code: str, longest: int) -> Element:
    lines = counted(len(code.splitlines()), "line")
    rest = tag("p.muted", f"Cut short here. This kernel's {field} in report.kernels is whole.")
    summary = tag("summary", title, tag("span.muted", f" {lines}"))
    return tag("details", summary, preformatted(code[:longest]), rest if len(code) > longest else None)


def _about_fold(row: FoldRow) -> Iterator[Element]:
    (node,), fold = row.nodes, row.fold
    if not fold.period:
        yield tag("p.name", f"{counted(row.kernels, 'kernel')} not drawn, for lack of room")
    else:
        subject = "The kernel above is" if fold.period == 1 else f"The {fold.period} kernels above are"
        sizes = ", with other grids" if row.has_other_grids else ""
        yield tag("p.name", f"{subject} repeated {counted(fold.repeats, 'time')}{sizes}")
    eliminated = f", with {_total(node.temporaries)} eliminated" if node.temporaries else ""
    yield tag("p.muted", f"{_launches(node.positions)} in {counted(row.kernels, 'kernel')}{eliminated}")


def _about_refusal(row: RefusalRow) -> Iterator[Element]:
    refusal = row.refusal
    launches = f"Launches {refusal.first} and {refusal.second}"
    if refusal.first == refusal.second:
        launches = f"Launch {refusal.first}"
    yield tag("p", tag("b.refused", f"{launches} not fused:"), f" {refusal.reason.value}")
    yield tag("p.detail", clipped(refusal.detail, _LONGEST_DETAIL))
    if row.left_out:
        yield tag("p.muted", f"And {row.left_out} more here, which are in report.refusals.")


def _launches(positions: Sequence[int]) -> str:
    return f"{plural(len(positions), 'Launch')} {ranges(positions)}"


def _total(temporaries: Sequence[Temporary]) -> str:
    return size(sum(each.nbytes for each in temporaries))
