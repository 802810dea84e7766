"""Files of conversations, tokenized once and in parallel into a cache that every rank maps.

A file's folder has flat arrays: `tokens` and `is_answer`, `example_ends` for where each example
ends in those, and `row_ends` for where each row's examples end. `extras` and `extra_ends` hold
whatever else a task keeps of each row, as JSON. `facts.json` has the notes.
"""

import functools
import json
import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import megatron_ext
from megatron_ext.chat.conversations import ConversationEncoder, Example
from megatron_ext.chat.rows import COLUMNS, column_map, read_row
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.cache import cache_root, digest, file_identity, made_once, scratch_root
from megatron_ext.files.new_folder import building
from megatron_ext.files.records import InvalidRecord
from megatron_ext.launch.host import usable_cores
from megatron_ext.preprocess.options import ConversationOptions, InputOptions
from megatron_ext.preprocess.records import fields_of
from megatron_ext.preprocess.sources import BATCH_CHARACTERS, RawBatch, find_inputs, read_batches
from megatron_ext.preprocess.workers import encode_all
from megatron_ext.progress import progress_bar

VERSION = 2
"""It is part of a folder's name. Raise it when the same row would give other tokens or masks."""
_TYPES = {"tokens": np.int32, "is_answer": bool, "example_ends": np.int64, "row_ends": np.int64}
_TYPES |= {"extras": np.uint8, "extra_ends": np.int64}
_MOST_PROBLEMS = 10
_MOST_NOTES = 12


def mapped(path: Path, dtype: type) -> np.ndarray:
    return np.memmap(path, dtype, "r") if path.stat().st_size else np.empty(0, dtype)


class TokenizedFile:
    def __init__(self, path: Path, folder: Path) -> None:
        self.path = path
        self.folder = folder
        try:
            self.facts = json.loads((folder / "facts.json").read_bytes())
            self.arrays = {name: mapped(folder / name, dtype) for name, dtype in _TYPES.items()}
            if {name: len(each) for name, each in self.arrays.items()} != self.facts["lengths"]:
                raise ValueError("a file is cut short")
        except (OSError, ValueError) as error:
            raise UsageError(f"the cache of {path} is damaged. Delete {folder}.") from error

    def __reduce__(self) -> tuple[type, tuple[Path, Path]]:
        """A loader's worker maps the files itself. A pickle would hold all their contents."""
        return TokenizedFile, (self.path, self.folder)

    def __len__(self) -> int:
        return len(self.arrays["example_ends"])

    def __getitem__(self, number: int) -> Example:
        ends = self.arrays["example_ends"]
        span = slice(ends[number - 1] if number else 0, ends[number])
        return Example(self.arrays["tokens"][span], self.arrays["is_answer"][span])

    def extra(self, row: int) -> Any:
        ends = self.arrays["extra_ends"]
        return json.loads(self.arrays["extras"][ends[row - 1] if row else 0 : ends[row]].tobytes())

    @property
    def rows(self) -> int:
        return len(self.arrays["row_ends"])

    @property
    def tokens(self) -> int:
        return len(self.arrays["tokens"])

    @property
    def longest(self) -> int:
        return self.facts["longest"]

    def lengths(self) -> np.ndarray:
        return np.diff(self.arrays["example_ends"], prepend=0)

    def examples_of(self, first_row: int, end_row: int) -> range:
        ends = self.arrays["row_ends"]
        return range(*(int(ends[row - 1]) if row else 0 for row in (first_row, end_row)))

    def rows_in(self, span: tuple[float, float]) -> tuple[int, int]:
        """Of a part of --split. A row's examples stay together, since they share their words."""
        return round(span[0] * self.rows), round(span[1] * self.rows)

    def notes(self) -> Iterator[str]:
        for note, (count, first) in list(self.facts["notes"].items())[:_MOST_NOTES]:
            yield f"{self.path}: {count:,} of {self.facts['read']:,} rows {note} (first: {first})."


@dataclass
class EncodedRow:
    examples: list[Example]
    extra: Any = None


@dataclass
class _EncodedBatch:
    rows: list[EncodedRow]
    notes: list[tuple[str, str]]
    """Each with the row that it is about."""
    problems: list[str]
    read: int
    bytes_read: int


