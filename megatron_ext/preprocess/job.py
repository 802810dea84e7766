"""Preprocessing: text in, Megatron's `.bin` and `.idx` out. An interrupted job continues."""

import dataclasses
import fcntl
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
from megatron_ext.errors import UsageError
from megatron_ext.files.atomic import write_atomically
from megatron_ext.launch.host import usable_cores
from megatron_ext.preprocess.options import InputOptions, PreprocessOptions
from megatron_ext.preprocess.records import stop_at
from megatron_ext.preprocess.sources import BATCH_CHARACTERS, RawBatch, read_batches
from megatron_ext.preprocess.workers import Encoder, encode_all
from megatron_ext.preprocess.writer import CorpusWriter, Counts

PROGRESS_VERSION = 1
SAVE_SECONDS = 2.0
_SKIPS_SHOWN = 10
_TOKENIZER_PART = re.compile(r"tokenizer|vocab|merges|.*_tokens|.*\.(model|tiktoken)$")


@dataclass
class Progress:
    """How far a job has come. All of it is on disk before this is saved."""

    job: str
    counts: list[Counts]
    file: int = 0
    batch: int = 0
    skipped: int = 0
    first_skipped: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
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
        """Changes with whatever would change the output, so stale work is never continued."""
        tokenizer, files = self.tokenizer, [*self.files]
        for path in map(Path, self.tokenizer_files.values()):
            parts = sorted(path.iterdir()) if path.is_dir() else [path]
            files += [
                p for p in parts if p.is_file() and (p == path or _TOKENIZER_PART.match(p.name))
            ]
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


def preprocess(job: Job, report: Callable[[Progress, int], None]) -> Progress:
    """Run the job. `report` is called with the progress and the input bytes behind it."""
    tokenizer = job.tokenizer
    if job.options.append_eod and tokenizer.eod is None:
        raise UsageError(
            "--append-eod: this tokenizer has no end-of-text token. Name one with --eod-token."
        )
    eod = tokenizer.eod if job.options.append_eod else None
    folder = Path(f"{job.options.output_prefix}.partial")
    try:
        with _claimed(folder):
            return _run(job, Encoder(tokenizer, job.reading, eod, job.dtype), folder, report)
    except OSError as error:
        raise UsageError(
            f"cannot write to {folder.parent}: {error.strerror}. Once that is put right, the same "
            "command continues."
        ) from error


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise UsageError(f"another job is writing {folder}. Wait for it to finish.") from None
        except OSError:
            pass  # Some cluster file systems have no locks.
        try:
            yield
        finally:
            if not (folder / "progress.json").exists():
                shutil.rmtree(folder, ignore_errors=True)


def _run(
    job: Job, encoder: Encoder, folder: Path, report: Callable[[Progress, int], None]
) -> Progress:
    progress = _saved_progress(job, folder) or Progress(
        job.identity(), [Counts() for _ in job.prefixes]
    )
    offsets = [0, *itertools.accumulate(path.stat().st_size for path in job.files)]
    record = folder / "progress.json"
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
            progress.file, progress.batch = file, batch + 1
            progress.skipped += len(encoded.problems)
            progress.first_skipped = (progress.first_skipped + encoded.problems)[:_SKIPS_SHOWN]
            if time.monotonic() - saved_at >= SAVE_SECONDS:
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


def _saved_progress(job: Job, folder: Path) -> Progress | None:
    record = folder / "progress.json"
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
        pass
    record.unlink(missing_ok=True)
    return None


def _remaining(job: Job, file: int, batch: int) -> Iterator[tuple[tuple[int, int], RawBatch]]:
    for index, path in itertools.islice(enumerate(job.files), file, None):
        batches = enumerate(read_batches(path, job.reading))
        for number, raw in itertools.islice(batches, batch if index == file else 0, None):
            yield (index, number), raw


def _metadata(job: Job, progress: Progress, counts: Counts, index_fingerprint: str) -> Metadata:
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
