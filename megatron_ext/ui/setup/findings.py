"""A check's findings: each error beside the field that it is about, and all of them in a list."""

import re
from collections.abc import Iterator
from contextlib import suppress

from megatron_ext.arguments.settings import split_words
from megatron_ext.errors import UsageError, dests_of
from megatron_ext.ui.markup import Html, joined, note_list, tag
from megatron_ext.ui.setup import plan_picture
from megatron_ext.ui.setup.fields import FIELDS, SHARDING, Form, Kind
from megatron_ext.ui.setup.form import extra_parameters, paths_in, typed
from megatron_ext.ui.setup.verdict import Verdict
from megatron_ext.ui.texts import Translator

Marks = list[tuple[str | None, str]]
"""Each error, after the name of its field if it has one."""


def marks_of(verdict: Verdict, form: Form, say: Translator) -> Marks:
    marks: Marks = []
    for error in verdict.errors:
        name = field_of(error, form)
        marks.append((name, say.message(_without_flag(error, name, form))))
    if not verdict.fits:
        marks.append((None, plan_picture.verdict_line(verdict, say)))
    return marks


def field_of(error: str, form: Form) -> str | None:
    """The field that an error declares. Or else the one whose flag or path it mentions first."""
    declared = [name for name in FIELDS if name in dests_of([error]) and _counts(name, form)]
    places = [
        (found.start(), name)
        for word, name in _words_of_fields(form)
        if (found := re.search(rf"(?<![\w-]){re.escape(word)}(?![\w-])", error))
    ]
    # The sort is stable: a flag that the extra parameters repeat is theirs.
    mentioned = [name for _, name in sorted(places, key=lambda place: place[0])]
    both = [name for name in mentioned if name in declared]
    return next(iter(both + declared + mentioned), None)


def _counts(name: str, form: Form) -> bool:
    return FIELDS[name].applies(form)


def _words_of_fields(form: Form) -> Iterator[tuple[str, str]]:
    with suppress(UsageError):
        yield from ((each.flag, "extra") for each in split_words(extra_parameters(form)[0]))
    yield from ((word, "sharding") for word in SHARDING[form["sharding"]].split())
    for name, field in FIELDS.items():
        if field.is_flag and field.applies(form):
            yield field.flag, name
        if field.kind in (Kind.PATH, Kind.PATHS):
            yield from ((path, name) for path in paths_in(typed(form, name)))


def _without_flag(error: str, name: str | None, form: Form) -> str:
    """Beside its field, `--lr 0: ...` need not repeat what the field shows."""
    if name and FIELDS[name].is_flag:
        return error.removeprefix(f"{FIELDS[name].flag} {typed(form, name)}: ")
    return error


def error_list(marks: Marks, say: Translator) -> Html:
    """A field's name is a link to it."""
    items = []
    for name, message in marks:
        link = name and tag("a", say(f"labels.{name}"), href=f"#field-{name}")
        items.append(tag("li", link, ": " if link else None, message))
    headline = tag("p.verdict.failed", say("findings.errors", count=len(marks)))
    return joined([headline, tag("ul.errors", *items)])


def show(verdict: Verdict, marks: Marks, say: Translator) -> Html:
    if marks:
        return joined([error_list(marks, say), note_list(verdict.notices, say)])
    facts = [say("findings.processes", count=verdict.processes)]
    if verdict.steps:
        facts.append(say("findings.size", steps=verdict.steps, tokens=verdict.tokens_per_step))
    headline = tag("p.verdict.finished", say("findings.ok"), tag("span", " · ".join(facts)))
    if verdict.why_no_plan:
        reason = tag("span", say.message(verdict.why_no_plan))
        headline = tag("p.verdict.pending", say("findings.unplanned"), reason)
    return joined([headline, note_list(verdict.notices, say)])
