"""The fused loss in a hybrid model, through the public `output_processor` of its forward pass."""

from typing import Any

from torch import Tensor

from megatron_ext.models.head import LossHead


def fuse_the_loss(model: Any) -> None:
    if not model.post_process:
        return
    model.output_layer.__class__ = LossHead
    if model.share_embeddings_and_output_weights:
        # Or DDP drops the loss's gradient when the embedding fuses its own accumulation.
        model.shared_embedding_or_output_weight().zero_out_wgrad = True
    model.register_forward_pre_hook(_with_our_processor, with_kwargs=True)


def _with_our_processor(model: Any, inputs: Any, named: dict[str, Any]) -> Any:
    if named.get("labels") is None or named.get("output_processor"):
        return None
    return inputs, named | {"output_processor": _losses}


def _losses(**given: Any) -> Tensor:
    # Logits are linear in the hidden states, so muP's multiplier can be applied to those.
    hidden = given["scale_logits"](given["hidden_states"])
    targets = {"labels": given["labels"], "loss_mask": given["loss_mask"]}
    return given["output_layer"](hidden, given["output_weight"], **targets)[0]
