"""The page's words, its markup, and who may reach it."""

import re
import string

from megatron_ext.ui.markup import tag
from megatron_ext.ui.setup.fields import FIELDS, Kind
from megatron_ext.ui.texts import catalog


def entries(language):
    tables = catalog(language)
    return {(table, key): text for table in tables for key, text in tables[table].items()}


def test_both_languages_have_every_text_with_the_same_blanks():
    def blanks(text):
        return {name for _, name, _, _ in string.Formatter().parse(text) if name}

    english, chinese = entries("en"), entries("zh")
    assert {key: blanks(chinese[key]) for key in english} == {
        key: blanks(text) for key, text in english.items()
    }
    assert {table for table, _ in chinese.keys() - english.keys()} == {"help", "messages"}


def test_each_field_has_a_label_and_chinese_help():
    texts = catalog("zh")
    assert texts["labels"].keys() == FIELDS.keys()
    assert texts["help"].keys() == {name for name in FIELDS if FIELDS[name].kind is not Kind.RADIO}
    assert all(re.search("[\u4e00-\u9fff]", text) for text in texts["help"].values())


def test_text_stays_text_in_markup():
    made = tag("p.a.b", "<i>", tag("b", "&"), None, data_name='"><', title=None)
    assert made == '<p class="a b" data-name="&quot;&gt;&lt;">&lt;i&gt;<b>&amp;</b></p>'


def test_another_address_needs_a_password(refusal, monkeypatch):
    monkeypatch.delenv("MEGATRON_EXT_PASSWORD", raising=False)
    assert "Set a password" in refusal("ui --host 0.0.0.0")
