"""How far a text is from holding the phrases that it must hold."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

Spelling = tuple[int, ...]
Phrase = tuple[Spelling, ...]
"""Any one of its spellings will do."""


@dataclass(frozen=True)
class Progress:
    missing: tuple[Phrase, ...] = ()
    in_order: bool = False
    """Whether each phrase must begin after the one before it has ended."""
    tail: tuple[int, ...] = ()
    """The last tokens, as far as a phrase can have begun in them."""

    def after(self, token: int) -> "Progress":
        if not self.missing:
            return self
        met = [phrase for phrase, rest in self._ways_on if rest == (token,)]
        if met and self.in_order:
            return Progress(self.missing[1:], True)
        missing = tuple(phrase for phrase in self.missing if phrase not in met)
        longest = max(len(spelling) for phrase in self.missing for spelling in phrase)
        return Progress(missing, self.in_order, (*self.tail, token)[-longest:])

    @cached_property
    def distance(self) -> int:
        """So many more tokens are enough. It is 0 only once no phrase is missing."""
        saved = max((_length(phrase) - len(rest) for phrase, rest in self._ways_on), default=0)
        return sum(map(_length, self.missing)) - saved

    @property
    def wanted(self) -> set[int]:
        """The tokens that begin or continue a phrase. One of them lowers the distance."""
        return {rest[0] for _, rest in self._ways_on}

    @cached_property
    def _ways_on(self) -> list[tuple[Phrase, Spelling]]:
        """Each phrase that can be met next, with each run of tokens that would complete it."""
        phrases = self.missing[:1] if self.in_order else self.missing
        return [(phrase, rest) for phrase in phrases for rest in self._rests(phrase)]

    def _rests(self, phrase: Phrase) -> Iterator[Spelling]:
        for spelling in phrase:
            for begun in range(min(len(spelling), len(self.tail) + 1)):
                if self.tail[len(self.tail) - begun :] == spelling[:begun]:
                    yield spelling[begun:]


def _length(phrase: Phrase) -> int:
    return min(map(len, phrase))
