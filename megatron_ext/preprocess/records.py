"""From a raw record to the text in it, or to the reason why it has none."""

import json
from typing import Any

from megatron_ext.errors import UsageError
from megatron_ext.files.records import InvalidRecord, parse_json_line
from megatron_ext.preprocess.options import InputOptions
from megatron_ext.preprocess.sources import RawBatch

Document = list[str]
"""A document's sentences. Most documents are not split, and so have one."""


_PROBLEMS_SHOWN = 5


def place(batch: RawBatch, number: int) -> str:
    if not batch.counts_lines:
        return f"{batch.path}, row {number}"
    return f"{batch.path}:{number}"


def stop_at(problems: list[str]) -> UsageError:
    """The error for invalid records: the first few, and the way out."""
    shown = problems[:_PROBLEMS_SHOWN]
    if len(problems) > len(shown):
        shown.append(f"and {len(problems) - len(shown)} more like it nearby.")
    shown[-1] += "\nFix the input, or pass --skip-invalid to leave such out."
    return UsageError(*shown)


def parse_record(record: Any, form: str, options: InputOptions) -> list[Document]:
    """One document for each of `--json-keys`."""
    if form == "text" and record is not None:
        if len(options.json_keys) > 1:
            raise UsageError("plain text has no keys. Give --json-keys one name, for the output.")
        if "\0" in record:
            raise InvalidRecord("it holds a zero byte, so this is not plain text.")
        return [_document(record, "the text")]
    fields = fields_of(record, options)
    for key in options.json_keys:
        if key not in fields:
            keys = ", ".join(map(repr, list(fields)[:8])) or "none"
            raise InvalidRecord(f"no key {key!r}; it has {keys}. --json-keys chooses the key.")
    return [_document(fields[key], repr(key)) for key in options.json_keys]


def fields_of(record: Any, options: InputOptions) -> dict[str, Any]:
    """Of a record that is not plain text."""
    if record is None:
        raise InvalidRecord(f"the record is longer than --max-record-mb {options.max_record_mb:g}.")
    if isinstance(record, InvalidRecord):
        raise record
    value = parse_json_line(record) if isinstance(record, str) else record
    if not isinstance(value, dict):
        raise InvalidRecord("not a JSON object. JSONL has one object on each line.")
    return value


def _document(value: Any, name: str) -> Document:
    sentences = value if isinstance(value, list) else [value]
    for sentence in sentences:
        if not isinstance(sentence, str):
            raise InvalidRecord(f"{name} is {json.dumps(sentence, default=str)[:40]}, not text.")
        # Bytes that did not decode, and half of an escaped pair, both show as surrogates.
        if not sentence.isascii():
            try:
                sentence.encode()
            except UnicodeEncodeError:
                raise InvalidRecord(f"{name} is not valid Unicode. Save it as UTF-8.") from None
    return sentences
