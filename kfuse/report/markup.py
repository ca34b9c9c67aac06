"""Builds HTML and SVG as a tree, so that text can never become markup."""

from xml.etree.ElementTree import Element, tostring

from kfuse.report.wording import printable

Child = Element | str | None


def tag(name: str, *children: Child, **attributes: object) -> Element:
    """Return an element, as `tag("p.note", "text")`. Classes follow dots, and `_` in an attribute stands for `-`."""
    name, *classes = name.split(".")
    element = Element(name, {key.replace("_", "-"): str(value) for key, value in attributes.items()})
    if classes:
        element.set("class", " ".join(f"kf-{each}" for each in classes))  # a notebook has styles for plain names
    for child in children:
        if isinstance(child, Element):
            element.append(child)
        elif child and len(element):
            element[-1].tail = (element[-1].tail or "") + printable(child)
        elif child:
            element.text = (element.text or "") + printable(child)
    return element


def preformatted(text: str) -> Element:
    element = Element("pre")
    element.text = "\n".join(printable(line.expandtabs()) for line in text.split("\n"))
    return element


def to_html(element: Element) -> str:
    return tostring(element, encoding="unicode", method="html")
