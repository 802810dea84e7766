"""Tokenizing batches of records on several cores, in order and in bounded memory."""

import functools
import gc
import itertools
import multiprocessing
import os
import signal
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.files.records import InvalidRecord
from megatron_ext.preprocess.batch_encoding import BatchEncoder, encoder_of
from megatron_ext.preprocess.options import InputOptions
from megatron_ext.preprocess.records import Document, parse_record, place
from megatron_ext.preprocess.sources import RawBatch


@dataclass(frozen=True)
class Encoded:
    """Documents of one key, laid out as Megatron stores them."""

    tokens: np.ndarray
    sequence_lengths: np.ndarray
    sequences_per_document: np.ndarray


@dataclass(frozen=True)
class EncodedBatch:
    """A batch's documents for each of `--json-keys`, and what is wrong with its other records."""

    by_key: list[Encoded]
    problems: list[str]
    bytes_read: int


@dataclass(frozen=True)
class RecordEncoder:
    """Parses and tokenizes a batch of records. This is all that a worker does."""

    tokenizer: Tokenizer
    options: InputOptions
    eod: int | None
    """The token that ends each document, if any."""
    dtype: type

    @functools.cached_property
    def _tokenize(self) -> BatchEncoder:
        return encoder_of(self.tokenizer)

    def __call__(self, batch: RawBatch) -> EncodedBatch:
        records = []
        problems = []
        for number, raw in batch.records:
            try:
                record = parse_record(raw, batch.format, self.options)
                if not self.tokenizer.reads_text:
                    self._check_ids(record)
                records.append(record)
            except InvalidRecord as error:
                problems.append(f"{place(batch, number)}: {error}")
        keys = range(len(self.options.json_keys))
        encoded = [self._encode([record[key] for record in records]) for key in keys]
        return EncodedBatch(encoded, problems, batch.bytes_read)

    def _check_ids(self, record: list[Document]) -> None:
        limit = self.tokenizer.vocab_size
        for sentence in itertools.chain.from_iterable(record):
            for word in sentence.split(" "):
                if not (word.isdecimal() and len(word) < 12 and int(word) < limit):
                    raise InvalidRecord(
                        f"{word[:20]!r} is not an id below --vocab-size {limit}. NullTokenizer "
                        "takes ids with one space between them."
                    )

    def _encode(self, documents: list[Document]) -> Encoded:
        sentences = iter(self._tokenize([text for each in documents for text in each]))
        sequences: list[Sequence[int]] = []
        counts = []
        appends_eod = self.tokenizer.appends_eod()
        for document in documents:
            kept = [ids for ids in itertools.islice(sentences, len(document)) if len(ids)]
            if kept and self.eod is not None:
                if appends_eod:  # The tokenizer ends every sentence, and we want only the last.
                    kept = [ids[:-1] for ids in kept if len(ids) > 1] or [[]]
                kept[-1] = [*kept[-1], self.eod]
            sequences += kept
            counts.append(len(kept))
        lengths = np.fromiter(map(len, sequences), np.int32, len(sequences))
        ids = itertools.chain.from_iterable(sequences)
        tokens: np.ndarray = np.fromiter(ids, self.dtype, lengths.sum())
        return Encoded(tokens, lengths, np.array(counts, np.int64))


_worker_encoder: Callable[[RawBatch], Any]


def _start_worker(encoder: Callable[[RawBatch], Any]) -> None:
    global _worker_encoder
    _worker_encoder = encoder
    gc.freeze()  # A collection would touch, and so copy, all that is shared with the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A killed parent cannot stop its workers, so each watches for that."""
    parent = multiprocessing.parent_process()
    if parent:
        parent.join()
        os._exit(1)


def _encode_in_worker(batch: RawBatch) -> Any:
    return _worker_encoder(batch)


def encode_all[Tag, Result](
    batches: Iterable[tuple[Tag, RawBatch]], encoder: Callable[[RawBatch], Result], workers: int
) -> Generator[tuple[Tag, Result]]:
    """Each batch's result, in order, with the tag that it came with."""
    # Processes parse and convert too, which threads could not do side by side.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if workers == 1:
        yield from ((tag, encoder(batch)) for tag, batch in batches)
        return
    # Forked, the workers share the tokenizer and skip seconds of imports.
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (encoder,)
    )
    waiting: deque[tuple[Tag, Future[Result]]] = deque()
    try:
        for tag, batch in batches:
            waiting.append((tag, pool.submit(_encode_in_worker, batch)))
            if len(waiting) > 3 * workers:  # Enough to keep them busy, in bounded memory.
                tag, future = waiting.popleft()
                yield tag, future.result()
        yield from ((tag, future.result()) for tag, future in waiting)
    except BrokenProcessPool as error:
        raise UsageError(
            "a worker was killed, most likely for want of memory. The same command with fewer "
            "--workers or a lower --max-record-mb continues."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)
