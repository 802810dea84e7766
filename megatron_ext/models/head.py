"""The output layer, which can compute the loss without the logits."""

from typing import Any

from megatron.core import tensor_parallel
from torch import Tensor

from megatron_ext.kernels.loss import linear_cross_entropy


class LossHead(tensor_parallel.ColumnParallelLinear):
    """Megatron's output layer. Given labels, it returns the loss in place of the logits.

    The loss goes through the module because that is where DDP and FSDP wait for its weight.
    """

    def forward(
        self,
        hidden: Tensor,
        weight: Tensor | None = None,
        *args: Any,
        labels: Tensor | None = None,
        loss_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """With `labels`, returns each token's loss and whether it was predicted, shaped alike.

        `loss_mask` is not applied. Knowing it saves work in the backward pass.
        """
        if labels is None:
            return super().forward(hidden, weight, *args, **kwargs)
        group = self.tp_group
        if self.sequence_parallel:
            hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden, group=group)
        else:
            hidden = tensor_parallel.copy_to_tensor_model_parallel_region(hidden, group=group)
        # `hidden` has the sequence first, and the labels have the batch first.
        results = linear_cross_entropy(
            hidden.flatten(end_dim=1),
            self.weight if weight is None else weight,
            labels.T.flatten(),
            None if loss_mask is None else loss_mask.reshape(labels.shape).T.flatten(),
            group,
        )
        losses, correct = (result.view(hidden.shape[:2]).T.contiguous() for result in results)
        return losses, correct
