"""`--predict-with-generate`: ROUGE on generated answers, at each validation."""

import statistics
from collections.abc import Iterator

from megatron.training.callbacks import Callback, CallbackContext

from megatron_ext.chat.conversations import Example
from megatron_ext.features.sft.rouge import rouge
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.job.start import Job
from megatron_ext.toolkit.scores import add_to_validation

_BATCH = 16


class AnswerScores(Callback):
    """Every rank answers the same rows, since the others may need its heads or experts."""

    def __init__(
        self, job: Job, examples: list[Example], max_new_tokens: int, stops: list[int]
    ) -> None:
        self.stops = stops
        self.job = job
        self.examples = examples
        self.decoding = DecodingOptions(max_new_tokens=max_new_tokens)

    def on_eval_end(self, context: CallbackContext) -> None:
        model = LanguageModel.in_job(self.job, context.model)
        model.turn_ends = self.stops
        scores = list(self._scores(Generator(model, self.decoding)))
        means = {name: statistics.fmean(each[name] for each in scores) for name in scores[0]}
        add_to_validation(context, f"generated answers to {len(scores)} rows", means)

    def _scores(self, generate: Generator) -> Iterator[dict[str, float]]:
        def text(tokens: list[int]) -> str:
            words = [token for token in tokens if token not in generate.ends]
            return generate.model.tokenizer.detokenize(words, skip_special_tokens=True)

        prompts, answers = zip(*(each.last_exchange() for each in self.examples), strict=True)
        for (found,), answer in zip(generate(prompts, _BATCH), answers, strict=True):
            yield rouge(text(found.tokens), text(answer))
