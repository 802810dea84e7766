"""Greedy decoding in which the MTP depths draft tokens, and one forward pass checks them all.

A draft is kept only where the main model would have chosen it too, so the text is that of plain
greedy decoding, in fewer passes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from megatron_ext.inference.decoding.cache import Cache, Stepper
from megatron_ext.inference.decoding.requests import StopCheck
from megatron_ext.inference.model import LanguageModel


@dataclass
class Tally:
    """How many tokens were drafted, and how many of those the main model agreed with."""

    drafted: int = 0
    accepted: int = 0


class _Drafter:
    """At position i, depth k reads the level below at i and token i + k, and guesses the next."""

    def __init__(self, model: LanguageModel, stepper: Stepper, capacity: int) -> None:
        self.model = model
        self.stepper = stepper
        config = model.gpt.config
        weight = model.gpt.embedding.word_embeddings.weight
        self.caches = [Cache(capacity) for _ in range(config.mtp_num_layers)]
        self.states = weight.new_empty(len(self.caches) + 1, capacity, 1, config.hidden_size)
        """Each level's hidden states. The main model's come first."""

    def draft(self, tokens: list[int], most: int) -> list[int]:
        """Up to `most` guesses. The main model has run on all of `tokens` but the last."""
        gpt = self.model.gpt
        known = list(tokens)
        end = len(tokens) - 1
        for index, cache in enumerate(self.caches[:most]):
            start = cache.length
            self.states[index + 1, start:end] = self._run(index, cache, known[start + index + 1 :])
            head = gpt.mtp_heads[index] if hasattr(gpt, "mtp_heads") else None
            last = self.states[index + 1, end - 1 : end]
            known += best_tokens(self.model, self.stepper, last, head)
            cache.length = max(0, end - index)  # The rest was computed from drafts.
        return known[len(tokens) :]

    def _run(self, index: int, cache: Cache, tokens: list[int]) -> Tensor:
        gpt = self.model.gpt
        start = cache.length
        depth = gpt.mtp.layers[index % len(gpt.mtp.layers)]  # One layer can serve every depth.
        with self.stepper.continuing(cache, len(tokens)):
            rotary = getattr(gpt, "rotary_pos_emb", None)
            return depth.forward_single_position(
                self.states[index, start : start + len(tokens)],
                torch.tensor([tokens], device=self.model.device),
                position_ids=None,
                embedding=getattr(depth, "embedding", gpt.embedding),
                rotary_pos_emb=rotary and rotary(len(tokens)),
            )


def best_tokens(
    model: LanguageModel, stepper: Stepper, hidden: Tensor, head: torch.nn.Module | None
) -> list[int]:
    return model.next_token_logits(hidden, stepper.linear, head)[:, 0].argmax(dim=1).tolist()


def speculate(
    model: LanguageModel,
    stepper: Stepper,
    prompt: list[int],
    most: int,
    end_tokens: list[int],
    stops: StopCheck | None,
    tally: Tally,
) -> list[int]:
    """Up to `most` new tokens: those that greedy decoding gives."""
    cache = Cache(len(prompt) + most)
    drafter = _Drafter(model, stepper, cache.capacity)
    new: list[int] = []
    drafts: list[int] = []
    while True:
        start = cache.length
        inputs = (prompt + new)[start:] + drafts
        with stepper.continuing(cache, len(inputs)):
            hidden = model.hidden(torch.tensor([inputs]))  # MTP models have no learned positions.
        drafter.states[0, start : cache.length] = hidden
        chosen = best_tokens(model, stepper, hidden[-1 - len(drafts) :], None)
        agreed = 0
        while agreed < len(drafts) and drafts[agreed] == chosen[agreed]:
            agreed += 1
        tally.drafted += len(drafts)
        tally.accepted += agreed
        cache.length -= len(drafts) - agreed  # Forget the rejected drafts.
        for token in chosen[: agreed + 1]:
            new.append(token)
            if len(new) == most or token in end_tokens or (stops and stops(new)):
                return new
        drafts = drafter.draft(prompt + new, most - len(new) - 1)
