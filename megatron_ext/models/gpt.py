"""Megatron's GPT with the fused loss."""

from types import SimpleNamespace
from typing import Any

from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.module import MegatronModule
from torch import Tensor

from megatron_ext.models.head import LossHead
from megatron_ext.models.layers import LOCAL_MOE_KEY_ALIASES


class GPT(GPTModel):
    """A `GPTModel` whose `forward(labels=...)` never builds the logits."""

    output_layer: MegatronModule

    def __init__(self, *, fused_loss: bool, **gpt_arguments: Any) -> None:
        super().__init__(**gpt_arguments)
        self.fused_loss = fused_loss
        # Megatron's loader tries the aliases that any module declares here. Saving ignores them.
        self.submodules_config = SimpleNamespace(sharded_state_dict_keys_map=LOCAL_MOE_KEY_ALIASES)
        if fused_loss and self.post_process:
            # In place: a second layer would draw other initial weights than Megatron's.
            self.output_layer.__class__ = LossHead
            if self.share_embeddings_and_output_weights:
                # Or DDP drops the loss's gradient when the embedding fuses its own accumulation.
                self.shared_embedding_or_output_weight().zero_out_wgrad = True

    def _postprocess(self, **inputs: Any) -> Tensor:
        if self.fused_loss and inputs["labels"] is not None and not inputs["output_processor"]:
            inputs["output_processor"] = self._token_losses
        return super()._postprocess(**inputs)

    def _token_losses(
        self,
        hidden_states: Tensor,
        output_weight: Tensor | None,
        labels: Tensor,
        loss_mask: Tensor | None,
        **_: Any,
    ) -> Tensor:
        # Logits are linear in the hidden states, so muP's multiplier can be applied to those.
        hidden = self._scale_logits(hidden_states)
        return self.output_layer(hidden, output_weight, labels=labels, loss_mask=loss_mask)[0]
