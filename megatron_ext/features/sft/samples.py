"""The data of `--sft`: files of conversations, split, cut to length and packed."""

from megatron.training.argument_utils import tokenizer_config_from_args

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.lengths import sample_length
from megatron_ext.chat.conversations import ConversationEncoder, Example
from megatron_ext.chat.packing import PackedSamples, truncated
from megatron_ext.data.blends import SPLITS, Blend, split_spans
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.job.inputs import given_blends


def read_samples(command: Command) -> list[PackedSamples]:
    """For each split."""
    examples = _read_examples(command)
    return [_packed(command, split, rows) for split, rows in zip(SPLITS, examples, strict=True)]


def _read_examples(command: Command) -> list[list[Example]]:
    args = command.args
    tokenizer = build_tokenizer(tokenizer_config_from_args(args), args.eod_token)
    encoder = ConversationEncoder(tokenizer, args.chat_template)
    whole, per_split = given_blends(command)
    splits: list[list[Example]] = [[] for _ in SPLITS]
    # Each file of --data-path is split by itself.
    for path in _paths(whole):
        rows = encoder.read(path)
        for split, span in zip(splits, split_spans(args.split or "1"), strict=True):
            if span:
                split += rows[round(span[0] * len(rows)) : round(span[1] * len(rows))]
    for split, blend in zip(splits, [] if whole else per_split or [], strict=False):
        for path in _paths(blend):
            split += encoder.read(path)
    return splits


def _paths(blend: Blend | None) -> list[str]:
    paths, weights = blend or ([], None)
    if weights and len(paths) > 1:
        raise UsageError("--sft takes files without weights. Name one twice to double it.")
    return paths


def _packed(command: Command, split: str, examples: list[Example]) -> PackedSamples:
    args = command.args
    length = sample_length(args)
    strategy = args.truncation_strategy
    multiple = 1
    if args.transformer_impl != "torch" and args.context_parallel_size > 1:
        multiple = 2 * args.context_parallel_size  # Transformer Engine splits each conversation.
    kept = truncated(examples, length, strategy)
    samples = PackedSamples(kept, length, args.sft_packing, multiple)
    if examples:
        too_long = sum(len(each.tokens) > length + 1 for each in examples)
        filled = sum(samples.sizes) / max(1, len(samples) * length)
        command.notices.append(
            f"{split}: {len(examples):,} rows, of which {too_long:,} are too long "
            f"(--truncation-strategy {strategy}) and {len(examples) - len(kept):,} are left out. "
            f"They fill {filled:.0%} of {len(samples):,} samples."
        )
    return samples
