"""The models that choose each token together. Usually there is one."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.inference.decoding.cache import Stepper, stepping
from megatron_ext.inference.decoding.products import Linear, linear
from megatron_ext.inference.model import LanguageModel


@dataclass
class Member:
    model: LanguageModel
    stepper: Stepper | None = None
    """While it decodes with a cache."""

    @property
    def linear(self) -> Linear:
        return self.stepper.linear if self.stepper else linear


class Ensemble:
    """The mean of the `models`' probabilities, times those of `fused` to the power of `weight`."""

    def __init__(
        self, *models: LanguageModel, fused: LanguageModel | None = None, weight: float = 0.0
    ) -> None:
        self.main = models[0]
        """Its tokenizer is that of all."""
        self.models = [*models, fused] if fused else list(models)
        self.members = [Member(model) for model in self.models]
        self.averaged = len(models)
        self.weight = weight

    @property
    def takes_batches(self) -> bool:
        """Other models take no padding, and have no slots."""
        return all(model.has_cache and not model.retriever for model in self.models)

    def combine(self, logits: list[Tensor]) -> Tensor:
        """From each member's logits to the ensemble's."""
        if len(logits) == 1:
            return logits[0]
        tokens = self.main.tokenizer.vocab_size
        own = torch.stack([each[..., :tokens].log_softmax(dim=-1) for each in logits])
        mean = own[: self.averaged].logsumexp(dim=0) - math.log(self.averaged)
        return mean + self.weight * own[self.averaged :].sum(dim=0)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with ExitStack() as stack:
            for model in self.models:
                # A job's model goes on training afterwards.
                stack.callback(model.gpt.train, model.gpt.training)
                model.gpt.eval()
            yield

    @contextmanager
    def decoding(self) -> Iterator[None]:
        """Inside, the members that can have a cache take only the tokens that are new."""
        with self.evaluating(), ExitStack() as stack:
            for member in self.members:
                model = member.model
                if model.has_cache:
                    member.stepper = stack.enter_context(stepping(model.gpt, model.stand_ins))
                    stack.callback(setattr, member, "stepper", None)
            yield
