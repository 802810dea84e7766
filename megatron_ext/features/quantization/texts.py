"""The first tokens of a user's data, for calibration and for the perplexity."""

import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from megatron_ext.data import checks
from megatron_ext.data.corpus import Corpus, has_other_tokenizer, without_suffix
from megatron_ext.errors import UsageError
from megatron_ext.files.data_files import text_blocks
from megatron_ext.files.records import InvalidRecord
from megatron_ext.inference.long_text import encode_blocks
from megatron_ext.inference.model import LanguageModel
from megatron_ext.preprocess.conversations import ConversationReader
from megatron_ext.preprocess.options import ConversationOptions, InputOptions
from megatron_ext.preprocess.records import fields_of, parse_record, place
from megatron_ext.preprocess.sources import find_inputs, read_batches

_WAY_OUT = (
    'quantize has no flags for reading files. Give JSONL with "text" or "messages", or the prefix '
    "of a corpus that megatron-ext preprocess has made."
)


def is_corpus(name: str) -> bool:
    return os.path.exists(f"{without_suffix(name)}.idx")


def first_tokens(name: str, flag: str, model: LanguageModel, count: int) -> np.ndarray:
    """Up to `count` of them, as one stream."""
    if is_corpus(name):
        tokens = _of_corpus(Corpus(without_suffix(name)), model)[:count]
    else:
        files = (_of_file(path, model) for path in find_inputs([name], flag))
        ids = itertools.islice(itertools.chain.from_iterable(files), count)
        try:
            tokens = np.fromiter(ids, np.int32)
        except UsageError as error:
            names_a_flag = any(" --" in problem for problem in error.problems)
            raise UsageError(*error.problems, *[_WAY_OUT] if names_a_flag else []) from error
    if len(tokens) < 2:
        raise UsageError(f"{flag} {name} has too few tokens: {len(tokens)}.")
    return tokens


def _of_corpus(corpus: Corpus, model: LanguageModel) -> np.ndarray:
    has_stray_ids = any(checks.stray_ids(corpus, model.vocabulary, 1))
    if has_stray_ids or has_other_tokenizer(corpus, model.tokenizer):
        raise UsageError(f"{corpus.prefix} was made with another tokenizer than the model's.")
    return corpus.mapped()


def _of_file(path: Path, model: LanguageModel) -> Iterator[int]:
    reading = InputOptions()
    batches = read_batches(path, reading)
    first = next(batches)
    if first.format == "text":
        encode = functools.partial(model.encode, place=str(path))
        yield from encode_blocks(text_blocks(str(path)), encode, model.tokenizer)
        return
    is_chat = False
    with suppress(InvalidRecord, IndexError):  # Reading it as documents will say what is wrong.
        is_chat = "text" not in fields_of(first.records[0][1], reading)
    if is_chat:
        yield from _of_conversations(path, model)
        return
    for batch in itertools.chain([first], batches):
        for number, record in batch.records:
            try:
                (sentences,) = parse_record(record, batch.format, reading)
            except InvalidRecord as error:
                raise UsageError(f"{place(batch, number)}: {error}") from error
            yield from model.encode(" ".join(sentences), place(batch, number))
            if model.tokenizer.eod is not None and not model.tokenizer.appends_eod():
                yield model.tokenizer.eod


def _of_conversations(path: Path, model: LanguageModel) -> Iterator[int]:
    try:
        options = ConversationOptions(chat_template=model.chat_template)
        (file,) = ConversationReader(model.tokenizer, options).open(str(path))
    except UsageError as error:
        hint = f'{path} was read as conversations, since its first row has no "text".'
        raise UsageError(*error.problems, hint) from error
    for number in range(len(file)):
        yield from file[number].tokens.tolist()