class ConversationReader:
    """A subclass reads other rows, with its own `keys`, `variant` and `encode_row`."""

    keys: tuple[str, ...] = COLUMNS
    variant = ""
    """It keeps a subclass's files apart in the cache."""

    def __init__(
        self, tokenizer: Tokenizer, options: ConversationOptions, cache: str | None = None
    ) -> None:
        self.encoder = ConversationEncoder(tokenizer, options.chat_template)
        self.columns = column_map(options.data_columns, self.keys)
        self.root = cache_root(cache) / "conversations"
        self.reading = InputOptions()
        self.open = functools.cache(self._open)  # A pipe can be read only once.

    def _open(self, pattern: str) -> list[TokenizedFile]:
        """The files that a name, a glob or a folder stands for."""
        if os.path.exists(pattern) and not (os.path.isfile(pattern) or os.path.isdir(pattern)):
            return [self._open_pipe(Path(pattern))]
        files = []
        for path in find_inputs([pattern], "--data-path"):
            folder = self.root / digest(self._identity, file_identity(path))
            make = functools.partial(self._tokenize, path, path)
            files.append(TokenizedFile(path, made_once(folder, make)))
        return files

    def _open_pipe(self, path: Path) -> TokenizedFile:
        copy = Path(tempfile.mkdtemp(dir=scratch_root()), path.name)
        with path.open("rb") as pipe, copy.open("wb") as file:
            shutil.copyfileobj(pipe, file)
        folder = copy.with_name(copy.parent.name)
        self._tokenize(path, copy, folder)
        return TokenizedFile(path, folder)

    @functools.cached_property
    def _identity(self) -> str:
        """All but the file that decides its tokens."""
        tokenizer, template = self.encoder.tokenizer, self.encoder.template
        facts: list[object] = [tokenizer.kind, tokenizer.vocab_size, tokenizer.eod, self.columns]
        if template:
            library = template.library
            facts += [template.template or library.chat_template, library.special_tokens_map]
            facts.append(template.ending)
        if template and hasattr(template.library, "backend_tokenizer"):
            facts.append(template.library.backend_tokenizer.to_str())
        elif tokenizer.reads_text:
            facts += [tokenizer.fingerprint(tokenizer.vocab_size), tokenizer.tokenize(" A  1é\n")]
        if tokenizer.kind == "SFTTokenizer":
            facts.append(getattr(tokenizer.inner._tokenizer, "_prompt_config", None))
        return digest(VERSION, megatron_ext.__version__, self.variant, facts)

    def encode_row(self, row: dict[str, Any], place: str, notes: set[str]) -> list[EncodedRow]:
        """Mostly one, and none for a row that is left out. `notes` gains what was odd."""
        examples = self.encoder.encode(read_row(row, self.columns), notes)
        examples = [example for example in examples if example.has_target]
        if self.encoder.tokenizer.kind == "SFTTokenizer":  # Each is a conversation of its own.
            return [EncodedRow([example]) for example in examples]
        return [EncodedRow(examples)] if examples else []

    def _encode(self, name: Path, batch: RawBatch) -> _EncodedBatch:
        encoded = _EncodedBatch([], [], [], len(batch.records), batch.bytes_read)
        for number, record in batch.records:
            place = f"{'line' if batch.counts_lines else 'row'} {number}"
            notes: set[str] = set()
            try:
                encoded.rows += self.encode_row(fields_of(record, self.reading), place, notes)
            except InvalidRecord as error:
                encoded.problems.append(f"{name}, {place}: {error}")
                continue
            encoded.notes += [(note, place) for note in sorted(notes)]
        return encoded

    def _tokenize(self, name: Path, path: Path, folder: Path) -> None:
        size = path.stat().st_size
        workers = min(usable_cores(), 1 + size // BATCH_CHARACTERS)
        batches = read_batches(path, self.reading, [*self.columns, *self.keys])
        encode = functools.partial(self._encode, name)
        is_quick = workers == 1 and size < BATCH_CHARACTERS
        with building(folder) as draft, ExitStack() as stack:
            writer = stack.enter_context(closing(_Writer(draft)))
            advance = stack.enter_context(
                progress_bar("tokenizing", size, in_bytes=True, will_fork=True, hidden=is_quick)
            )
            shown = 0
            results = encode_all(enumerate(batches), encode, workers)
            for _, encoded in stack.enter_context(closing(results)):
                if encoded.problems:
                    raise UsageError(*encoded.problems[:_MOST_PROBLEMS])
                writer.add(encoded)
                advance(encoded.bytes_read - shown)
                shown = encoded.bytes_read
            if not writer.read:
                raise UsageError(f"{name} has no rows.")


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = {name: (folder / name).open("wb") for name in _TYPES}
        self.lengths = dict.fromkeys(_TYPES, 0)
        self.read = 0
        self.longest = 0
        self.counts: Counter[str] = Counter()
        self.firsts: dict[str, str] = {}

    def add(self, batch: _EncodedBatch) -> None:
        examples = [example for row in batch.rows for example in row.examples]
        sizes = [len(example.tokens) for example in examples]
        counts = [len(row.examples) for row in batch.rows]
        extras = [json.dumps(row.extra, default=str) for row in batch.rows if row.extra is not None]
        self._append("extra_ends", [self.lengths["extras"] + np.cumsum([*map(len, extras)])])
        self._append("extras", [np.frombuffer("".join(extras).encode(), np.uint8)])
        self._append("row_ends", [self.lengths["example_ends"] + np.cumsum(counts)])
        self._append("example_ends", [self.lengths["tokens"] + np.cumsum(sizes)])
        self._append("tokens", [example.tokens for example in examples])
        self._append("is_answer", [example.is_answer for example in examples])
        self.read += batch.read
        self.longest = max([self.longest, *sizes])
        for note, place in batch.notes:
            self.counts[note] += 1
            self.firsts.setdefault(note, place)

    def _append(self, name: str, parts: list[np.ndarray]) -> None:
        values = np.concatenate(parts or [np.empty(0)]).astype(_TYPES[name])
        self.files[name].write(values.tobytes())
        self.lengths[name] += len(values)

    def close(self) -> None:
        for file in self.files.values():
            file.close()
        # What is lost matters more than a key that is not read, of which a file can have many.
        ordered = sorted(self.counts, key=lambda note: note.startswith("have the key"))
        notes = {note: [self.counts[note], self.firsts[note]] for note in ordered}
        facts = {"version": VERSION, "read": self.read, "longest": self.longest, "notes": notes}
        (self.folder / "facts.json").write_text(json.dumps(facts | {"lengths": self.lengths}))
