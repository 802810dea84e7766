"""`generate --score`: the log-probabilities of continuations that the user gives."""

from collections.abc import Iterator
from dataclasses import dataclass

from megatron_ext.chat.template import common_length
from megatron_ext.errors import UsageError
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.prompts import Prompt
from megatron_ext.inference.scoring import Pair, score_continuations


@dataclass(frozen=True)
class ScoredText:
    text: str
    tokens: list[int]
    log_probability: float
    token_log_probabilities: list[float]
    is_greedy: bool


def texts_to_score(prompt: Prompt, given: list[str]) -> list[str]:
    """A record's own, or else those of the flag."""
    texts = prompt.strings("continuation") or given
    if not texts:
        raise UsageError(f'{prompt.place} has no "continuation", and --score gives none.')
    return texts


def score_texts(
    ensemble: Ensemble,
    prompts: list[Prompt],
    contexts: list[list[int]],
    given: list[str],
    batch_size: int,
) -> Iterator[list[ScoredText]]:
    """For each prompt, its continuations in their order."""
    texts = [texts_to_score(prompt, given) for prompt in prompts]
    pairs = [
        _pair(ensemble.main, context, text, prompt.place)
        for prompt, context, own in zip(prompts, contexts, texts, strict=True)
        for text in own
    ]
    results = zip(pairs, score_continuations(ensemble, pairs, batch_size), strict=True)
    for own in texts:
        scored = []
        for text, ((_, tokens), scores) in zip(own, results, strict=False):
            each = [score.log_probability for score in scores]
            is_greedy = all(score.is_greedy for score in scores)
            scored.append(ScoredText(text, tokens, sum(each), each, is_greedy))
        yield scored


def _pair(model: LanguageModel, context: list[int], text: str, place: str) -> Pair:
    tokens = _tokens_after(model, context, text, place)
    if not tokens:
        raise UsageError(f"{place}: the continuation {text!r} has no tokens.")
    if len(context) + len(tokens) - 1 > model.max_length:
        raise UsageError(
            f"{place}: its {len(context)} tokens and a continuation of {len(tokens)} are above "
            f"{model.describe_limit()}"
        )
    return context, tokens


def _tokens_after(model: LanguageModel, context: list[int], text: str, place: str) -> list[int]:
    """Alone, a text would get a leading space from some tokenizers."""
    alone = model.encode_bare(text, place)
    if not model.tokenizer.reads_text:
        return alone
    before = model.tokenizer.detokenize(context[-8:], skip_special_tokens=False)
    lead = model.encode_bare(before, place)
    joined = model.encode_bare(before + text, place)
    # If a token spans the seam, the prompt's own tokens must still be those that are continued.
    return joined[len(lead) :] if common_length(lead, joined) == len(lead) else alone
