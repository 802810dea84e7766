"""The next token of rows of any lengths. Each option means what it does in transformers."""

from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_ext.compat import devices
from megatron_ext.inference.decoding.requests import Row
from megatron_ext.inference.options import SamplingOptions

_BLOCK = 128


class Text(Protocol):
    @property
    def prompt(self) -> list[int]: ...

    @property
    def tokens(self) -> list[int]: ...


def penalize(
    logits: Tensor, rows: Sequence[Text], options: SamplingOptions, end_tokens: list[int]
) -> None:
    """`logits` is `[rows, vocabulary]`."""
    if options.repetition_penalty != 1:
        seen = _places(logits, [list({*row.prompt, *row.tokens}) for row in rows])
        scores = logits[seen]
        penalty = options.repetition_penalty
        logits[seen] = torch.where(scores < 0, scores * penalty, scores / penalty)
    penalize_counts(logits, [row.tokens for row in rows], options)
    banned = [_banned(row, options, end_tokens) for row in rows]
    if any(banned):
        logits[_places(logits, banned)] = logits.new_full((), -torch.inf)


def penalize_counts(logits: Tensor, new_tokens: list[list[int]], options: SamplingOptions) -> None:
    """OpenAI's two penalties, which leave the prompt out."""
    if not (options.frequency_penalty or options.presence_penalty):
        return
    counters = [Counter(tokens) for tokens in new_tokens]
    counts = torch.tensor([count for each in counters for count in each.values()])
    penalties = options.frequency_penalty * counts + options.presence_penalty
    seen = _places(logits, [list(each) for each in counters])
    logits[seen] -= devices.send(penalties, logits.device)


def choose(
    logits: Tensor, rows: Sequence[Row], options: SamplingOptions, end_tokens: list[int]
) -> list[int]:
    """`logits` is `[rows, vocabulary]`, and is overwritten."""
    penalize(logits, rows, options, end_tokens)
    if options.samples:
        race = _race_in_blocks if options.races_in_blocks else _race
        return race(_probabilities(logits, options), rows).tolist()
    return logits.max(dim=1).indices.tolist()


def _places(logits: Tensor, tokens: list[list[int]]) -> tuple[Tensor, Tensor]:
    """The index into `logits` of some tokens of each row."""
    width = logits.shape[1]
    pairs = [(row, token) for row, own in enumerate(tokens) for token in own if token < width]
    index = devices.send(torch.tensor(pairs, dtype=torch.long).view(-1, 2), logits.device)
    return index[:, 0], index[:, 1]


def _banned(row: Text, options: SamplingOptions, end_tokens: list[int]) -> list[int]:
    banned = list(end_tokens) if len(row.tokens) < options.min_new_tokens else []
    if options.no_repeat_ngram_size:
        text = row.prompt + row.tokens
        lead = options.no_repeat_ngram_size - 1
        tail = text[len(text) - lead :]
        banned += [text[end] for end in range(lead, len(text)) if text[end - lead : end] == tail]
    return banned


def _probabilities(logits: Tensor, options: SamplingOptions) -> Tensor:
    logits /= options.temperature or 1.0
    if options.top_k and options.top_k < logits.shape[1]:
        lowest = logits.topk(options.top_k).values[:, -1:]
        logits.masked_fill_(logits < lowest, -torch.inf)
    probabilities = logits.softmax(dim=1)
    if options.top_p and options.top_p < 1:
        lowest = _lowest_in_nucleus(probabilities, options.top_p)
        probabilities.masked_fill_(probabilities < lowest, 0)
    return probabilities


def _race(probabilities: Tensor, rows: Sequence[Row]) -> Tensor:
    """The largest of the probabilities over exponential noise, as in `torch.multinomial`.

    One draw from the cumulative sum would be cheaper, but rounding moves that sum by more than a
    rare token's share. The batch would then change the sample.
    """
    noise = torch.empty_like(probabilities)
    for row, own in zip(rows, noise, strict=True):
        own.exponential_(generator=row.random)
    return probabilities.div_(noise.clamp_(min=torch.finfo(noise.dtype).tiny)).argmax(dim=1)


def _race_in_blocks(probabilities: Tensor, rows: Sequence[Row]) -> Tensor:
    """Blocks of tokens race, and then the winner's tokens, which takes far fewer random numbers."""
    padded = F.pad(probabilities, (0, -probabilities.shape[1] % _BLOCK))
    blocks = padded.unflatten(1, (-1, _BLOCK))
    block = _race(blocks.sum(dim=2), rows)
    return block * _BLOCK + _race(blocks[torch.arange(len(rows), device=block.device), block], rows)


def _lowest_in_nucleus(probabilities: Tensor, mass: float) -> Tensor:
    count = probabilities.shape[1]
    if not devices.is_cuda(probabilities.device):
        # A CPU sorts slowly. The tokens below this bound do not add up to what is left out.
        is_candidate = probabilities >= (1 - mass) / count
        count = max(1, int(is_candidate.sum(dim=1).max()))
    likeliest = probabilities.topk(count).values
    # A GPU's cumulative sum of floats varies from run to run, and ranks must agree.
    unit = 2**40
    totals = (likeliest * unit).long().cumsum(dim=1)
    last = (totals < int(mass * unit)).sum(dim=1, keepdim=True)
    return likeliest.gather(1, last.clamp(max=count - 1))
