"""What a task must tell the routers of a model with experts."""

from typing import Any

from megatron.core.models.gpt import GPTModel
from torch import Tensor


def padding_for_this_stage(gpt: Any, padding: Tensor) -> Tensor:
    """Under sequence parallelism, Megatron's GPT takes a rank's share only in its first stage."""
    if not isinstance(gpt, GPTModel) or gpt.pre_process or not gpt.config.sequence_parallel:
        return padding
    return padding.chunk(gpt.tp_group.size(), dim=1)[gpt.tp_group.rank()].contiguous()
