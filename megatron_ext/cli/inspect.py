"""Show a corpus's sizes and a sample, conversations' trained tokens, or a folder's checkpoints."""

import functools
import itertools
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import add_feature_options, build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.settings import split_words
from megatron_ext.arguments.start_up import load_megatron_for
from megatron_ext.cli.inspect_checkpoints import holds_checkpoints, show_checkpoints
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.data.corpus import Corpus, has_other_tokenizer, without_suffix
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.preprocess import inspection
from megatron_ext.preprocess.decoders import quick_decoder
from megatron_ext.preprocess.options import ConversationOptions, InspectOptions
from megatron_ext.preprocess.sources import names_raw_data

_TOKENIZER_FLAGS = ("tokenizer_type", "tokenizer_model", "vocab_file")


def main(argv: list[str]) -> None:
    command = _read(argv)
    args, problems = command.args, command.problems
    options = InspectOptions.from_args(args)
    with quiet_megatron():
        given = None
        if "tokenizer_type" in command.actions:
            from megatron_ext.inference.model_flags import model_finders

            for feature in model_finders(command):
                feature.find_model()
        if any(getattr(args, dest, None) for dest in _TOKENIZER_FLAGS):
            with collecting(problems):
                given = _megatrons_tokenizer(args)
        if problems:
            raise UsageError(*problems)
        print_notices(command.notices)
        load = functools.cache(_load)  # Most corpora share their tokenizer.
        # A shell's `data/*` names each corpus once for each of its files.
        for prefix in dict.fromkeys(map(without_suffix, options.data_path)):
            with collecting(problems):
                if holds_checkpoints(prefix):
                    show_checkpoints(prefix)
                    continue
                if names_raw_data(prefix):
                    _show_conversations(command, prefix, given)
                    continue
                corpus = Corpus(prefix)
                _show(corpus, _decoder(corpus, given, load), options)
    if problems:
        raise UsageError(*problems)


def _show_conversations(command: Command, pattern: str, tokenizer: Tokenizer | None) -> None:
    if tokenizer is None:
        raise UsageError(
            f"{pattern} is not tokenized. For conversations, name a model or tokenizer: see --help."
        )
    from megatron_ext.preprocess.conversations import ConversationReader
    from megatron_ext.preprocess.highlighting import show_conversations

    args = command.args
    most_tokens = args.sample_tokens if command.given("sample_tokens") else None
    for file in ConversationReader(tokenizer, ConversationOptions.from_args(args)).open(pattern):
        show_conversations(file, tokenizer, args.samples, most_tokens)


def _read(argv: list[str]) -> Command:
    starts_with_prefix = bool(argv) and not argv[0].startswith("-")
    command = read_tool_command(_parser(argv), ["--data-path"] * starts_with_prefix + argv)
    if not command.args.data_path:
        command.problems.append("name the corpora first: megatron-ext inspect PREFIX... [flags]")
    return command


def _parser(argv: list[str]) -> ArgumentParser:
    """The tokenizer's flags are Megatron's, so only a command that may use them has them."""
    groups: dict[str, type] = {"corpora": InspectOptions, "conversations": ConversationOptions}
    parser = build_tool_parser("inspect", __doc__, **groups)
    known = parser._option_string_actions
    typed = {setting.flag for setting in split_words(argv, known) if setting.flag}
    if typed - known.keys() or typed & {"-h", "--help"}:
        load_megatron_for(argv)
        from megatron.training.config import TokenizerConfig

        parser = build_tool_parser("inspect", __doc__, **groups, tokenizer=TokenizerConfig)
        add_feature_options(parser, Use.INSPECT)
    parser.usage = "%(prog)s PREFIX... [flags]"
    return parser


def _megatrons_tokenizer(args: Namespace) -> Tokenizer:
    load_megatron_for([])
    from megatron.training.argument_utils import tokenizer_config_from_args

    from megatron_ext.data.tokenizers.registry import build_tokenizer

    with quiet_megatron():  # Again, for the log handlers that the import has added.
        return build_tokenizer(tokenizer_config_from_args(args))


def _load(kind: str, vocab_size: int, is_quick: bool, **files: str) -> Tokenizer | None:
    if is_quick:
        return quick_decoder(kind, files)
    return _megatrons_tokenizer(Namespace(tokenizer_type=kind, vocab_size=vocab_size, **files))


def _decoder(
    corpus: Corpus, given: Tokenizer | None, load: Callable[..., Tokenizer | None]
) -> Tokenizer | None:
    made = corpus.metadata
    if given:
        if has_other_tokenizer(corpus, given):
            print_notices([f"{corpus.prefix} was made with another tokenizer than the flags name."])
        return given
    if made is None or made.tokenizer_fingerprint is None:
        return None
    try:
        files = inspection.recorded_files(made)
        for is_quick in (True, False):
            tokenizer = load(made.tokenizer_type, made.vocab_size, is_quick, **files)
            if tokenizer and not has_other_tokenizer(corpus, tokenizer):
                return tokenizer
        reason = "the recorded tokenizer's files have changed."
    except UsageError as error:
        reason = inspection.printable(error.problems[0]).removesuffix(".") + "."
    print_notices([f"{corpus.prefix} is shown as ids: {reason} Tokenizer flags decode it."])
    return None


def _show(corpus: Corpus, tokenizer: Tokenizer | None, options: InspectOptions) -> None:
    samples = inspection.samples(corpus, tokenizer, options.samples, options.sample_tokens)
    rows = list(itertools.chain(inspection.facts(corpus), samples))
    width = max(len(name) for name, _ in rows)
    encoding = sys.stdout.encoding or "utf-8"
    for line in [corpus.prefix, *(f"  {name:{width}}  {value}" for name, value in rows)]:
        print(inspection.printable(line).encode(encoding, "backslashreplace").decode(encoding))
