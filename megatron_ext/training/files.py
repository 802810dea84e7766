"""The files that a command names: its tokenizer and its data, held against each other."""

from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.config import PretrainConfigContainer
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ext.arguments.command import Command
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import collecting


def open_files(
    command: Command, config: PretrainConfigContainer | None, own_datasets: bool
) -> Tokenizer | None:
    """Build the tokenizer, and add whatever is wrong with the files to the command's problems."""
    args, tokenizer = command.args, None
    if args.tokenizer_type:
        with collecting(command.problems):
            tokenizer = build_tokenizer(tokenizer_config_from_args(args))
    if not own_datasets:
        blend, per_split = get_blend_and_blend_per_split(args)
        for prefixes, _ in filter(None, [blend, *(per_split or [])]):
            for prefix in prefixes:
                with collecting(command.problems):
                    Corpus(prefix)
    return tokenizer
