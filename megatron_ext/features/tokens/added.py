"""A tokenizer with more tokens than the checkpoint has rows.

New rows start as the mean of the old ones, as in transformers. Megatron would leave them at zero,
and a logit of zero can outweigh all the real ones.
"""

from __future__ import annotations

import functools
import math
import re
from argparse import Namespace
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from megatron.core import parallel_state
from megatron.training.argument_utils import tokenizer_config_from_args
from torch import Tensor

from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.loading import Load
from megatron_ext.checkpoints.stored_args import tokenizer_paths
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.feature import Feature
from megatron_ext.job.inputs import Inputs
from megatron_ext.toolkit.adapters import freezes_base

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export

_TABLE = re.compile(r"(.*\.)?(word_embeddings|output_layer|mtp_heads\.\d+)\.weight")


class AddedTokens(Feature):
    name = "added tokens"
    switch = "pretrained_checkpoint"

    def is_on(self) -> bool:
        args = self.args
        has_fsdp = args.use_megatron_fsdp or args.use_torch_fsdp2  # It splits rows in its own way.
        return bool(args.load or args.pretrained_checkpoint) and not has_fsdp

    def open_files(self, inputs: Inputs) -> Iterable[str]:
        loaded, tokenizer = inputs.checkpoint, inputs.tokenizer
        if loaded is None or loaded.args is None or not loaded.vocabulary_rows:
            return ()
        is_typed = self.command.user_wrote("padded_vocab_size")
        if loaded.base and loaded.args.padded_vocab_size >= tokenizer.vocab_size:
            if tokenizer.vocab_size > loaded.vocabulary_rows and not is_typed:
                # Its base grew as it was loaded, and so it does again.
                self.command.override("padded_vocab_size", loaded.args.padded_vocab_size, self.name)
                self.command.inherit("extra_vocab_size", loaded.args.extra_vocab_size)
            return ()
        is_named = any(map(self.command.user_wrote, ("tokenizer_model", "vocab_file")))
        starts = loaded.weights_only and not self.args.skip_train
        if starts and is_named and (added := _added_tokens(tokenizer, loaded)):
            self._make_room(added, tokenizer.vocab_size, loaded.vocabulary_rows, is_typed)
        return ()

    def _make_room(self, added: int, tokens: int, old_rows: int, has_typed_rows: bool) -> None:
        command, args = self.command, self.args
        # They take the source model's spare rows first, as in transformers.
        command.inherit("extra_vocab_size", max(0, args.extra_vocab_size - added))
        if tokens > old_rows and not has_typed_rows:
            multiple = math.lcm(8, args.tensor_model_parallel_size)
            rows = math.ceil(tokens / multiple) * multiple
            command.override("padded_vocab_size", rows, self.name)
            command.notices.append(
                f"the tokenizer has {added} added tokens, so the embedding grows from {old_rows} "
                f"rows to {rows}. The new ones start as the others' mean."
            )
        if freezes_base(command) and not self._trains_a_table():
            command.notices.append(
                f"WARNING: the embedding and the head are frozen, so the {added} added tokens "
                "cannot be learnt. See docs/lora.md."
            )

    def _trains_a_table(self) -> bool:
        tables = ("embedding.word_embeddings.weight", "output_layer.weight")
        return any(each.owns(name) for each in self.command.active for name in tables)

    def before_load(self, load: Load) -> None:
        if load.checkpoint.base:  # It is loaded, and what was trained on top of it comes next.
            _fill_new_rows(load)
        elif load.checkpoint.weights_only:
            # Not in `after_load`, where another feature may already have brought trained rows.
            load.upstream = functools.partial(self._load_and_fill, load, load.upstream)

    def _load_and_fill(self, load: Load, upstream: Any, *arguments: Any, **options: Any) -> Any:
        result = upstream(*arguments, **options)
        has_main_weights = load.optimizer is not None and (self.args.bf16 or self.args.fp16)
        if _fill_new_rows(load) and has_main_weights:
            load.optimizer.reload_model_params()
        return result

    def for_export(self, export: Export) -> None:
        if hasattr(export.model, "frozen_base"):
            export.weights = _Grown(export.weights, export.model.padded_vocab_size)


def _added_tokens(tokenizer: Tokenizer, loaded: Checkpoint) -> int:
    """0 unless the old ids mean what they did. Another tokenizer altogether stays an error."""
    assert loaded.args is not None
    stored = Namespace(
        **vars(loaded.args) | tokenizer_paths(loaded.args, str(loaded.folder.parent))
    )
    stored.trust_remote_code = False
    with suppress(UsageError):
        old = build_tokenizer(tokenizer_config_from_args(stored))
        added = tokenizer.vocab_size - old.vocab_size
        last = old.vocab_size - 1
        if added > 0 and old.reads_text and old.fingerprint(last) == tokenizer.fingerprint(last):
            return added
    return 0


@torch.no_grad()
def _fill_new_rows(load: Load) -> bool:
    """Returns whether there were any."""
    old_rows = load.checkpoint.vocabulary_rows
    group = parallel_state.get_tensor_model_parallel_group()
    if not old_rows or load.models[0].vocab_size <= old_rows:
        return False
    for model in load.models:
        for name, table in model.named_parameters():
            if _TABLE.fullmatch(name):
                own_old_rows = max(0, old_rows - group.rank() * len(table))
                total = table[:own_old_rows].sum(dim=0, dtype=torch.float32)
                torch.distributed.all_reduce(total, group=group)
                table[own_old_rows:] = total / old_rows
    return True


class _Grown:
    """A frozen base's weights, with the rows that its tables gained as they were loaded."""

    def __init__(self, weights: Any, rows: int) -> None:
        self.weights = weights
        self.shapes = {
            key: (max(rows, shape[0]), *shape[1:]) if _TABLE.fullmatch(key) else shape
            for key, shape in weights.shapes.items()
        }

    def __getitem__(self, key: str) -> Tensor:
        table = self.weights[key]
        lacking = self.shapes[key][0] - len(table) if _TABLE.fullmatch(key) else 0
        if lacking <= 0:
            return table
        mean = table.mean(dim=0, dtype=torch.float32).to(table.dtype)
        return torch.cat([table, mean.expand(lacking, -1)])
