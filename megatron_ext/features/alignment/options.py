"""The flags of the tasks that learn from pairs, and the one that all four tasks share."""

from dataclasses import dataclass
from typing import Literal

from megatron_ext.arguments.options import Options, option


@dataclass
class TextOptions(Options):
    """How a row's texts become tokens."""

    plain_text: bool = False
    """Join a prompt and its answer as they are, even if the tokenizer has a chat template. It
    does not concern rows that have messages."""


@dataclass
class RewardModelOptions(Options):
    """The loss of a reward model."""

    center_rewards_weight: float = option(0.0, at_least=0)
    """Adds this times the square of a pair's summed scores, which keeps scores near 0."""


@dataclass
class DPOOptions(Options):
    """Direct preference optimization."""

    dpo_beta: float = option(0.1, above=0)
    """The higher it is, the closer the model stays to where it began."""

    dpo_loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """ipo aims at a fixed gap between the answers' mean log-ratios, instead of an endless one."""

    dpo_sft_weight: float = option(0.0, at_least=0)
    """Adds this times the loss of SFT on the chosen answers."""
