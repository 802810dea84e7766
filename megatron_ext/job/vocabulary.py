"""How many rows the embedding gets."""

from argparse import Namespace

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.errors import UsageError


def settle_vocabulary(
    command: Command, config: PretrainConfigContainer, tokens: int, stored_rows: int | None
) -> int:
    """Write the number of rows into `config`. Returns how many ids the data may use."""
    args = command.args
    ranks = args.tensor_model_parallel_size
    wanted = tokens + args.extra_vocab_size
    if not args.pad_vocab_size:
        wanted = max(wanted, args.vocab_size or 0)
    rows = padded_rows(args, wanted, ranks)
    usable = wanted

    if command.user_wrote("padded_vocab_size"):
        rows = usable = args.padded_vocab_size
        if rows < tokens:
            raise UsageError(
                f"{command.spell('padded_vocab_size')} is below the tokenizer's {tokens}."
            )
    elif stored_rows is not None and stored_rows >= tokens:
        # Every row takes part in the softmax, so any other number would change the loss.
        computed = rows
        rows = _rounded_up(stored_rows, ranks)
        usable = stored_rows
        if rows != computed and not args.skip_train:
            command.notices.append(
                f"the embedding has {rows} rows, after the checkpoint, not {computed}."
            )
    elif stored_rows is not None:
        raise UsageError(
            f"the checkpoint's embedding has {stored_rows} rows, and the tokenizer has {tokens}. "
            f"Use the checkpoint's tokenizer, or pass --padded-vocab-size {rows} to add rows."
        )
    elif args.padded_vocab_size is not None:  # From the flags of a checkpoint in another format.
        rows = usable = args.padded_vocab_size
    elif rows != (alone := padded_rows(args, wanted, 1)):
        command.notices.append(
            f"the vocabulary is padded to {rows} rows here, and to {alone} without tensor "
            "parallelism, which shifts the loss slightly. --padded-vocab-size fixes one size."
        )
    is_computed = stored_rows is None and args.padded_vocab_size is None
    if is_computed and args.extra_vocab_size:
        command.notices.append(
            f"the embedding has {rows} rows: {tokens} tokens and {args.extra_vocab_size} extra, "
            "rounded up. Forks of Megatron count differently; --padded-vocab-size sets the size."
        )
    if rows % ranks:
        raise UsageError(
            f"{rows} embedding rows cannot be split among {ranks} tensor-parallel ranks."
        )

    args.padded_vocab_size = config.tokenizer.padded_vocab_size = config.model.vocab_size = rows
    config.model.should_pad_vocab = False
    return usable


def padded_rows(args: Namespace, tokens: int, ranks: int) -> int:
    """Of a new embedding, which `ranks` tensor-parallel ranks share."""
    multiple = args.make_vocab_size_divisible_by * ranks
    return _rounded_up(tokens, multiple) if args.pad_vocab_size else tokens


def _rounded_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
