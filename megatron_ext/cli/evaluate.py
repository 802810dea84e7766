"""Measure a checkpoint's loss and perplexity, on a text, tokenized corpora or conversations."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch.distributed as dist

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.chat.conversations import Example
from megatron_ext.data import blends, checks
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.files.data_files import text_blocks
from megatron_ext.files.text import strict_json
from megatron_ext.inference.evaluation import Score, Windows, score, score_examples
from megatron_ext.inference.long_text import encode_blocks
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.model_flags import add_model_flags, open_model
from megatron_ext.inference.options import EvaluateOptions
from megatron_ext.preprocess.conversations import ConversationReader, TokenizedFile
from megatron_ext.preprocess.options import ConversationOptions
from megatron_ext.preprocess.sources import names_raw_data
from megatron_ext.progress import progress_bar
from megatron_ext.rules.values import malformed_split

_LONGEST_DEFAULT_WINDOW = 2048


def main(argv: list[str]) -> None:
    parser = build_tool_parser(
        "evaluate", __doc__, data=EvaluateOptions, conversations=ConversationOptions
    )
    command = read_tool_command(add_model_flags(parser), argv)
    options, corpora = EvaluateOptions.from_args(command.args), []
    most_tokens = options.max_tokens and options.max_tokens + 1  # The first is not scored.
    chats = [path for path in options.data_path or [] if names_raw_data(without_suffix(path))]
    prefixes = [path for path in options.data_path or [] if path not in chats]
    command.problems += _problems(command, options)
    if not chats:
        command.problems += command.refusing("chat_template data_columns", "a text or a corpus")
    elif not prefixes:
        command.problems += command.refusing("stride", "a file of conversations")
    with collecting(command.problems):
        if options.text:
            blocks = text_blocks(options.text)
            first_block = next(blocks, "")  # A wrong file shows before the model is loaded.
        corpora = [Corpus(without_suffix(prefix)) for prefix in prefixes]

    with open_model(command) as model:
        if not (options.seq_length or options.text or prefixes):
            # A run's samples may have been only as long as its own conversations.
            options.seq_length = min(model.max_length, _LONGEST_DEFAULT_WINDOW)
        length, stride = _window(model, options)
        streams = {c.prefix: _tokens_of(c, model, options) for c in corpora}
        if options.text:
            encode = functools.partial(model.encode, place=options.text)
            whole = itertools.chain([first_block], blocks)
            ids = encode_blocks(whole, encode, model.tokenizer)
            streams[options.text] = np.fromiter(itertools.islice(ids, most_tokens), np.int32)
        if model.retriever and not options.split and dist.get_rank() == 0:
            print_notices(["a text that is in the database retrieves its own continuation."])
        scores = {}
        for name, tokens in streams.items():
            tokens = tokens[:most_tokens]
            if len(tokens) < 2:
                raise UsageError(f"{name} has too few tokens to score: {len(tokens)}.")
            windows = Windows(len(tokens), length, stride)
            with progress_bar("windows", len(windows)) as advance:
                scores[name] = score(model, tokens, windows, options.batch_size, advance)
        if chats:
            reading = ConversationOptions.from_args(command.args)
            scores |= dict(_score_conversations(model, chats, reading, options, length))
        if dist.get_rank() == 0:
            _report(scores, length, stride, options.json)


def _score_conversations(
    model: LanguageModel,
    patterns: list[str],
    reading: ConversationOptions,
    options: EvaluateOptions,
    length: int,
) -> Iterator[tuple[str, Score]]:
    reading.chat_template = reading.chat_template or model.chat_template
    reader = ConversationReader(model.tokenizer, reading)
    try:
        files = [file for pattern in patterns for file in reader.open(pattern)]
    except UsageError as error:
        hint = "--data-path takes conversations or tokenized corpora. For plain text, use --text."
        raise UsageError(*error.problems, hint) from error
    for file in files:
        numbers = file.examples_of(*file.rows_in(_span(options)))
        lengths = file.lengths()[numbers.start : numbers.stop]
        if options.max_tokens:  # Whole conversations, and at least one.
            numbers = numbers[: max(1, int((lengths.cumsum() <= options.max_tokens).sum()))]
        notes = list(file.notes())
        if too_long := int((lengths[: len(numbers)] > length + 1).sum()):
            notes.append(
                f"{file.path}: {too_long:,} rows lose their ends to --seq-length {length}."
            )
        if dist.get_rank() == 0:
            print_notices(notes)
        example = functools.partial(_cut, file, length)
        with progress_bar("conversations", len(numbers)) as advance:
            found = score_examples(model, example, numbers, options.batch_size, advance)
        if not found.tokens:
            raise UsageError(f"{file.path} has no answer to score. Check --split and --seq-length.")
        yield str(file.path), found


def _cut(file: TokenizedFile, length: int, number: int) -> Example:
    return file[number][: length + 1]


def _span(options: EvaluateOptions) -> tuple[float, float]:
    span = blends.split_spans(options.split)[1] if options.split else (0.0, 1.0)
    if span is None:
        raise UsageError(f"--split {options.split} has no validation part.")
    return span


def _problems(command: Command, options: EvaluateOptions) -> Iterator[str]:
    yield from malformed_split(command)
    if bool(options.text) == bool(options.data_path):
        yield "give one of --text FILE and --data-path PREFIX."
    elif any(blends.is_weight(word) for word in options.data_path or []):
        yield "--data-path takes prefixes without weights here: each corpus is scored by itself."
    elif options.text and options.split:
        yield "--split is for --data-path. A text has no parts."


def _window(model: LanguageModel, options: EvaluateOptions) -> tuple[int, int]:
    usual = min(model.trained_length, model.max_length, _LONGEST_DEFAULT_WINDOW)
    length = options.seq_length or usual
    if length > model.max_length:
        raise UsageError(f"--seq-length {length} is above {model.describe_limit()}")
    if (options.stride or length) > length:
        raise UsageError(f"--stride {options.stride} would skip tokens: a window has {length}.")
    return length, options.stride or length


def _tokens_of(corpus: Corpus, model: LanguageModel, options: EvaluateOptions) -> np.ndarray:
    if checks.has_other_tokenizer(corpus, model.tokenizer) and not options.allow_tokenizer_mismatch:
        raise UsageError(
            f"{corpus.prefix} was made with another tokenizer than the model's. "
            "--allow-tokenizer-mismatch scores it anyway."
        )
    if any(checks.stray_ids(corpus, model.vocabulary, 1)):
        raise UsageError(f"{corpus.prefix} has ids outside the model's {model.vocabulary} tokens.")
    return corpus.mapped()[slice(*corpus.token_range(_span(options)))]


def _report(scores: dict[str, Score], length: int, stride: int, as_json: bool) -> None:
    def figures(each: Score) -> dict[str, float]:
        return {"loss": each.loss, "perplexity": each.perplexity, "tokens": each.tokens}

    total = sum(scores.values(), Score())
    if as_json:
        parts = {name: figures(each) for name, each in scores.items()}
        print(
            strict_json({**figures(total), "seq_length": length, "stride": stride, "data": parts})
        )
        return
    for name, each in [*scores.items(), *[("all", total)] * (len(scores) > 1)]:
        print(
            f"{name}: loss {each.loss:.4f}, perplexity {each.perplexity:.3f}, on {each.tokens:,} "
            f"tokens in windows of {length} with stride {stride}"
        )
