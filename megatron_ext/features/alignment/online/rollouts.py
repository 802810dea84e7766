"""An answer that the policy has sampled, and the interface of whatever samples it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from megatron_ext.chat.conversations import Example
from megatron_ext.compat import devices


@dataclass
class Rollout:
    prompt: list[int]
    answer: list[int]
    """With the token that ended it, if one did."""
    reward: float = 0.0
    per_token: dict[str, np.ndarray] = field(default_factory=dict)
    """A value for each token of the answer, under these names, as far as the method needs them:

    `old` and `reference` are log-probabilities, of the policy that sampled it and of the one that
    the run began with. `values` are the critic's then. `advantages` and `returns` are targets.
    """

    @property
    def example(self) -> Example:
        tokens = np.array(self.prompt + self.answer)
        return Example(tokens, np.arange(len(tokens)) >= len(self.prompt))

    def as_state(self) -> dict[str, Any]:
        arrays = {"prompt": self.prompt, "answer": self.answer, **self.per_token}
        return {"reward": self.reward, **{name: torch.tensor(x) for name, x in arrays.items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        prompt, answer, reward = (state.pop(name) for name in ("prompt", "answer", "reward"))
        per_token = {name: values.numpy() for name, values in state.items()}
        return cls(prompt.tolist(), answer.tolist(), reward, per_token)


def joined(rollouts: Sequence[Rollout], name: str, device: torch.device) -> Tensor:
    """One of the `per_token` values, for all of the rollouts' tokens."""
    values = np.concatenate([each.per_token[name] for each in rollouts])
    return devices.send(torch.from_numpy(values).float(), device)


class Sampler(Protocol):
    """`--rollout-sampler` names a function that makes one, from a `LanguageModel` and its
    `DecodingOptions`. It is made once, and the model's weights change between its calls.
    """

    def __call__(self, prompts: list[list[int]], seeds: list[list[int]]) -> list[list[list[int]]]:
        """For each prompt, one answer's tokens for each of its seeds.

        The ranks of a tensor-parallel group get the same arguments, and must answer alike.
        """
