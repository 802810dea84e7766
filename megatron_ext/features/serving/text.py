"""From tokens to text, as they come."""

from dataclasses import dataclass
from typing import Literal

from megatron_ext.data.tokenizers.base import Tokenizer

_LEAD = 4  # Enough tokens for one character.
_BROKEN = "\ufffd"

FinishReason = Literal["stop", "length"]


class Decoder:
    """Each token's text. One that ends inside a character has none, and the next has it all."""

    def __init__(self, tokenizer: Tokenizer, before: list[int], skips_special: bool = True) -> None:
        self.tokenizer = tokenizer
        self.skips_special = skips_special
        # Decoded alone, a token would lose its leading space to some tokenizers.
        # And after a part of a character, some of them spoil all the bytes that follow.
        leads = (before[-count:] for count in range(_LEAD, 2 * _LEAD))
        whole = (lead for lead in leads if not self._decode(lead).startswith(_BROKEN))
        self.lead = next(whole, before[-_LEAD:])
        self.pending: list[int] = []

    def add(self, token: int) -> str:
        self.pending.append(token)
        text = self.rest()
        if text.endswith(_BROKEN):
            return ""
        self.lead = self.pending if text else self.lead
        self.pending = []
        return text

    def rest(self) -> str:
        return self._decode(self.lead + self.pending)[len(self._decode(self.lead)) :]

    def name_of(self, token: int) -> str:
        """What `token` would read as in the next place. A part of a character goes by its id."""
        before = self.tokenizer.detokenize(self.lead, skip_special_tokens=False)
        whole = self.tokenizer.detokenize([*self.lead, token], skip_special_tokens=False)
        text = whole[len(before) :]
        return text if text and _BROKEN not in text else f"token_id:{token}"

    def _decode(self, tokens: list[int]) -> str:
        return self.tokenizer.detokenize(tokens, skip_special_tokens=self.skips_special)


@dataclass
class Answer:
    """A continuation's text. What may be the start of a stop string is held back."""

    decoder: Decoder
    ends: list[int]
    stops: list[str]
    held: str = ""
    finish_reason: FinishReason | None = None

    def add(self, token: int, is_last: bool) -> str:
        """Returns the text that is now certain."""
        if token in self.ends:
            self.finish_reason = "stop"
        else:
            self.held += self.decoder.add(token)
            self.finish_reason = "length" if is_last else None
        if self.finish_reason:
            self.held += self.decoder.rest()
        if cuts := [self.held.index(stop) for stop in self.stops if stop in self.held]:
            self.finish_reason = "stop"
            return self.held[: min(cuts)]
        certain = len(self.held) if self.finish_reason else self._first_doubt()
        text, self.held = self.held[:certain], self.held[certain:]
        return text

    def _first_doubt(self) -> int:
        for place in range(len(self.held)):
            if any(stop.startswith(self.held[place:]) for stop in self.stops):
                return place
        return len(self.held)
