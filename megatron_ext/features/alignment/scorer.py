"""A GPT with one number for its output, in place of logits: a reward model, or PPO's critic."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_ext.checkpoints.loading import Load
from megatron_ext.checkpoints.score_head import has_score_head, score_head_record
from megatron_ext.errors import UsageError
from megatron_ext.feature import Feature
from megatron_ext.job.inputs import Inputs
from megatron_ext.models.builder import GPTBuilder, GPTConfig
from megatron_ext.models.gpt import GPT
from megatron_ext.toolkit.adapters import leave_out

if TYPE_CHECKING:
    from megatron_ext.convert.exporting import Export


class _Head(nn.Module):
    """It starts at 0, and every tensor-parallel rank has all of it."""

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(like.new_zeros(1, like.shape[1]))

    def forward(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden.float(), self.weight.float())  # bf16 would give many ties.


class Scorer(GPT):
    post_process: bool

    def __init__(self, **gpt_arguments: Any) -> None:
        gpt_arguments["fused_loss"] = False
        super().__init__(**gpt_arguments)
        if self.post_process:
            self.score = _Head(self.output_layer.weight.detach())
            self._modules["output_layer"] = None

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Upstream takes a last stage to have an output layer.
        is_last = self.post_process
        self.post_process = False
        try:
            return super().sharded_state_dict(*args, **kwargs)
        finally:
            self.post_process = is_last


@dataclass(kw_only=True)
class ScorerConfig(GPTConfig):
    builder: ClassVar[str] = f"{__name__}.ScorerBuilder"

    def get_builder_cls(self) -> type[GPTBuilder]:
        return ScorerBuilder

    @classmethod
    def of(cls, config: GPTConfig) -> Self:
        return cls.extending(config, share_embeddings_and_output_weights=False)


class ScorerBuilder(GPTBuilder):
    def new_model(self, **arguments: Any) -> GPT:
        return Scorer(**arguments)


def scored_place(tokens: np.ndarray, pad_token: int | None) -> np.ndarray:
    """transformers' rule, so that an export gives the same scores: the last token but for pads."""
    return np.flatnonzero((tokens != pad_token) | (np.arange(len(tokens)) == 0))[-1:]


class ScoreHead(Feature):
    """It is on while a reward model is trained, and for any command that loads one."""

    name = "reward models"
    switch = "megatron_ext_task"

    def is_on(self) -> bool:
        return self._is_trained or has_score_head(self.args)

    @property
    def _is_trained(self) -> bool:
        return getattr(self.args, "megatron_ext_task", None) == "reward"

    def restore(self, stored: Namespace) -> None:
        if has_score_head(stored):
            self.args.score_head = stored.score_head

    def describe(self, args: Namespace | None) -> dict[str, Any]:
        return {"score_head": True} if has_score_head(args) else {}

    def stored(self) -> dict[str, Any]:
        return {"score_head": getattr(self.args, "score_head", None) or score_head_record(None)}

    def problems(self) -> Iterator[str]:
        if self.command.reads_data and not self._is_trained:
            yield "that is a reward model, which predicts no tokens. --task reward trains it."

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        from megatron_ext.chat.template import pad_token

        stored = inputs.checkpoint and inputs.checkpoint.args
        if stored and has_score_head(stored):
            self.restore(stored)
        else:
            self.args.score_head = score_head_record(pad_token(inputs.tokenizer))
        yield from ()

    def model_config(self, config: GPTConfig) -> GPTConfig:
        return ScorerConfig.of(config) if type(config) is GPTConfig else config

    def owns(self, name: str) -> bool:
        return name.startswith("score.")

    def before_load(self, load: Load) -> None:
        if not has_score_head(load.checkpoint.args):
            leave_out(load, self.owns)

    def for_export(self, export: Export) -> None:
        if not has_score_head(export.model):
            return
        if export.write_instead:
            raise UsageError("a reward model is exported whole. Leave --adapter out.")
        export.leave_out("output_layer.")  # A frozen base has one.
