"""HTML in which text stays text: whatever was not made here is escaped."""

import html
from collections.abc import Iterable


class Html(str):
    """Markup that is safe to show as it is."""


def joined(children: Iterable[object]) -> Html:
    """`None` and empty texts are left out."""
    present = (child for child in children if child is not None)
    return Html("".join(c if isinstance(c, Html) else html.escape(str(c)) for c in present))


def tag(name: str, *children: object, **attributes: object) -> Html:
    """`tag("p.note", "a < b", data_row=1)` is `<p class="note" data-row="1">a &lt; b</p>`."""
    name, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    written = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Html(f"<{name}{written}>{joined(children)}</{name}>")
