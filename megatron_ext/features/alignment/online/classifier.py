"""A Hugging Face sequence classifier as a reward. transformers runs it, with its own tokenizer."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from megatron_ext.compat import devices
from megatron_ext.convert import tokenizer_files
from megatron_ext.convert.hf_config import is_classifier, load_json
from megatron_ext.convert.hf_files import fetch
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.features.alignment.online.rewards import Answer
from megatron_ext.job.start import Job

_BATCH = 16
_SMALL_FILES = ["config.json", *tokenizer_files.FILES, "*.model"]


class Classifier:
    is_sharded = False

    def __init__(self, name: str, label: str | None) -> None:
        self.name = name
        folder = fetch(name, None, _SMALL_FILES)
        if not is_classifier(load_json(folder / "config.json")):
            raise UsageError(
                f"--reward-model {name} is no sequence classifier, so its scores would be random."
            )
        try:
            self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, trust_remote_code=False
            )
        except Exception as error:  # Each of its parts has errors of its own.
            raise UsageError(f"--reward-model {name}: transformers says: {error}") from error
        self.column = self._column_of(label)
        positions = getattr(self.config, "max_position_embeddings", None) or float("inf")
        self.room = int(min(self.tokenizer.model_max_length, positions))
        self.has_cut = False

    def _column_of(self, label: str | None) -> int:
        labels = {name.casefold(): int(place) for place, name in self.config.id2label.items()}
        if len(labels) == 1:
            return 0
        if label is None or label.casefold() not in labels:
            raise UsageError(
                f"--reward-model {self.name} has several labels. --reward-label names the one to "
                f"reward: {', '.join(self.config.id2label.values())}."
            )
        return labels[label.casefold()]

    def load(self, job: Job) -> None:
        args = job.command.args
        folder = fetch(self.name, None, [*_SMALL_FILES, "model*.safetensors*"])
        self.device = torch.empty(0, device=args.device).device
        try:
            with devices.seeded(torch.device("cpu"), 0):  # The run's own stream stays as it is.
                model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                    folder,
                    dtype=args.params_dtype,
                    use_safetensors=True,
                    trust_remote_code=False,
                    output_loading_info=True,
                )
        except (OSError, ValueError, RuntimeError) as error:
            raise UsageError(f"--reward-model {self.name}: transformers says: {error}") from error
        if lacking := report["missing_keys"]:
            raise UsageError(f"--reward-model {self.name} lacks weights, such as {min(lacking)}.")
        self.model = model.to(self.device).eval()

    @torch.no_grad()
    def __call__(self, answers: Sequence[Answer]) -> Sequence[Any]:
        pad = self.config.pad_token_id
        scores = []
        # Without a pad token, a decoder cannot tell where a shorter text ends.
        for batch in itertools.batched(answers, 1 if pad is None else _BATCH):
            texts = [torch.tensor(self._tokens(answer)) for answer in batch]
            ids = pad_sequence(texts, batch_first=True, padding_value=pad or 0)
            mask = pad_sequence([*map(torch.ones_like, texts)], batch_first=True)
            output = self.model(input_ids=ids.to(self.device), attention_mask=mask.to(self.device))
            scores.append(output.logits[:, self.column].float())
        return torch.cat(scores).tolist()

    def _tokens(self, answer: Answer) -> list[int]:
        """As TRL's reward trainer writes a text: by the template, or else with an end token."""
        tokenizer = self.tokenizer
        messages = answer.row["messages"]
        if messages and tokenizer.chat_template:
            chat = [*messages, {"role": "assistant", "content": answer.text}]
            text = tokenizer.apply_chat_template(chat, tokenize=False)
            return self._fitted(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        prompt = answer.row["asked"]["prompt"]
        if messages:
            prompt = "".join(f"{message['content']}\n" for message in messages)
        tokens = tokenizer.encode(prompt + answer.text, verbose=False)
        if tokenizer.eos_token_id is not None and tokens[-1:] != [tokenizer.eos_token_id]:
            tokens.append(tokenizer.eos_token_id)
        return self._fitted(tokens)

    def _fitted(self, tokens: list[int]) -> list[int]:
        if len(tokens) <= self.room:
            return tokens
        if not self.has_cut:
            print_notices([f"{self.name} reads {self.room} tokens. Longer texts lose their start."])
        self.has_cut = True
        return tokens[:1] + tokens[1 - self.room :]  # An encoder scores at its first token.
