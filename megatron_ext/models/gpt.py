"""Megatron's GPT with the fused loss, at the output and at every multi-token prediction depth."""

import itertools
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.multi_token_prediction import process_mtp_loss
from torch import Tensor, nn

from megatron_ext.compat import devices
from megatron_ext.kernels.attention import is_document_ids
from megatron_ext.kernels.context_parallel import as_index, balanced_positions
from megatron_ext.models.head import LossHead
from megatron_ext.models.mtp import MTPSettings

_MTP_BLOCK_INPUTS = (
    "input_ids position_ids hidden_states attention_mask rotary_pos_emb packed_seq_params "
    "padding_mask mtp_input_mask"
)


class GPT(GPTModel):
    """A `GPTModel` whose `forward(labels=...)` need not build the logits."""

    output_layer: MegatronModule
    embedding: MegatronModule | None
    mtp_process: bool

    def __init__(self, *, fused_loss: bool, mtp: MTPSettings, **gpt_arguments: Any) -> None:
        super().__init__(**gpt_arguments)
        self.fused_loss = fused_loss
        self.mtp_has_own_tables = mtp.own_tables
        if fused_loss and self.post_process:
            # In place: a second layer would draw other initial weights than Megatron's.
            self.output_layer.__class__ = LossHead
            if self.share_embeddings_and_output_weights:
                # Or DDP drops the loss's gradient when the embedding fuses its own accumulation.
                tied: Any = self.shared_embedding_or_output_weight()
                tied.zero_out_wgrad = True
        if mtp.own_tables and self.post_process:
            self.mtp_heads = _Heads(self._new_head() for _ in range(self.config.mtp_num_layers))
        if self.mtp_process and not self.pre_process:
            self._drop_unused_table()
        if self.config.add_bias_linear:
            let_experts_add_biases(self)

    def _drop_unused_table(self) -> None:
        """Upstream gives a later stage with MTP both a copy of the embedding and an output weight.

        DDP waits for a weight only in a module that is called, and a tied one can be saved once.
        """
        is_tied_here = self.post_process and self.share_embeddings_and_output_weights
        if self.mtp_has_own_tables:
            if is_tied_here:
                self.output_layer.weight = super().shared_embedding_or_output_weight()
            self.embedding = None
        elif is_tied_here:
            self.output_layer.weight = None

    def _new_head(self) -> LossHead:
        head = LossHead(
            self.config.hidden_size,
            self.vocab_size,
            config=self.config,
            init_method=self.config.init_method,
            bias=False,
            tp_group=self.tp_group,
        )
        head.weight.is_embedding_or_output_parameter = True
        return head

    def shared_embedding_or_output_weight(self) -> Tensor | None:
        # Upstream also asks during construction, before the attribute is set.
        if getattr(self, "mtp_has_own_tables", False):
            if not self.share_embeddings_and_output_weights:
                return None
            if self.mtp_process and self.embedding is None:
                return self.output_layer.weight if self.post_process else None
        return super().shared_embedding_or_output_weight()

    def sharded_state_dict(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        # Upstream takes a stage with MTP to have a copy of the embedding.
        has_mtp = self.mtp_process
        self.mtp_process = has_mtp and self.embedding is not None
        try:
            shards = super().sharded_state_dict(*args, **kwargs)
        finally:
            self.mtp_process = has_mtp
        for name, shard in shards.items():
            # A norm that is stored inside a linear shares the linear's extra state.
            if getattr(shard, "key", "").endswith("layer_norm__extra_state"):
                shards[name] = LocalNonpersistentObject(None)
        return shards

    def _postprocess(self, **inputs: Any) -> Tensor:
        hidden, labels = inputs["hidden_states"], inputs["labels"]
        wants_logits = labels is None or inputs["output_processor"]
        if not self.mtp_has_own_tables and (wants_logits or not self.fused_loss):
            return super()._postprocess(**inputs)
        if wants_logits and self.post_process:
            raise ValueError("MTP depths with their own heads need forward(labels=...)")
        if self.mtp_process:
            block_inputs = {name: inputs[name] for name in _MTP_BLOCK_INPUTS.split()}
            hidden = self.mtp(**block_inputs, embedding=self.embedding)
        if not self.post_process:
            return hidden
        tied = self.share_embeddings_and_output_weights
        weight = self.shared_embedding_or_output_weight() if tied else None
        if self.config.mtp_num_layers:
            hidden = self._with_mtp_losses(hidden, weight, inputs)
        # Logits are linear in the hidden states, so muP's multiplier can be applied to those.
        hidden = self._scale_logits(hidden)
        if self.fused_loss:
            mask = inputs["loss_mask"]
            losses, _ = self.output_layer(hidden, weight, labels=labels, loss_mask=mask)
            return losses
        return self.compute_language_model_loss(labels, self.output_layer(hidden, weight)[0])

    def _with_mtp_losses(self, hidden: Tensor, weight: Tensor | None, inputs: Any) -> Tensor:
        """The main hidden states, with each depth's loss attached to their backward pass.

        Upstream shifts the labels, weighs the losses and logs them. It expects a projection and
        then a loss, so the projection here passes hidden states on, and the loss does both.
        """
        if self.mtp_has_own_tables:
            heads, weight = iter(self.mtp_heads), None
        else:
            heads = itertools.repeat(self.output_layer)
            if self.config.mtp_detach_heads:
                weight = (self.output_layer.weight if weight is None else weight).detach()

        def loss(labels: Tensor, states: Tensor, return_argmax: bool = False) -> Any:
            losses, correct = next(heads)(states, weight, labels=labels)
            # Predictions are only ever compared with the labels.
            return (losses, torch.where(correct, labels, -1).T) if return_argmax else losses

        return process_mtp_loss(
            hidden_states=hidden,
            labels=inputs["labels"],
            loss_mask=inputs["loss_mask"],
            output_layer=lambda states, **_: (states, None),
            output_weight=self.output_layer.weight if weight is None else weight,
            is_training=self.training,
            compute_language_model_loss=loss,
            config=self.config,
            cp_group=self.cp_group,
            tp_group=self.tp_group,
            packed_seq_params=inputs["packed_seq_params"],
            scale_logits_fn=self._scale_logits,
            mtp_input_mask=self._mtp_steps(inputs["attention_mask"], inputs["mtp_input_mask"]),
            metric_avg_group=self.pg_collection.dp_cp,
        )

    def _mtp_steps(self, documents: Tensor | None, callers_mask: Tensor | None) -> Tensor | None:
        """The tokens that a depth may step onto: those between two others of their document."""
        if documents is None or not is_document_ids(documents):
            return callers_mask
        same_as_next = documents[:, :-1] == documents[:, 1:]
        inside = same_as_next & same_as_next.roll(1, dims=1)
        if (ranks := self.cp_group.size()) > 1:
            share = balanced_positions([0, inside.shape[1]], self.cp_group.rank(), ranks)
            inside = inside[:, as_index(share, inside.device)]
        inside = devices.send(inside, next(self.parameters()).device)
        return inside if callers_mask is None else inside & callers_mask


def let_experts_add_biases(model: nn.Module) -> None:
    """An expert adds its bias in place, which autograd forbids on its linear's own output."""
    for experts in model.modules():
        if isinstance(experts, SequentialMLP):
            for expert in experts.local_experts:
                expert.linear_fc2.register_forward_hook(_with_output_copied)
                # Or its gradient, which is whole, is summed over the tensor-parallel ranks too.
                expert.linear_fc2.bias.sequence_parallel = False


def _with_output_copied(linear: nn.Module, inputs: Any, result: tuple) -> tuple:
    output, bias = result
    return output.clone(), bias


class _Heads(nn.ModuleList):
    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: tuple = (), metadata: Any = None
    ) -> dict[str, Any]:
        shards: dict[str, Any] = {}
        heads: list[Any] = list(self)
        for depth, head in enumerate(heads):
            shards |= head.sharded_state_dict(f"{prefix}{depth}.", sharded_offsets, metadata)
            # As for the main head: the vocabulary's padding depends on the layout.
            shards[f"{prefix}{depth}.weight"].allow_shape_mismatch = True
        return shards
