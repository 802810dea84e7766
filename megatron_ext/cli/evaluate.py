"""Measure a checkpoint's perplexity on a text, corpora or conversations, or run benchmarks."""

import functools
import itertools
from collections.abc import Iterator

import numpy as np
import torch.distributed as dist

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import add_feature_options, build_tool_parser, feature_dests
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.chat.conversations import Example
from megatron_ext.data import blends, checks
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.feature import Feature, registered_features
from megatron_ext.files.data_files import text_blocks
from megatron_ext.files.text import strict_json
from megatron_ext.inference.evaluation import Report, Score, Windows, score, score_examples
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
_FOR_THE_LOSS = "split stride max_tokens allow_tokenizer_mismatch data_columns"


def main(argv: list[str]) -> None:
    parser = build_tool_parser(
        "evaluate", __doc__, data=EvaluateOptions, conversations=ConversationOptions
    )
    add_feature_options(add_model_flags(parser), Use.EVALUATE)
    command = read_tool_command(parser, argv)
    options = EvaluateOptions.from_args(command.args)
    features = _measuring_features(command)
    command.problems += _problems(command, options, features)
    data, measures = None, []
    with collecting(command.problems):
        if options.text or options.data_path:
            data = _Data(command, options, features)
        if not command.problems:  # A feature may take long to get ready.
            measures = [feature.for_evaluate() for feature in features]

    with open_model(command) as model:
        if (options.seq_length or 0) > model.max_length:
            raise UsageError(f"--seq-length {options.seq_length} is above {model.describe_limit()}")
        report = Report()
        if data:
            data.score(model, report)
        for measure in measures:
            report.measurements |= measure(model)
        if dist.get_rank() == 0:
            print(strict_json(report.as_json()) if options.json else "\n".join(report.lines()))


def _measuring_features(command: Command) -> list[Feature]:
    switches = [dest for dest in feature_dests(Use.EVALUATE) if getattr(command.args, dest)]
    return [kind(command) for kind in registered_features() if kind.switch in switches]


class _Data:
    """The text, corpora and conversations. A wrong file shows before the model is loaded."""

    def __init__(self, command: Command, options: EvaluateOptions, others: list[Feature]) -> None:
        self.options = options
        self.reading = ConversationOptions.from_args(command.args)
        paths = options.data_path or []
        self.chats = [path for path in paths if names_raw_data(without_suffix(path))]
        prefixes = [path for path in paths if path not in self.chats]
        if not self.chats:
            dests = "data_columns" if others else "chat_template data_columns"
            command.problems += command.refusing(dests, "a text or a corpus")
        elif not prefixes:
            command.problems += command.refusing("stride", "a file of conversations")
        if options.text:
            blocks = text_blocks(options.text)
            self.blocks = itertools.chain([next(blocks, "")], blocks)
        self.corpora = [Corpus(without_suffix(prefix)) for prefix in prefixes]

    def score(self, model: LanguageModel, report: Report) -> None:
        options = self.options
        if not (options.seq_length or options.text or self.corpora):
            # A run's samples may have been only as long as its own conversations.
            options.seq_length = min(model.max_length, _LONGEST_DEFAULT_WINDOW)
        report.length, report.stride = _window(model, options)
        most_tokens = options.max_tokens and options.max_tokens + 1  # The first is not scored.
        streams = {each.prefix: _tokens_of(each, model, options) for each in self.corpora}
        if options.text:
            encode = functools.partial(model.encode, place=options.text)
            ids = encode_blocks(self.blocks, encode, model.tokenizer)
            streams[options.text] = np.fromiter(itertools.islice(ids, most_tokens), np.int32)
        if model.retriever and not options.split and dist.get_rank() == 0:
            print_notices(["a text that is in the database retrieves its own continuation."])
        for name, tokens in streams.items():
            tokens = tokens[:most_tokens]
            if len(tokens) < 2:
                raise UsageError(f"{name} has too few tokens to score: {len(tokens)}.")
            windows = Windows(len(tokens), report.length, report.stride)
            with progress_bar("windows", len(windows)) as advance:
                report.losses[name] = score(model, tokens, windows, options.batch_size, advance)
        if self.chats:
            found = _score_conversations(model, self.chats, self.reading, options, report.length)
            report.losses |= dict(found)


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


def _problems(command: Command, options: EvaluateOptions, others: list[Feature]) -> Iterator[str]:
    yield from malformed_split(command)
    for dest in filter(command.changed, feature_dests(Use.EVALUATE)):
        needs = command.facts[dest].needs
        if needs and not any(map(command.given, needs)):
            yield f"{command.flag(dest)} needs {command.flag(needs[0])}."
    if others and not (options.text or options.data_path):
        for dest in filter(command.changed, _FOR_THE_LOSS.split()):
            yield f"{command.flag(dest)} needs --text or --data-path."
    elif bool(options.text) == bool(options.data_path):
        yield "give one of --text FILE and --data-path PREFIX."
    elif any(blends.is_weight(word) for word in options.data_path or []):
        yield "--data-path takes prefixes without weights here: each corpus is scored by itself."
    elif options.text and options.split:
        yield "--split is for --data-path. A text has no parts."


def _window(model: LanguageModel, options: EvaluateOptions) -> tuple[int, int]:
    usual = min(model.trained_length, model.max_length, _LONGEST_DEFAULT_WINDOW)
    length = options.seq_length or usual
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
