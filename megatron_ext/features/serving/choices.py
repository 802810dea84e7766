"""One continuation of a request, from its tokens to OpenAI's JSON for it."""

from dataclasses import dataclass, field
from typing import Any, Self

from megatron_ext.features.serving.text import Answer, Decoder, FinishReason
from megatron_ext.features.serving.worker import Token
from megatron_ext.inference.decoding.requests import Request
from megatron_ext.inference.scoring import TokenScore

Json = dict[str, Any]


@dataclass(frozen=True)
class Entry:
    """A token in `logprobs`."""

    name: str
    offset: int
    log_probability: float | None
    """A prompt's first token has none."""
    top: list[tuple[str, float]]


@dataclass
class Part:
    """Some or all of a choice."""

    index: int
    text: str = ""
    entries: list[Entry] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def __iadd__(self, more: "Part") -> Self:
        self.text += more.text
        self.entries += more.entries
        self.finish_reason = more.finish_reason
        return self


@dataclass
class Choice:
    index: int
    request: Request
    answer: Answer
    echo: str | None = None
    """The prompt's text, if it is to come first."""
    only_echoes: bool = False
    """The engine still makes one token, which is dropped."""
    tokens: int = 0
    length: int = 0
    """Of the text so far."""

    def add(self, token: Token) -> Part:
        part = Part(self.index)
        if self.echo is not None and not self.tokens:
            part += self._echoed(self.echo, token.prompt_scores)
            self.length = len(self.echo)
        if self.only_echoes:
            part.finish_reason = "length"
            return part
        answer = self.answer
        if token.score:
            offset = self.length + len(answer.held)
            part.entries.append(_entry(answer.decoder, token.id, offset, token.score))
        text = answer.add(token.id, token.is_last)
        self.tokens += 1
        self.length += len(text)
        part += Part(self.index, text, [], answer.finish_reason)
        return part

    def _echoed(self, text: str, scores: list[TokenScore]) -> Part:
        part = Part(self.index, text)
        if self.request.scores_prompt:
            decoder = Decoder(self.answer.decoder.tokenizer, [], skips_special=False)
            offset = 0
            for token, score in zip(self.request.prompt, [None, *scores], strict=True):
                part.entries.append(_entry(decoder, token, offset, score))
                piece = decoder.add(token)
                offset += len(piece) if text.startswith(piece, offset) else 0  # A BOS is not in it.
        return part


def _entry(decoder: Decoder, token: int, offset: int, score: TokenScore | None) -> Entry:
    if score is None:
        return Entry(decoder.name_of(token), offset, None, [])
    top = [(decoder.name_of(other), value) for other, value in score.top]
    return Entry(decoder.name_of(token), offset, score.log_probability, top)


def as_completion(part: Part, is_chunk: bool) -> Json:
    def alternatives(entry: Entry) -> dict[str, float] | None:
        if entry.log_probability is None:
            return None
        found: dict[str, float] = {}
        for name, value in [*entry.top, (entry.name, entry.log_probability)]:
            found.setdefault(name, value)  # Of tokens that read alike, the likeliest.
        return found

    logprobs = {
        "tokens": [entry.name for entry in part.entries],
        "token_logprobs": [entry.log_probability for entry in part.entries],
        "top_logprobs": [alternatives(entry) for entry in part.entries],
        "text_offset": [entry.offset for entry in part.entries],
    }
    return _choice(part, logprobs) | {"text": part.text}


def as_message(part: Part, is_chunk: bool) -> Json:
    def token(name: str, value: float | None) -> Json:
        spelled = None if name.startswith("token_id:") else list(name.encode())
        return {"token": name, "logprob": value, "bytes": spelled}

    content = [
        token(entry.name, entry.log_probability)
        | {"top_logprobs": [token(*other) for other in entry.top]}
        for entry in part.entries
    ]
    choice = _choice(part, {"content": content})
    if is_chunk:
        return choice | {"delta": {"content": part.text}}
    return choice | {"message": {"role": "assistant", "content": part.text}}


def _choice(part: Part, logprobs: Json) -> Json:
    return {
        "index": part.index,
        "logprobs": logprobs if part.entries else None,
        "finish_reason": part.finish_reason,
    }
