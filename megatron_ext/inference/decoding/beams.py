"""Beam search: transformers' own, driving a Megatron model.

An adapter makes the model look like one of transformers', so each decoding option means exactly
what it means there.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from megatron_ext.inference.decoding.beam_steps import BeamSteps
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.decoding.requests import Hypothesis, StopCheck
from megatron_ext.inference.decoding.sampling import penalize_counts
from megatron_ext.inference.options import DecodingOptions


class _GenerationAdapter(PreTrainedModel, GenerationMixin):
    """A Megatron model as transformers' `generate` expects one, without its cache API.

    Padding is one more id, which is never chosen. A real token in its place would draw the
    repetition penalty, and a prompt's result would depend on its batch.
    """

    def __init__(self, steps: BeamSteps) -> None:
        super().__init__(PreTrainedConfig(vocab_size=steps.pad + 1))
        self.steps = steps

    @property
    def device(self) -> torch.device:
        return self.steps.ensemble.main.device

    def prepare_inputs_for_generation(self, input_ids: Tensor, **_: Any) -> dict[str, Any]:
        return {"input_ids": input_ids}

    def forward(self, input_ids: Tensor, **_: Any) -> CausalLMOutput:
        logits = self.steps.logits(input_ids)[:, None]
        return CausalLMOutput(logits=F.pad(logits, (0, 1), value=-torch.inf))


def search(
    ensemble: Ensemble,
    prompts: Sequence[list[int]],
    options: DecodingOptions,
    end_tokens: list[int],
    stops: StopCheck | None,
) -> list[list[Hypothesis]]:
    """The `n_best` continuations of each prompt."""
    width = max(map(len, prompts))
    steps = BeamSteps(ensemble, width + options.max_new_tokens, options.num_beams)
    pad = steps.pad
    device = ensemble.main.device
    left_padded = [[pad] * (width - len(prompt)) + prompt for prompt in prompts]

    def new_tokens(sequences: Tensor) -> list[list[int]]:
        return [[token for token in row if token != pad] for row in sequences[:, width:].tolist()]

    def has_stopped(sequences: Tensor, *_: Any, **__: Any) -> Tensor:
        assert stops is not None
        return torch.tensor([stops(row) for row in new_tokens(sequences)], device=device)

    def penalized(sequences: Tensor, scores: Tensor) -> Tensor:
        penalize_counts(scores, new_tokens(sequences), options)
        return scores

    counts_matter = options.frequency_penalty or options.presence_penalty
    result = _GenerationAdapter(steps).generate(
        torch.tensor(left_padded, device=device),
        generation_config=_generation_config(options, end_tokens, pad),
        logits_processor=[penalized] if counts_matter else None,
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
