"""Preprocessing: text in, Megatron's `.bin` and `.idx` out.

A large corpus takes hours, so the work stands in `PREFIX.partial/` with a record of its progress,
and the same command continues an interrupted job.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from megatron.core.datasets.indexed_dataset import DType

from megatron_ext.data.corpus import Metadata
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.lock import only_writer
from megatron_ext.launch.host import usable_cores
from megatron_ext.preprocess.options import InputOptions, PreprocessOptions
from megatron_ext.preprocess.records import stop_at
from megatron_ext.preprocess.sources import BATCH_CHARACTERS, RawBatch, read_batches
from megatron_ext.preprocess.workers import RecordEncoder, encode_all
from megatron_ext.preprocess.writer import CorpusWriter, Counts

PROGRESS_VERSION = 1
SAVE_SECONDS = 2.0
_PROGRESS_FILE = "progress.json"
_SKIPS_SHOWN = 10
_TOKENIZER_PART = re.compile(r"tokenizer|vocab|merges|.*_tokens|.*\.(model|tiktoken)$")


@dataclass
class Progress:
    """How far a job has come. All of it is on disk before this is saved."""

    job: str
    """The identity of the job that made it."""
    counts: list[Counts]
    file: int = 0
    batch: int = 0
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PreprocessJob:
    """The files to read, the tokenizer to use and the corpora to write."""

    files: list[Path]
    reading: InputOptions
    options: PreprocessOptions
    tokenizer: Tokenizer
    tokenizer_files: dict[str, str]

    @property
    def prefixes(self) -> list[str]:
        return [f"{self.options.output_prefix}_{key}_document" for key in self.reading.json_keys]

    @property
    def dtype(self) -> type:
        return DType.optimal_dtype(self.tokenizer.vocab_size)

    def identity(self) -> str:
        """A digest of whatever would change the output, so stale work is never continued."""
        tokenizer = self.tokenizer
        files = list(self.files)
        for path in self.tokenizer_files.values():
            files += _tokenizer_parts(Path(path))
        facts = (
            PROGRESS_VERSION,
            BATCH_CHARACTERS,
            [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in files],
            dataclasses.replace(self.reading, input=[], skip_invalid=False),
            (self.options.append_eod, tokenizer.eod, tokenizer.vocab_size, tokenizer.kind),
            tokenizer.reads_text and tokenizer.fingerprint(tokenizer.vocab_size),
            tokenizer.reads_text and tokenizer.tokenize(" A  probe: 1234 é\n"),
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _tokenizer_parts(path: Path) -> list[Path]:
    """A tokenizer's own files. Its folder may hold a model too, and a name on the Hub has none."""
    parts = [path]
    if path.is_dir():
        parts = [part for part in sorted(path.iterdir()) if _TOKENIZER_PART.match(part.name)]
    return [part for part in parts if part.is_file()]


def preprocess(job: PreprocessJob, report: Callable[[Progress, int], None]) -> Progress:
    """Run the job. `report` is called with the progress and the input bytes behind it."""
    tokenizer = job.tokenizer
    if job.options.append_eod and tokenizer.eod is None:
        raise UsageError(
            "--append-eod: this tokenizer has no end-of-text token. Name one with --eod-token."
        )
    eod = tokenizer.eod if job.options.append_eod else None
    encoder = RecordEncoder(tokenizer, job.reading, eod, job.dtype)
    folder = Path(f"{job.options.output_prefix}.partial")
    try:
        with _claimed(folder):
            return _run(job, encoder, folder, report)
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder.parent}: {error.strerror}. Once that is put right, the same "
            "command continues."
        ) from error


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    """Holds the work folder, and then deletes it unless there is progress to continue from."""
    folder.mkdir(parents=True, exist_ok=True)
    notices: list[str] = []
    with only_writer(str(folder), notices, "--output-prefix"):
        print_notices(notices)
        try:
            yield
        finally:
            if not (folder / _PROGRESS_FILE).exists():
                shutil.rmtree(folder, ignore_errors=True)


