"""Train a SentencePiece or byte-level BPE tokenizer on a corpus."""

import heapq
import random
import shlex
from collections.abc import Iterator
from pathlib import Path

from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.files.records import InvalidRecord
from megatron_ext.preprocess import tokenizer_training as training
from megatron_ext.preprocess.options import InputOptions, TokenizerTrainingOptions
from megatron_ext.preprocess.records import parse_record, place, stop_at
from megatron_ext.preprocess.sources import find_inputs, read_batches

_TRAINERS = {"bpe": training.train_byte_level_bpe, "sentencepiece": training.train_sentencepiece}


def main(argv: list[str]) -> None:
    parser = build_tool_parser(
        "train-tokenizer", __doc__, input=InputOptions, tokenizer=TokenizerTrainingOptions
    )
    command = read_tool_command(parser, argv)
    options, problems = TokenizerTrainingOptions.from_args(command.args), command.problems
    folder = Path(options.output)
    if options.vocab_size < training.SMALLEST_VOCABULARY:
        problems.append(f"--vocab-size must be at least {training.SMALLEST_VOCABULARY}.")
    existing = sorted(folder.glob("tokenizer*"))
    if existing and not options.overwrite:
        problems.append(f"{existing[0]} exists, and data may depend on it. Pass --overwrite.")
    with collecting(problems):
        files = find_inputs(command.args.input)
    if problems:
        raise UsageError(*problems)
    print_notices(command.notices)

    texts = _sample(_texts(files, InputOptions.from_args(command.args)), options.sample_mb * 1e6)
    if not any(text.strip() for text in texts):
        raise UsageError("the input holds no text to train on.")
    try:
        flags = _TRAINERS[options.model_type](texts, options.vocab_size, folder)
    except OSError as error:
        raise UsageError(f"--output {folder}: {error.strerror}.") from error
    print(f"trained on {len(texts):,} documents. Use it with: {shlex.join(flags)}")


def _texts(files: list[Path], options: InputOptions) -> Iterator[str]:
    skipped = 0
    batches = (batch for path in files for batch in read_batches(path, options))
    for batch in batches:
        for number, record in batch.records:
            try:
                for document in parse_record(record, batch.format, options):
                    yield from document
            except InvalidRecord as error:
                if not options.skip_invalid:
                    raise stop_at([f"{place(batch, number)}: {error}"]) from None
                skipped += 1
    if skipped:
        print_notices([f"skipped {skipped:,} invalid records."])


def _sample(texts: Iterator[str], characters: float) -> list[str]:
    """An even sample of the whole corpus, not its beginning."""
    # Each text draws a random priority, and the lowest are dropped once there are too many.
    priorities = random.Random(0)
    size = 0
    kept: list[tuple[float, str]] = []
    for text in texts:
        heapq.heappush(kept, (priorities.random(), text))
        size += len(text)
        while size > characters and len(kept) > 1:
            size -= len(heapq.heappop(kept)[1])
    return [text for _, text in kept]
