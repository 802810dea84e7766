"""Tokenize a corpus into Megatron's .bin and .idx files."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.config import TokenizerConfig

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Range
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.arguments.run_options import TokenizerOptions
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.data.tokenizers.registry import build_tokenizer, tokenizer_files
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.preprocess.job import PreprocessJob, Progress, preprocess
from megatron_ext.preprocess.options import InputOptions, PreprocessOptions
from megatron_ext.preprocess.sources import find_inputs
from megatron_ext.progress import progress_bar

_NO_SENTENCES = "GPTs train on whole documents. For sentences, give the text as a list of them."
_NO_TUNING = "--workers defaults to one for each core."
# The other flags of Megatron's preprocess_data.py.
_REFUSED = {
    "--split-sentences": _NO_SENTENCES,
    "--keep-newlines": _NO_SENTENCES,
    "--lang": _NO_SENTENCES,
    "--find-optimal-num-workers": _NO_TUNING,
    "--workers-to-check": _NO_TUNING,
    "--max-documents": _NO_TUNING,
}
_UNNEEDED = {
    "--partitions": "the input is streamed in order, whatever its size.",
    "--keep-sequential-samples": "documents always keep their order.",
    "--chunk-size": "batches are sized by their length.",
    "--dataset-impl": "Megatron reads only the mmap format.",
}
_PADDING = ("--padded-vocab-size", "--no-pad-vocab-size", "--vocab-extra-ids", "--extra-vocab-size")
_SECONDS_BETWEEN_LINES = 10


def main(argv: list[str]) -> None:
    with quiet_megatron():
        job = _read_job(argv)
        with _showing_progress(job) as report:
            progress = preprocess(job, report)
    if progress.skipped:
        print_notices([f"skipped {problem}" for problem in progress.first_skipped])
        records = "records" if progress.skipped > 1 else "record"
        print(f"skipped {progress.skipped:,} invalid {records}")
    for prefix, counts in zip(job.prefixes, progress.counts, strict=True):
        print(
            f"wrote {prefix}.bin and .idx: {counts.documents:,} documents, {counts.tokens:,} tokens"
        )


def _read_job(argv: list[str]) -> PreprocessJob:
    parser = build_tool_parser(
        "preprocess",
        __doc__,
        input=InputOptions,
        output=PreprocessOptions,
        tokenizer=TokenizerConfig,
        more_tokenizer=TokenizerOptions,
    )
    remove_original_params(parser, _PADDING)
    unneeded = _UNNEEDED | dict.fromkeys(_PADDING, "only training pads the vocabulary.")
    command = read_tool_command(parser, argv, refused=_REFUSED, unneeded=unneeded)
    args, problems = command.args, command.problems
    command.check_range("vocab_size", Range(above=0))
    problems += _unusable_names(command)
    with collecting(problems):
        files = find_inputs(args.input)
    config = tokenizer_config_from_args(args)
    with collecting(problems):
        tokenizer = build_tokenizer(config, args.eod_token)
    if problems:
        raise UsageError(*problems)
    command.notices += [f"{path} is empty." for path in files if not path.stat().st_size]
    print_notices(command.notices)
    reading = InputOptions.from_args(args)
    options = PreprocessOptions.from_args(args)
    return PreprocessJob(files, reading, options, tokenizer, tokenizer_files(config))


def _unusable_names(command: Command) -> Iterator[str]:
    keys = command.args.json_keys
    if len(set(keys)) < len(keys) or any("/" in key for key in keys):
        yield f"{command.spell('json_keys')}: keys name the files, so must differ and have no /."
    if command.args.output_prefix.endswith("/") or not Path(command.args.output_prefix).name:
        yield f"{command.spell('output_prefix')} must end in a name, as in data/corpus."


@contextmanager
def _showing_progress(job: PreprocessJob) -> Iterator[Callable[[Progress, int], None]]:
    """Yields the function that reports progress: on a bar, and in lines for a log."""
    total = max(1, sum(path.stat().st_size for path in job.files))
    interval = job.options.log_interval
    shown_bytes = 0
    printed_documents = 0
    printed_at = time.monotonic()

    def report(progress: Progress, bytes_read: int) -> None:
        nonlocal shown_bytes, printed_documents, printed_at
        advance(bytes_read - shown_bytes)
        shown_bytes = bytes_read
        documents = progress.counts[0].documents
        if interval:
            due = documents // interval > printed_documents // interval
        else:  # A log file gets the bar only at the end.
            due = not sys.stderr.isatty() and time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES
        if due:
            print(f"{documents:,} documents, {bytes_read / total:.0%}", file=sys.stderr, flush=True)
            printed_documents = documents
            printed_at = time.monotonic()

    bar = progress_bar("tokenizing", total, in_bytes=True, will_fork=True, hidden=bool(interval))
    with bar as advance:
        yield report