def _run(
    job: PreprocessJob,
    encoder: RecordEncoder,
    folder: Path,
    report: Callable[[Progress, int], None],
) -> Progress:
    progress = _saved_progress(job, folder)
    if progress is None:
        progress = Progress(job.identity(), [Counts() for _ in job.prefixes])
    offsets = [0, *itertools.accumulate(path.stat().st_size for path in job.files)]
    record = folder / _PROGRESS_FILE
    with ExitStack() as stack:
        writers = [
            stack.enter_context(closing(CorpusWriter(folder / str(key), job.dtype, counts)))
            for key, counts in enumerate(progress.counts)
        ]
        batches = _remaining(job, progress.file, progress.batch)
        results = encode_all(batches, encoder, job.options.workers or usable_cores())
        saved_at = time.monotonic()
        for (file, batch), encoded in stack.enter_context(closing(results)):
            if encoded.problems and not job.reading.skip_invalid:
                raise stop_at(encoded.problems)
            for writer, part in zip(writers, encoded.by_key, strict=True):
                writer.append(part)
            progress.file = file
            progress.batch = batch + 1
            progress.skipped += len(encoded.problems)
            progress.first_skipped = (progress.first_skipped + encoded.problems)[:_SKIPS_SHOWN]
            if time.monotonic() - saved_at >= SAVE_SECONDS:
                # The record must never be ahead of what is on the disk.
                for writer in writers:
                    writer.sync()
                write_atomically(record, json.dumps(dataclasses.asdict(progress)).encode())
                saved_at = time.monotonic()
            report(progress, offsets[file] + encoded.bytes_read)

        if not all(counts.tokens for counts in progress.counts):
            record.unlink(missing_ok=True)
            raise UsageError(*progress.first_skipped[:3], "the input holds no text to tokenize.")
        for writer, prefix in zip(writers, job.prefixes, strict=True):
            writer.publish(prefix, functools.partial(_metadata, job, progress, writer.counts))
    record.unlink(missing_ok=True)
    return progress


def _saved_progress(job: PreprocessJob, folder: Path) -> Progress | None:
    """The progress of an interrupted run of the same job, if its work is intact."""
    record = folder / _PROGRESS_FILE
    try:
        saved = json.loads(record.read_bytes())
        progress = Progress(**saved | {"counts": [Counts(**each) for each in saved["counts"]]})
        intact = all(
            path.stat().st_size >= size
            for key, counts in enumerate(progress.counts)
            for path, size in CorpusWriter.sizes(folder / str(key), job.dtype, counts).items()
        )
        allowed = job.reading.skip_invalid or not progress.skipped
        if intact and allowed and progress.job == job.identity():
            return progress
    except (OSError, ValueError, KeyError, TypeError):
        pass  # No record, or a damaged one: the job starts over.
    record.unlink(missing_ok=True)
    return None


def _remaining(
    job: PreprocessJob, file: int, batch: int
) -> Iterator[tuple[tuple[int, int], RawBatch]]:
    """The batches from that `batch` of that `file` on, each with those two numbers."""
    for index in range(file, len(job.files)):
        done = batch if index == file else 0
        for number, raw in enumerate(read_batches(job.files[index], job.reading)):
            if number >= done:
                yield (index, number), raw


def _metadata(
    job: PreprocessJob, progress: Progress, counts: Counts, index_fingerprint: str
) -> Metadata:
    tokenizer = job.tokenizer
    fingerprint = tokenizer.fingerprint(counts.largest_id) if tokenizer.reads_text else None
    return Metadata(
        index_fingerprint=index_fingerprint,
        tokenizer_type=tokenizer.kind,
        tokenizer_files={
            name: os.path.abspath(path) if os.path.exists(path) else path
            for name, path in job.tokenizer_files.items()
        },
        tokenizer_fingerprint=fingerprint,
        vocab_size=tokenizer.vocab_size,
        eod=tokenizer.eod,
        ends_documents_with_eod=job.options.append_eod or tokenizer.appends_eod(),
        largest_id=counts.largest_id,
        skipped_records=progress.skipped,
    )
