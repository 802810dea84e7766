"""Tokenize a corpus into Megatron's .bin and .idx files."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.config import TokenizerConfig
from rich import progress as bars
from rich.console import Console

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import TokenizerOptions
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.data.tokenizers.registry import build_tokenizer, tokenizer_files
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.preprocess.job import Job, Progress, preprocess
from megatron_ext.preprocess.options import InputOptions, PreprocessOptions
from megatron_ext.preprocess.sources import find_inputs
from megatron_ext.rules.values import not_positive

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
        print(f"skipped {progress.skipped:,} invalid record{'s' * (progress.skipped > 1)}")
    for prefix, counts in zip(job.prefixes, progress.counts, strict=True):
        print(
            f"wrote {prefix}.bin and .idx: {counts.documents:,} documents, {counts.tokens:,} tokens"
        )


def _read_job(argv: list[str]) -> Job:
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
    problems += not_positive(command, "workers", "log_interval", "max_record_mb", "vocab_size")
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
    reading, options = InputOptions.from_args(args), PreprocessOptions.from_args(args)
    return Job(files, reading, options, tokenizer, tokenizer_files(config))


def _unusable_names(command: Command) -> Iterator[str]:
    keys = command.args.json_keys
    if len(set(keys)) < len(keys) or any("/" in key for key in keys):
        yield f"{command.spell('json_keys')}: keys name the files, so must differ and have no /."
    if command.args.output_prefix.endswith("/") or not Path(command.args.output_prefix).name:
        yield f"{command.spell('output_prefix')} must end in a name, as in data/corpus."


@contextmanager
def _showing_progress(job: Job) -> Iterator[Callable[[Progress, int], None]]:
    total = max(1, sum(path.stat().st_size for path in job.files))
    interval, console = job.options.log_interval, Console(stderr=True)
    columns = [*bars.Progress.get_default_columns(), bars.TransferSpeedColumn()]
    # Refreshed by hand: a thread that holds the console's lock must not be forked.
    bar = bars.Progress(*columns, console=console, auto_refresh=False, disable=bool(interval))
    task = bar.add_task("tokenizing", total=total)
    printed_at, printed_documents = time.monotonic(), 0

    def report(progress: Progress, bytes_read: int) -> None:
        nonlocal printed_at, printed_documents
        documents = progress.counts[0].documents
        bar.update(task, completed=bytes_read, refresh=True)
        if interval:
            due = documents // interval > printed_documents // interval
        else:  # A log file gets the bar only at the end.
            due = not console.is_terminal and time.monotonic() - printed_at > _SECONDS_BETWEEN_LINES
        if due:
            print(f"{documents:,} documents, {bytes_read / total:.0%}", file=sys.stderr, flush=True)
            printed_at, printed_documents = time.monotonic(), documents

    with bar:
        yield report
