"""What the four tasks share: their defaults, their limits, their files and their log line."""

from __future__ import annotations

import functools
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from megatron.core.utils import unwrap_model
from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.callbacks import Callback, CallbackContext
from torch import Tensor

from megatron_ext.arguments.exclusive import FSDP
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import Omission, Problem, UsageError
from megatron_ext.feature import Task
from megatron_ext.job.inputs import Inputs
from megatron_ext.models.builder import GPTConfig
from megatron_ext.rules.values import check_ranges
from megatron_ext.toolkit.adapters import freezes_base
from megatron_ext.toolkit.defaults import set_defaults
from megatron_ext.training.run import Run

if TYPE_CHECKING:
    from megatron_ext.features.alignment.rows import AnswerReader
    from megatron_ext.features.alignment.splits import Rows
    from megatron_ext.preflight.toy import Toy

_UNSUPPORTED = f"""
    {FSDP} context_parallel_size expert_model_parallel_size num_layers_per_virtual_pipeline_stage
    num_virtual_stages_per_pipeline_rank calculate_per_token_loss rampup_batch_size
    step_batch_size_schedule full_validation multiple_validation_sets sequence_packing_scheduler
    logits_load_directory logits_save_directory cuda_graph_impl defer_embedding_wgrad_compute
    tp_comm_overlap overlap_moe_expert_parallel_comm fp8_param_gather freeze_all_layers ckpt_format
    reset_attention_mask reset_position_ids eod_mask_loss dataloader_inter_document_masking
    use_varlen_dataset fim_data phase_transition_iterations non_persistent_ckpt_type
    hybrid_layer_pattern hybrid_override_pattern pipeline_model_parallel_layout
"""
_DROPOUTS = ("hidden_dropout", "attention_dropout", "lora_dropout")
_LONGEST_SAMPLE = 2048
_TOY_LENGTH = 512
_LORA_RATE = 10  # Times the rate of a whole model.


