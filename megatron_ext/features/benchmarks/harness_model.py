"""Our model as lm-evaluation-harness sees one. It tokenizes and cuts as its `hf` model does."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from lm_eval.api.model import LM, TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from megatron.core import parallel_state

from megatron_ext.chat.template import ChatTemplate, Messages, start_token
from megatron_ext.errors import UsageError
from megatron_ext.files.records import InvalidRecord
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.generation import Generator, seeds_from
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.inference.scoring import Pair, score_continuations
from megatron_ext.progress import progress_bar

_PLACE = "a text of --tasks"
# These keys of a task's generation_kwargs have the same names and meanings here.
_DECODING = "num_beams length_penalty repetition_penalty no_repeat_ngram_size min_new_tokens"
_SAMPLING = "temperature top_k top_p"


class HarnessModel(TemplateLM):
    """To the harness it is one process. Replicas share the work without its knowledge."""

    tokenizer_name = ""  # It would name a cache, which is not used.

    def __init__(self, model: LanguageModel, batch_size: int, is_chat: bool) -> None:
        super().__init__()
        self.model = model
        self.batch_size = batch_size
        self.cut = 0
        """How many texts were too long."""
        self.appends_eod = model.tokenizer.appends_eod()
        self.start = start_token(model.tokenizer)
        self.start_text = self._decode([self.prefix_token_id], skips_special=False)
        if is_chat:
            self.template = ChatTemplate(model.tokenizer, model.chat_template)
            model.turn_ends = [*model.turn_ends, *self.template.stop_tokens()]

    @property
    def eot_token_id(self) -> int | None:
        return self.model.tokenizer.eod

    @property
    def prefix_token_id(self) -> int:
        if self.start is None:
            raise UsageError("--tasks needs a token that starts or ends a text. Give --eod-token.")
        return self.start

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is False or string.startswith(self.start_text):
            return self.model.encode_bare(string, _PLACE)
        tokens = self.model.encode(string, _PLACE)
        return tokens[:-1] if self.appends_eod else tokens

    def apply_chat_template(self, messages: Messages, add_generation_prompt: bool = True) -> str:
        switches = {"continue_final_message": not add_generation_prompt}
        try:
            return self.template.apply(messages, add_generation_prompt, switches=switches)
        except InvalidRecord as error:
            raise UsageError(f"{_PLACE}: {error}") from error

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        return self._shared(self._score, [self._fitted(*request) for request in requests])

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        by_text = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._shared(self._score, list(itertools.chain.from_iterable(by_text))))
        return [sum(score for score, _ in itertools.islice(scores, len(own))) for own in by_text]

    def generate_until(self, requests: list[Any]) -> list[str]:
        texts = []
        numbered = zip(requests, seeds_from(DecodingOptions.seed), strict=False)
        for settings, alike in itertools.groupby(numbered, lambda pair: pair[0].args[1]):
            options = decoding_options(settings)
            prompts = [(self._prompt(each.args[0], options), seed) for each, seed in alike]
            texts += self._shared(functools.partial(self._generate, options), prompts)
        return texts

    def _fitted(self, texts: tuple[str, str], context: list[int], continuation: list[int]) -> Pair:
        room = self.model.max_length + 1 - len(continuation)
        if not continuation or room < 1:
            raise UsageError(
                f"--tasks: the answer {texts[1][:60]!r} has {len(continuation)} tokens, and must "
                f"have from 1 to {self.model.max_length}."
            )
        return self._end_of(context, room), continuation

    def _prompt(self, text: str, options: DecodingOptions) -> list[int]:
        room = self.model.max_length - options.max_new_tokens
        if room < 1:
            raise UsageError(
                f"--tasks: {options.max_new_tokens} new tokens leave no room for a prompt within "
                f"{self.model.describe_limit()}"
            )
        return self._end_of(self.tok_encode(text), room)

    def _end_of(self, context: list[int], room: int) -> list[int]:
        self.cut += len(context) > room
        return context[-room:] or [self.prefix_token_id]

    def _windows(self, text: str) -> list[Pair]:
        tokens = self.tok_encode(text)
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.model.max_length, 1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        with progress_bar("texts", len(pairs)) as advance:
            found = score_continuations(Ensemble(self.model), pairs, self.batch_size, advance)
        return [
            (sum(each.log_probability for each in scores), all(each.is_greedy for each in scores))
            for scores in found
        ]

    def _generate(self, options: DecodingOptions, seeded: list[tuple[list[int], int]]) -> list[str]:
        generator = Generator(self.model, options)
        generator.seeds = (seed for _, seed in seeded)  # The same in any layout.
        texts = []
        with progress_bar("answers", len(seeded)) as advance:
            for (found,) in generator.stream([prompt for prompt, _ in seeded], self.batch_size):
                tokens = found.tokens[:-1] if found.finish_reason == "end" else found.tokens
                texts.append(postprocess_generated_text(self._decode(tokens), options.stop, None))
                advance(1)
        return texts

    def _decode(self, tokens: list[int], skips_special: bool = True) -> str:
        return self.model.tokenizer.detokenize(tokens, skip_special_tokens=skips_special)

    def _shared(self, work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        """Each replica does a run of the items, unless they hold each other's experts."""
        config = self.model.gpt.config
        holds_all_experts = config.expert_model_parallel_size == 1 and (
            config.expert_tensor_parallel_size == config.tensor_model_parallel_size
        )
        group = parallel_state.get_data_parallel_group()
        if group.size() == 1 or (config.num_moe_experts and not holds_all_experts):
            return work(items)
        ends = [len(items) * rank // group.size() for rank in range(group.size() + 1)]
        shares: list[Any] = [None] * group.size()
        own = items[ends[group.rank()] : ends[group.rank() + 1]]
        dist.all_gather_object(shares, work(own), group)
        return list(itertools.chain.from_iterable(shares))


class IdleModel(HarnessModel):
    """It tokenizes each text and holds it against the model's limits, but computes nothing."""

    def _score(self, pairs: list[Pair]) -> list[tuple[float, bool]]:
        return [(-1.0, False) for _ in pairs]

    def _generate(self, options: DecodingOptions, seeded: list[tuple[list[int], int]]) -> list[str]:
        return ["A" for _ in seeded]

    def _shared(self, work: Callable[[list[Any]], list[Any]], items: list[Any]) -> list[Any]:
        return work(items)


class TrialModel(LM):
    """Its answers mean nothing. With them, a task shows that it runs, and which scores it has."""

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return [(-1.0, False) for _ in requests]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return [-1.0 for _ in requests]

    def generate_until(self, requests: list[Any]) -> list[str]:
        for request in requests:
            decoding_options(request.args[1])
        return ["A" for _ in requests]


def decoding_options(generation_kwargs: dict[str, Any]) -> DecodingOptions:
    settings = dict(normalize_gen_kwargs(generation_kwargs))
    options = DecodingOptions(
        max_new_tokens=settings.pop("max_gen_toks"),
        stop=[each for each in settings.pop("until") if each],
    )
    sampling = {key: settings.pop(key) for key in _SAMPLING.split() if key in settings}
    if settings.pop("do_sample"):
        vars(options).update({"temperature": 1.0} | sampling)
    if unknown := settings.keys() - set(_DECODING.split()):
        raise UsageError(f"--tasks: generation_kwargs has {min(unknown)}, which is not supported.")
    vars(options).update(settings)
    return options
