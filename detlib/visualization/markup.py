"""Building HTML as a tree, so that a user's text can only ever be text."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, tostring

Content = Element | str


def tag(name: str, /, *contents: Content, **attributes: object) -> Element:
    """An underscore in an attribute's name is a hyphen, or nothing at its end, as in `class_`."""
    named = {key.rstrip("_").replace("_", "-"): str(value) for key, value in attributes.items()}
    element = Element(name, named)
    for content in contents:
        if not isinstance(content, str):
            element.append(content)
        elif len(element):
            element[-1].tail = (element[-1].tail or "") + content
        else:
            element.text = (element.text or "") + content
    return element


def table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> Element:
    """The first cell of a row is its name."""
    head = tag("tr", *(tag("th", text) for text in heads))
    body = [tag("tr", tag("th", row[0]), *(tag("td", text) for text in row[1:])) for row in rows]
    return tag("div", tag("table", tag("thead", head), tag("tbody", *body)), class_="scrolls")


def document(root: Element) -> bytes:
    text = "<!DOCTYPE html>\n" + tostring(root, "unicode", method="html")
    return text.encode(errors="backslashreplace")
