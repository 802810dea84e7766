"""Beam search: transformers' own, driving a Megatron model.

An adapter makes the model look like one of transformers', so each decoding option means exactly
what it means there.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from megatron_ext.inference.decoding.cache import Cache, Stepper
from megatron_ext.inference.decoding.products import linear
from megatron_ext.inference.decoding.requests import StopCheck
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions


@dataclass(frozen=True)
class Hypothesis:
    tokens: list[int]
    """The new ones, with the token that ended the text, if one did."""
    score: float | None = None


class _GenerationAdapter(PreTrainedModel, GenerationMixin):
    """A Megatron model as transformers' `generate` expects one.

    It takes whole sequences and keeps the cache itself, so it needs no cache API of transformers.
    Padding is one more id, which is never chosen. A real token in its place would draw the
    repetition penalty, and a prompt's result would depend on its batch.
    """

    def __init__(
        self, model: LanguageModel, stepper: Stepper | None, capacity: int, beams: int
    ) -> None:
        super().__init__(PreTrainedConfig(vocab_size=model.tokenizer.vocab_size + 1))
        self.language_model = model
        self.stepper = stepper
        self.beams = beams
        self.pad = model.tokenizer.vocab_size
        self.kv_cache = Cache(capacity)

    @property
    def device(self) -> torch.device:
        return self.language_model.device

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def forward(self, input_ids: Tensor, **_: Any) -> CausalLMOutput:
        model = self.language_model
        if self.stepper:
            hidden = self._step(self.stepper, input_ids)
        else:  # A row that has ended is filled with padding, which the embedding lacks.
            hidden = model.hidden(input_ids.clamp(max=self.pad - 1))
        multiply = self.stepper.linear if self.stepper else linear
        logits = model.next_token_logits(hidden[-1:], multiply).transpose(0, 1)
        return CausalLMOutput(logits=F.pad(logits, (0, 1), value=-torch.inf))

    def _step(self, stepper: Stepper, input_ids: Tensor) -> Tensor:
        """The hidden state of each beam's last token."""
        if self.kv_cache.length == 0:  # A prompt's beams are still the same, so one is computed.
            prompts = input_ids[:: self.beams]
            padding = (prompts == self.pad).sum(dim=1)
            self.kv_cache.padding = padding if padding.any() else None
            hidden = self._extend(stepper, prompts)[-1:].repeat_interleave(self.beams, dim=1)
            self.kv_cache = self.kv_cache.repeated(self.beams)
        else:
            self.kv_cache.reorder(self._parents(input_ids))
            hidden = self._extend(stepper, input_ids)
        self.previous = input_ids.clone()
        return hidden

    def _extend(self, stepper: Stepper, input_ids: Tensor) -> Tensor:
        """The hidden states of the tokens that the cache does not have yet."""
        cache = self.kv_cache
        # Padding is masked, but it must still be an id that the embedding has.
        tokens = input_ids.clamp(max=self.pad - 1)
        before, new = tokens.tensor_split([cache.length], dim=1)
        positions = torch.arange(cache.length, input_ids.shape[1], device=self.device)[None]
        if cache.padding is not None:
            positions = (positions - cache.padding[:, None]).clamp(min=0)
        with stepper.continuing(cache, new.shape[1]):
            return self.language_model.hidden(new, positions.expand_as(new), before)

    def _parents(self, sequences: Tensor) -> Tensor:
        """For each beam, the row of the last step that it grew from."""
        now = sequences[:, :-1].unflatten(0, (-1, self.beams))
        before = self.previous.unflatten(0, (-1, self.beams))
        is_parent = (now[:, :, None] == before[:, None]).all(dim=3)
        within = is_parent.int().argmax(dim=2)
        firsts = torch.arange(0, len(sequences), self.beams, device=self.device)
        return (firsts[:, None] + within).flatten()


def search(
    model: LanguageModel,
    stepper: Stepper | None,
    prompts: Sequence[list[int]],
    options: DecodingOptions,
    end_tokens: list[int],
    stops: StopCheck | None,
) -> list[list[Hypothesis]]:
    """The `n_best` continuations of each prompt."""
    width = max(map(len, prompts))
    adapter = _GenerationAdapter(model, stepper, width + options.max_new_tokens, options.num_beams)
    pad = adapter.pad
    left_padded = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]
    rows = torch.tensor(left_padded, device=model.device)

    def new_tokens(sequences: Tensor) -> list[list[int]]:
        return [[token for token in row if token != pad] for row in sequences[:, width:].tolist()]

    def has_stopped(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        assert stops is not None
        return torch.tensor([stops(row) for row in new_tokens(sequences)], device=model.device)

    result = adapter.generate(
        rows,
        generation_config=_generation_config(options, end_tokens, pad),
        stopping_criteria=[has_stopped] if stops else None,
    )
    scores = result.sequences_scores.tolist()
    found = [
        Hypothesis(tokens, score)
        for tokens, score in zip(new_tokens(result.sequences), scores, strict=True)
    ]
    return [found[first : first + options.n_best] for first in range(0, len(found), options.n_best)]


def _generation_config(options: DecodingOptions, ends: list[int], pad: int) -> GenerationConfig:
    settings: dict[str, Any] = {}
    if options.samples:
        settings["temperature"] = options.temperature or 1.0
        settings["top_p"] = options.top_p or 1.0
        settings["top_k"] = options.top_k or 0  # transformers' default would be 50.
    return GenerationConfig(
        max_new_tokens=options.max_new_tokens,
        min_new_tokens=options.min_new_tokens or None,
        do_sample=options.samples,
        num_beams=options.num_beams,
        length_penalty=options.length_penalty,
        output_scores=True,
        num_return_sequences=options.n_best,
        repetition_penalty=options.repetition_penalty,
        no_repeat_ngram_size=options.no_repeat_ngram_size,
        eos_token_id=ends or [pad],  # Without one, a finished row would not be padded.
        pad_token_id=pad,
        use_cache=False,
        return_dict_in_generate=True,
        **settings,
    )
