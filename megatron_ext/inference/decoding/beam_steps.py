"""The next token's logits for rows that advance in step, and grow from one another as beams do."""

import torch
from torch import Tensor

from megatron_ext.inference.decoding.cache import Cache, Stepper
from megatron_ext.inference.decoding.ensemble import Ensemble, Member


class BeamSteps:
    """It takes whole sequences, and keeps the caches itself. Each prompt has `beams` rows.

    Padding is one more id, on the left or after a row's end.
    """

    def __init__(self, ensemble: Ensemble, capacity: int, beams: int) -> None:
        self.ensemble = ensemble
        self.pad = ensemble.main.tokenizer.vocab_size
        self.members = [_Steps(member, capacity, beams, self.pad) for member in ensemble.members]

    def logits(self, sequences: Tensor) -> Tensor:
        """`[rows, vocabulary]`. Each row is one of the last call's, with one more token."""
        return self.ensemble.combine([each.logits(sequences) for each in self.members])


class _Steps:
    def __init__(self, member: Member, capacity: int, beams: int, pad: int) -> None:
        self.member = member
        self.cache = Cache(capacity)
        self.beams = beams
        self.pad = pad

    def logits(self, sequences: Tensor) -> Tensor:
        model, stepper = self.member.model, self.member.stepper
        if stepper:
            hidden = self._step(stepper, sequences)
        else:  # A row that has ended is filled with padding, which the embedding lacks.
            hidden = model.hidden(sequences.clamp(max=self.pad - 1))
        return model.next_token_logits(hidden[-1:], self.member.linear)[0]

    def _step(self, stepper: Stepper, sequences: Tensor) -> Tensor:
        """The hidden state of each beam's last token."""
        if self.cache.length == 0:  # A prompt's beams are still the same, so one is computed.
            prompts = sequences[:: self.beams]
            padding = (prompts == self.pad).sum(dim=1)
            self.cache.padding = padding if padding.any() else None
            hidden = self._extend(stepper, prompts)[-1:].repeat_interleave(self.beams, dim=1)
            self.cache = self.cache.repeated(self.beams)
        else:
            self.cache.reorder(self._parents(sequences))
            hidden = self._extend(stepper, sequences)
        self.previous = sequences.clone()
        return hidden

    def _extend(self, stepper: Stepper, sequences: Tensor) -> Tensor:
        """The hidden states of the tokens that the cache does not have yet."""
        cache = self.cache
        # Padding is masked, but it must still be an id that the embedding has.
        tokens = sequences.clamp(max=self.pad - 1)
        before, new = tokens.tensor_split([cache.length], dim=1)
        positions = torch.arange(cache.length, sequences.shape[1], device=sequences.device)[None]
        if cache.padding is not None:
            positions = (positions - cache.padding[:, None]).clamp(min=0)
        with stepper.continuing(cache, new.shape[1]):
            return self.member.model.hidden(new, positions.expand_as(new), before)

    def _parents(self, sequences: Tensor) -> Tensor:
        """For each beam, the row of the last step that it grew from."""
        now = sequences[:, :-1].unflatten(0, (-1, self.beams))
        before = self.previous.unflatten(0, (-1, self.beams))
        is_parent = (now[:, :, None] == before[:, None]).all(dim=3)
        within = is_parent.int().argmax(dim=2)
        firsts = torch.arange(0, len(sequences), self.beams, device=sequences.device)
        return (firsts[:, None] + within).flatten()
