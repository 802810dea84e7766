"""The size of a planned model's vocabulary, without its tokenizer wherever that is possible."""

import os

from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.settings import TYPED
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.job.vocabulary import padded_rows

# The tokenizers of the recipes that have no padded_vocab_size. As a recipe's vocab_size, a figure
# would stay when the user names another tokenizer.
_TOKENS_ON_THE_HUB = {
    "openai-community/gpt2": 50257,
    "meta-llama/Llama-2-7b-hf": 32000,
    "meta-llama/Meta-Llama-3-8B": 128256,
    "mistralai/Mixtral-8x7B-v0.1": 32000,
}


def vocabulary(command: Command) -> tuple[int, int]:
    """The tokens, and the embedding's rows."""
    args = command.args
    if command.given("padded_vocab_size"):
        return args.vocab_size or args.padded_vocab_size, args.padded_vocab_size
    tokens = _tokens(command) + args.extra_vocab_size
    return tokens, padded_rows(args, tokens, args.tensor_model_parallel_size)


def _tokens(command: Command) -> int:
    args = command.args
    typed = {dest for dest, setting in command.settings.items() if setting.source == TYPED}
    # A recipe's size is that of its own tokenizer, and not of one that is typed over it.
    if args.vocab_size and ("vocab_size" in typed or "tokenizer_type" not in typed):
        return args.vocab_size
    config = tokenizer_config_from_args(args)
    name = args.tokenizer_model
    is_as_published = args.tokenizer_type == "HuggingFaceTokenizer" and not config.special_tokens
    if is_as_published and name in _TOKENS_ON_THE_HUB and not os.path.exists(name):
        return _TOKENS_ON_THE_HUB[name]
    try:
        return build_tokenizer(config).vocab_size
    except UsageError as error:
        raise UsageError(*error.problems, "--vocab-size plans without the tokenizer.") from error
