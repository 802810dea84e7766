"""HTML in which text stays text: whatever was not made here is escaped."""

import html
from collections.abc import Iterable

from megatron_ext.ui.texts import Translator

_MOST_OPEN_NOTES = 3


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


def note_list(notices: list[str], say: Translator) -> Html:
    """Many are folded away, unless one is a warning."""
    if not notices:
        return Html()
    items = tag("ul.notes", *(tag("li", say.message(notice)) for notice in notices))
    is_open = len(notices) <= _MOST_OPEN_NOTES or any("WARNING" in each for each in notices)
    summary = tag("summary", say("findings.notes", count=len(notices)))
    return tag("details", summary, items, open="" if is_open else None)
