"""Supervised fine-tuning: a GPT learns the assistant's turns in files of conversations."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from megatron.core import parallel_state
from megatron.core.datasets.utils import Split
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

from megatron_ext.arguments.exclusive import FSDP, SPLIT_FORWARD
from megatron_ext.arguments.options import Options, option
from megatron_ext.feature import BatchField
from megatron_ext.features.sft import router_losses
from megatron_ext.job.inputs import Inputs, given_blends
from megatron_ext.toolkit.cycling import Cycled
from megatron_ext.toolkit.routers import padding_for_this_stage
from megatron_ext.training.batches import Batch
from megatron_ext.training.pretraining import Pretraining
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.chat.packing import PackedSamples
    from megatron_ext.convert.exporting import Export
    from megatron_ext.preflight.toy import Toy
    from megatron_ext.preprocess.conversations import ConversationReader


@dataclass
class SFTOptions(Options):
    """How --sft reads conversations."""

    truncation_strategy: Literal["left", "right", "delete"] = option("right", needs="sft")
    """What a row that is too long loses: its start, its end, or all."""

    sft_packing: bool = option(True, needs="sft")
    """Give each conversation a sample of its own, instead of filling samples with several."""

    predict_with_generate: bool = False
    """Add ROUGE on generated answers to each validation."""

    predict_samples: int = option(32, at_least=1, needs="predict_with_generate", toy=2)
    """The validation rows that are answered, from the first on."""

    predict_max_new_tokens: int = option(64, at_least=1, needs="predict_with_generate", toy=4)
    """The most tokens in a generated answer."""


class SFT(Pretraining):
    name = "SFT"
    options = SFTOptions
    switch = "sft"
    task_name = "sft"
    reads_corpora = False
    packs_documents = True

    def is_on(self) -> bool:
        return self.args.sft or self.args.predict_with_generate

    def set_defaults(self) -> None:
        if self.is_chosen():
            self.command.override("sft", True, "--task")

    def restore(self, stored: Namespace) -> None:
        """A later stage of training still ends its turns as this one taught."""
        super().restore(stored)
        if hasattr(stored, "turn_end_tokens"):
            self.args.turn_end_tokens = stored.turn_end_tokens

    def adapt(self) -> None:
        if not self.args.ddp_average_in_collective:
            # Micro-batches differ in the size of their answers.
            self.command.set_default(calculate_per_token_loss=True)
        if self.args.predict_with_generate and not self.command.given("transformer_impl"):
            self.command.override(
                "transformer_impl", "torch", "--predict-with-generate", is_implied=True
            )

    def problems(self) -> Iterator[str]:
        args = self.args
        if args.overlap_moe_expert_parallel_comm and args.calculate_per_token_loss:
            self.command.notices.append(
                "WARNING: with --overlap-moe-expert-parallel-comm, the router's losses are heavier "
                "than their coefficients say, by the ratio of all tokens to answer tokens."
            )
        if not self.args.predict_with_generate:
            return
        unsupported = f"{FSDP} {SPLIT_FORWARD} mock_data"
        yield from self.command.refusing(unsupported, "--predict-with-generate")
        if self.args.transformer_impl != "torch":
            yield "generating needs --transformer-impl torch."
        if not self.args.sft:
            yield "--predict-with-generate needs --sft."

    @functools.cached_property
    def reader(self) -> ConversationReader:
        from megatron_ext.features.sft.samples import open_reader

        return open_reader(self.command)

    @functools.cached_property
    def samples(self) -> list[PackedSamples]:
        """For each split. The run's length can depend on them, so they may be read early."""
        from megatron_ext.features.sft.samples import read_samples

        return read_samples(self.command, self.reader)

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        if self.args.mock_data:
            return
        training, validation, _ = self.samples
        if not (len(training) or self.args.skip_train):
            yield "no training row is left. Check --split and --seq-length."
        if self.args.predict_with_generate and not len(validation):
            yield "--predict-with-generate has no validation rows. Check --split."

    def samples_per_epoch(self) -> float:
        return len(self.samples[0])

    def example_sizes(self) -> tuple[int, int] | None:
        whole, per_split = given_blends(self.command)
        blends = [whole] if whole else per_split or [None]
        if not (blends[0] and self.command.reads_data):
            return None
        by_split = [
            [file for path in blend[0] for file in self.reader.open(path)]
            for blend in filter(None, blends)
        ]
        longest = max(file.longest for files in by_split for file in files)
        return longest, sum(file.tokens for file in by_split[0])

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        if self.args.mock_data:
            return super().datasets(run, counts, vp_stage)
        if parallel_state.get_tensor_model_parallel_rank() > 0:
            return [None] * len(Split)
        datasets = []
        for split, samples, count in zip(Split, self.samples, counts, strict=True):
            length = len(samples) if count is None else count
            datasets.append(
                Cycled(samples, split, length, self.args.seed) if len(samples) else None
            )
        return datasets

    def batch_fields(self, run: Run) -> dict[str, BatchField]:
        """Routers must not count padding. Megatron's quantile balancing takes no mask."""
        args = self.args
        is_ours = self.command.reads_data and not (
            args.mock_data or args.sequence_packing_scheduler
        )
        takes_mask = "quantile_balancing" not in args.moe_router_load_balancing_type
        if args.num_experts and is_ours and takes_mask:
            return {"padding_mask": BatchField(torch.bool)}
        return {}

    def forward(self, model: Any, inputs: Batch, batch_size: int) -> torch.Tensor:
        if not self.args.num_experts or inputs["loss_mask"] is None:
            return super().forward(model, inputs, batch_size)
        gpt = unwrap_model(model)
        share = router_losses.answers_share(inputs)
        if "padding_mask" in inputs and not self.args.sequence_packing_scheduler:
            padding = padding_for_this_stage(gpt, inputs["padding_mask"])
            inputs = inputs | {"padding_mask": padding}
        output = super().forward(model, inputs, batch_size)
        if output.requires_grad and gpt.config.calculate_per_token_loss:
            router_losses.weigh_router_losses(output, share, gpt.config)
        return output

    def callbacks(self, run: Run) -> dict[str, Callback]:
        if not self.args.predict_with_generate:
            return {}
        from megatron_ext.features.sft.answers import AnswerScores

        examples = self.samples[1].first_examples(self.args.predict_samples)
        limit = self.args.predict_max_new_tokens
        stops = self.reader.encoder.stop_tokens()
        return {"AnswerScores": AnswerScores(run.job, examples, limit, stops)}

    def stored(self) -> dict[str, Any]:
        """So that whoever generates with the model stops where it has learnt to."""
        has_rows = self.command.reads_data and not self.args.mock_data
        return {"turn_end_tokens": self.reader.encoder.stop_tokens()} if has_rows else {}

    def for_export(self, export: Export) -> None:
        export.end_tokens += getattr(export.model, "turn_end_tokens", [])

    def shrink(self, toy: Toy) -> None:
        if toy.skips_files:
            toy.leave_out("predict_with_generate")
        else:
            toy.changes["truncation_strategy"] = "left"  # Its samples are short, and answers last.
