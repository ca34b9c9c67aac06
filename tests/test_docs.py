"""The manual's examples run and print what it shows, and its links lead somewhere.

The `python` blocks of a page share a namespace and run in order on sim. A `text` block right after one is its output.
A block whose fence says `python gpu` is left out there; a page with any also runs whole on a GPU.
"""

import re
from pathlib import Path
from typing import NamedTuple

import pytest

import kfuse

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "design.md", *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```.*?^```$", re.MULTILINE | re.DOTALL)
EXAMPLE = re.compile(r"^```python( gpu)?\n(.*?)^```$(?:\s*^```text\n(.*?)^```$)?", re.MULTILINE | re.DOTALL)


class Example(NamedTuple):
    code: str
    needs_gpu: bool
    output: str | None


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples_of(page):
    """Return a page's examples, padded so that a traceback gives the page's own line numbers."""
    text = read(page)
    return [
        Example("\n" * text.count("\n", 0, found.start(2)) + found[2], bool(found[1]), found[3])
        for found in EXAMPLE.finditer(text)
    ]


def runs():
    for page in PAGES:
        needs = {example.needs_gpu for example in examples_of(page)}
        if False in needs:
            yield pytest.param(page, "sim")
        if True in needs:
            yield pytest.param(page, "cuda", marks=pytest.mark.gpu)


def without_registers(output):
    """Blank a report's register counts, which change with the release of the assembler."""
    return re.sub(r"^(  \d.* )\d+ +(\d+)$", r"\1- \2", output, flags=re.MULTILINE)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(("page", "default_device"), list(runs()))
def test_examples_run_and_print_what_is_shown(page, default_device, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("KFUSE_DEVICE", default_device)
    monkeypatch.delenv("KFUSE_DISABLE", raising=False)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples_of(page):
        if default_device == "cuda" or not example.needs_gpu:
            exec(compile(example.code, ROOT / page, "exec"), namespace)
            printed = capsys.readouterr().out
            if example.output is not None:
                assert without_registers(printed) == without_registers(example.output)


def test_the_readme_shows_a_fusion_that_needs_no_gpu():
    first = next(each for each in examples_of("README.md") if not each.needs_gpu)
    assert "2 launches -> 1 kernel" in first.output


def test_every_reason_is_explained():
    explained = re.findall(r"^\| `([A-Z_]+)` \|", read("docs/refusals.md"), re.MULTILINE)
    assert sorted(explained) == sorted(reason.name for reason in kfuse.Reason)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCED.sub("", read(page)))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = (ROOT / page).parent / path if path else ROOT / page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link