class Alignment(Task):
    switch = "megatron_ext_task"
    packs_documents = True
    serves = " chat_template data_columns "
    usual_rate: ClassVar[float]
    compares_passes: ClassVar[bool] = True
    """Whether it holds one forward pass against another, which dropout would spoil."""
    vocabulary: int
    """The model's tokens, without the rows that only pad its table."""

    def is_on(self) -> bool:
        return self.is_chosen()

    @property
    def flag(self) -> str:
        return f"--task {self.task_name}"

    # The flags.

    def usual_flags(self) -> dict[str, Any]:
        args = self.args
        return {
            "lr": self.usual_rate * (_LORA_RATE if freezes_base(self.command) else 1),
            "lr_decay_style": "linear",
            "weight_decay": 0.0,
            "train_epochs": 1,
            "hidden_dropout": 0.0,
            "attention_dropout": 0.0,
            "split": "100,0,0",
            "eval_interval": 100,
            "save_interval": 500 if args.save else None,
            "log_interval": 1,
            "num_workers": 0,  # A sample is only a number.
        }

    def set_defaults(self) -> None:
        if self.is_chosen() and not self.args.hf_model:
            self.command.override("use_checkpoint_args", True, f"{self.flag}'s default")

    def find_model(self) -> None:
        args = self.args
        check_ranges(self.command)
        if not (args.load or args.pretrained_checkpoint):
            raise UsageError(
                *self.command.problems,
                f"{self.flag} needs a model to start from: --hf-model or --pretrained-checkpoint.",
            )
        set_defaults(self.command, self.usual_flags(), self.flag)

    def restore(self, stored: Namespace) -> None:
        """The model is asked as the stage before has taught it."""
        if self.is_on() and getattr(stored, "chat_template", None):
            self.command.inherit("chat_template", stored.chat_template)

    def adapt(self) -> None:
        args = self.args
        if args.max_position_embeddings and not self.command.user_wrote("encoder_seq_length"):
            # It is only a limit, since texts are not padded.
            length = min(args.max_position_embeddings, _LONGEST_SAMPLE)
            set_defaults(self.command, {"seq_length": length}, self.flag)

    def problems(self) -> Iterator[str]:
        command, args = self.command, self.args
        yield from command.refusing(_UNSUPPORTED, self.flag)
        if not command.is_only_planned:
            yield from command.refusing("mock_data", self.flag)
        if args.mtp_num_layers:
            yield f"{self.flag} does not train MTP depths. --mtp-num-layers 0 leaves them out."
        if args.dataloader_type not in (None, "single"):
            yield f"{self.flag} does not support {command.spell('dataloader_type')}."
        if args.moe_expert_capacity_factor or args.moe_input_jitter_eps:
            yield f"{self.flag} needs routers that drop no tokens, and have no jitter."
        for kind in {"sinkhorn", "quantile_balancing"} & set(_balancing_kinds(args)):
            yield f"{self.flag} does not support {kind}, which routes a token by its batch."
        for dest in filter(command.user_wrote, _DROPOUTS if self.compares_passes else ()):
            if getattr(args, dest):
                reason = f"{self.flag} compares forward passes, so it cannot have dropout"
                yield Problem(f"{command.spell(dest)}: {reason}.", dest)
        if command.has_callers_step or not (command.reads_data or command.is_only_planned):
            yield Omission(f"{self.flag} has its own data and forward step, and takes no others.")

    def model_config(self, config: GPTConfig) -> GPTConfig:
        if type(config) is not GPTConfig:
            self.command.problems.append(f"{self.flag} trains only a GPT.")
        return config

    # The files.

    def open_reader(self, kind: type[AnswerReader], is_scored: bool = False) -> Any:
        from megatron_ext.preprocess.options import ConversationOptions

        args = self.args
        tokenizer = build_tokenizer(tokenizer_config_from_args(args), args.eod_token)
        options = ConversationOptions.from_args(args)
        return kind(tokenizer, options, args.data_cache_path, args.plain_text, is_scored)

    @functools.cached_property
    def reader(self) -> AnswerReader:
        raise NotImplementedError

    @functools.cached_property
    def splits(self) -> list[Rows]:
        """The run's length can depend on them, so they may be read early."""
        raise NotImplementedError

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args = self.args
        loaded = inputs.checkpoint
        if loaded is None:
            yield f"{self.flag} needs a model to start from, and there is no checkpoint."
        elif loaded.is_resumed and task_of(loaded.args) != self.task_name:
            yield f"{loaded.folder} is not of {self.flag}. To start from it, add --finetune."
        elif loaded.is_resumed:
            self.command.notices += self._changes_since(loaded.args)
        if not (len(self.splits[0]) or args.skip_train):
            yield "no training row is left. Check --split and --seq-length."
        if args.skip_train and not len(self.splits[1]):
            yield "--skip-train has no validation rows. Check --split, or give --valid-data-path."
        if self.compares_passes and args.lora_dropout:  # An adapter to start from has brought it.
            self.command.notices.append(f"{self.flag} turns the adapters' dropout off.")
            self.command.override("lora_dropout", 0.0)
        self.vocabulary = inputs.tokenizer.vocab_size + args.extra_vocab_size

    def _changes_since(self, stored: Namespace | None) -> Iterator[str]:
        own = [dest for group in self.own_options for dest in group.facts()]
        for dest in [*own, *self.serves.split()]:
            now = getattr(self.args, dest)
            was = getattr(stored, dest, now)
            if was != now and dest != "chat_template":  # Its path is stored in another form.
                yield f"{self.command.flag(dest)} was {was}, and is {now} in this start."

    # The run.

    def callbacks(self, run: Run) -> dict[str, Callback]:
        return {"Alignment": _Bookkeeping(self.args.log_interval)}

    def stored(self) -> dict[str, Any]:
        """So that whoever generates with the model stops where its answers have ended."""
        has_rows = self.is_on() and self.command.opens_files and self.command.reads_data
        return {"turn_end_tokens": self.reader.encoder.stop_tokens()} if has_rows else {}

    def shrink(self, toy: Toy) -> None:
        if toy.skips_files:
            raise UsageError(f"{self.flag} needs its rows and tokenizer. Leave --skip-files out.")
        toy.start_from_a_base()
        # Real rows have to fit.
        length = min(self.args.seq_length, _TOY_LENGTH)
        toy.changes |= {"seq_length": length, "max_position_embeddings": length}


def _balancing_kinds(args: Namespace) -> list[str]:
    kinds = args.moe_router_load_balancing_type if args.num_experts else []
    return [kinds] if isinstance(kinds, str) else kinds


def task_of(stored: Namespace | None) -> str | None:
    return getattr(stored, "megatron_ext_task", None)


def ratio(total: Tensor, count: Tensor | float) -> Tensor:
    """A metric as Megatron takes it. It adds up both parts over a step before it divides."""
    total = total.detach().float()
    return torch.stack([total, total.new_zeros(()) + count])


class _Bookkeeping(Callback):
    def __init__(self, log_interval: int) -> None:
        self.log_interval = log_interval
        self.sums: Counter[str] = Counter()
        self.steps = 0

    def on_data_init_start(self, context: CallbackContext) -> None:
        gpt = unwrap_model(context.model[0])
        if gpt.config.pipeline_model_parallel_size > 1:
            gpt.config.variable_seq_lengths = True  # Stages then send each other their shapes.
        if gpt.post_process and gpt.share_embeddings_and_output_weights:
            # Or DDP drops the head's gradient when the embedding fuses its own accumulation.
            gpt.shared_embedding_or_output_weight().zero_out_wgrad = True

    def on_train_step_end(self, context: CallbackContext) -> None:
        if not context.skipped_iter:
            self.steps += 1
            self.sums.update({name: value.detach() for name, value in context.loss_dict.items()})

    def on_log(self, context: CallbackContext) -> None:
        """Megatron's line leaves out a mean that is below 0, as a reward or a policy's loss is."""
        for name, total in self.sums.items():
            if total < 0:
                context.log_fragments.append(f" {name}: {float(total) / self.steps:.6E} |")
        if context.train_state.iteration % self.log_interval == 0:  # The first step has a line too.
            self.sums.clear()
            self.steps = 0
