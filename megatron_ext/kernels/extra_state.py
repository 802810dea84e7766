"""The `_extra_state` in which Transformer Engine's modules keep their FP8 scales."""

from typing import Any

from torch import nn


class EmptyExtraState(nn.Module):
    """For a module whose counterpart has one: plain Megatron on TE insists on finding it."""

    def get_extra_state(self) -> None:
        return None

    def set_extra_state(self, state: Any) -> None:
        pass
