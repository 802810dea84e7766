"""Show each corpus's sizes, tokenizer and a decoded sample, or a folder's checkpoints."""

import itertools
import sys

from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.config import TokenizerConfig

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.cli.inspect_checkpoints import holds_checkpoints, show_checkpoints
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.data.checks import has_other_tokenizer
from megatron_ext.data.corpus import Corpus, without_suffix
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError, collecting, print_notices
from megatron_ext.preprocess import inspection
from megatron_ext.preprocess.options import InspectOptions


def main(argv: list[str]) -> None:
    command = _read(argv)
    args, problems = command.args, command.problems
    options = InspectOptions.from_args(args)
    with quiet_megatron():
        given = None
        if args.tokenizer_type or args.tokenizer_model or args.vocab_file:
            with collecting(problems):
                given = build_tokenizer(tokenizer_config_from_args(args))
        if problems:
            raise UsageError(*problems)
        print_notices(command.notices)
        recorded: dict[str, Tokenizer] = {}
        # A shell's `data/*` names each corpus once for each of its files.
        for prefix in dict.fromkeys(map(without_suffix, options.data_path)):
            with collecting(problems):
                if holds_checkpoints(prefix):
                    show_checkpoints(prefix)
                    continue
                corpus = Corpus(prefix)
                _show(corpus, _decoder(corpus, given, recorded), options)
    if problems:
        raise UsageError(*problems)


def _read(argv: list[str]) -> Command:
    parser = build_tool_parser(
        "inspect", __doc__, corpora=InspectOptions, tokenizer=TokenizerConfig
    )
    parser.usage = "%(prog)s PREFIX... [flags]"
    starts_with_prefix = bool(argv) and not argv[0].startswith("-")
    command = read_tool_command(parser, ["--data-path"] * starts_with_prefix + argv)
    if not command.args.data_path:
        command.problems.append("name the corpora first: megatron-ext inspect PREFIX... [flags]")
    return command


def _decoder(
    corpus: Corpus, given: Tokenizer | None, recorded: dict[str, Tokenizer]
) -> Tokenizer | None:
    """`recorded` keeps the tokenizers loaded so far, which most corpora share."""
    made = corpus.metadata
    if given:
        if has_other_tokenizer(corpus, given):
            print_notices([f"{corpus.prefix} was made with another tokenizer than the flags name."])
        return given
    if made is None or made.tokenizer_fingerprint is None:
        return None
    try:
        key = repr((made.tokenizer_type, made.tokenizer_files))
        tokenizer = recorded[key] = recorded.get(key) or inspection.recorded_tokenizer(made)
        if not has_other_tokenizer(corpus, tokenizer):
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
