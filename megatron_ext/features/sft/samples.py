"""The data of `--sft`: files of conversations, split, cut to length and packed."""

from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.utils import Split
from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ext.arguments.command import Command
from megatron_ext.chat.conversations import ConversationEncoder, Example
from megatron_ext.chat.packing import PackedSamples, truncated
from megatron_ext.data.blends import SPLITS, Blend
from megatron_ext.data.cycling import Cycled
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.rules.upstream import blaming_the_flags


def sft_samples(command: Command) -> list[PackedSamples]:
    """For each split. They are read once, since the run's length can depend on them."""
    if "sft" not in command.read_once:
        splits = zip(SPLITS, _examples(command), strict=True)
        command.read_once["sft"] = [_packed(command, *split) for split in splits]
    samples = command.read_once["sft"]
    if not (len(samples[0]) or command.args.skip_train):
        raise UsageError("no training row is left. Check --split and --seq-length.")
    if command.args.predict_with_generate and not len(samples[1]):
        raise UsageError("--predict-with-generate has no validation rows. Check --split.")
    return samples


def _examples(command: Command) -> list[list[Example]]:
    args = command.args
    tokenizer = build_tokenizer(tokenizer_config_from_args(args), args.eod_token)
    encoder = ConversationEncoder(tokenizer, args.chat_template)
    with blaming_the_flags(command):
        whole, per_split = get_blend_and_blend_per_split(args)

    def files(blend: Blend | None) -> list[list[Example]]:
        if blend and blend[1] and len(blend[0]) > 1:
            raise UsageError("--sft takes files without weights. Name one twice to double it.")
        return [encoder.read(path) for path in blend[0]] if blend else []

    if not whole:
        return [[row for rows in files(blend) for row in rows] for blend in per_split or [None] * 3]
    shares, rows_by_file = parse_and_normalize_split(args.split or "1"), files(whole)
    return [
        [
            row
            for rows in (rows_by_file if span else [])
            for row in rows[round(span[0] * len(rows)) : round(span[1] * len(rows))]
        ]
        for span in convert_split_vector_to_split_matrix(shares)
    ]


def _packed(command: Command, split: str, examples: list[Example]) -> PackedSamples:
    args = command.args
    length, strategy = args.seq_length, args.truncation_strategy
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


def sft_datasets(command: Command) -> Callable[..., Any]:
    def provide(sample_counts: Any) -> list[Any]:
        here = parallel_state.get_tensor_model_parallel_rank() == 0
        return [
            Cycled(samples, split, len(samples) if count is None else count, command.args.seed)
            if here and len(samples)
            else None
            for split, samples, count in zip(
                Split, sft_samples(command), sample_counts, strict=True
            )
        ]

    provide.is_distributed = True  # type: ignore[attr-defined]
    return provide
