"""A classifier: texts in a template, and the likelihood of each class's word after them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.features.ptuning.rows import Classes

TEXT = "{text}"


def template_text(words: Sequence[str], pseudo_token: str) -> str:
    """`--template`, in its written form."""
    text = " ".join(words)
    if not pseudo_token or pseudo_token in TEXT:
        raise UsageError(f"--pseudo-token {pseudo_token!r} cannot mark a virtual token.")
    counts = text.replace(",", " ").split()
    if len(counts) == 3 and all(count.isdecimal() and len(count) < 5 for count in counts):
        before, between, after = map(int, counts)
        if after:
            raise UsageError(f"--template {text}: a GPT cannot see tokens after the label. Use 0.")
        return pseudo_token * before + TEXT + pseudo_token * between
    if text.count(TEXT) != 1:
        raise UsageError(f"--template {text}: give three numbers, or a text with one {TEXT}.")
    return text


class Classifier:
    def __init__(self, settings: dict[str, Any], tokenizer: Tokenizer, max_length: int) -> None:
        """`settings` is a checkpoint's `prompt_tuning`."""
        if not tokenizer.reads_text:
            raise UsageError(f"a classifier needs a tokenizer of text, not a {tokenizer.kind}.")
        self.tokenizer, self.classes = tokenizer, Classes(settings["classes"])
        self.frame, virtual = list(tokenizer.tokenize("")), itertools.count(-1, -1)

        def encode(side: str) -> list[int]:
            first, *others = side.split(settings["pseudo_token"])
            return self._words(first) + [
                t for o in others for t in (next(virtual), *self._words(o))
            ]

        self.before, self.after = map(encode, settings["template"].split(TEXT))
        self.before = ([] if tokenizer.appends_eod() else self.frame) + self.before
        self.labels = [tuple(self._words(f" {word}")) for word in self.classes.words]
        if any(a == b[: len(a)] for a, b in itertools.permutations(self.labels, 2)):
            raise UsageError(
                "--classes: the tokens of one word begin another, which could never win."
            )
        # All but a word's last token are input too. Words that start alike share a pass.
        stems = {label[:-1] for label in self.labels}
        self.stems = sorted(s for s in stems if not any(s == o[: len(s)] != o for o in stems))
        self.room = max_length - len(self.before + self.after) - max(map(len, self.stems))
        if self.room < 1:
            raise UsageError(f"the template leaves no room for a text in {max_length} tokens.")

    def _words(self, text: str) -> list[int]:
        return self.tokenizer.tokenize_bare(text)

    def encode(self, texts: Sequence[str], notices: list[str]) -> list[list[int]]:
        encoded = [self._words(f" {text}") for text in texts]
        if cut := sum(len(tokens) > self.room for tokens in encoded):
            notices.append(f"{cut:,} of {len(texts):,} texts are cut to {self.room} tokens.")
        return [self.before + tokens[: self.room] + self.after for tokens in encoded]

    def scores(self, model: Any, encoded: Sequence[list[int]]) -> Tensor:
        """`[texts, classes]` log-likelihoods. The texts form one row, so nothing is padded."""
        sequences = [[*tokens, *stem] for tokens in encoded for stem in self.stems]
        ends = list(itertools.accumulate(map(len, sequences)))
        places, words, cells = list[int](), list[int](), list[int]()
        for cell, (text, label) in enumerate(itertools.product(range(len(encoded)), self.labels)):
            stem = next(n for n, s in enumerate(self.stems) if s[: len(label) - 1] == label[:-1])
            last = ends[text * len(self.stems) + stem] - len(self.stems[stem]) - 1
            places += range(last, last + len(label))
            words += label
            cells += [cell] * len(label)

        device = next(model.parameters()).device
        ids = torch.tensor([list(itertools.chain(*sequences))], device=device)
        positions = torch.cat([torch.arange(len(each)) for each in sequences])[None]
        documents = torch.nn.functional.pad((positions == 0).cumsum(dim=1), (0, 1))
        read, rows = torch.tensor(places, device=device).unique(return_inverse=True)
        logits = model(ids, positions.to(device), documents, read)[:, : self.tokenizer.vocab_size]
        likelihoods = logits.log_softmax(dim=1)[rows, words]
        totals = likelihoods.new_zeros(len(encoded) * len(self.labels))
        totals = totals.index_add(0, torch.tensor(cells, device=device), likelihoods)
        return totals.view(len(encoded), -1)
