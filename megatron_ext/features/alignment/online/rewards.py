"""Where rewards come from: users' functions, our reward models, and Hugging Face classifiers."""

import asyncio
import importlib
import inspect
import itertools
import math
import numbers
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from megatron.training.argument_utils import tokenizer_config_from_args
from megatron.training.checkpointing import checkpoint_exists

from megatron_ext.chat.rows import read_row
from megatron_ext.checkpoints.finding import require_step, run_and_step
from megatron_ext.checkpoints.score_head import has_score_head
from megatron_ext.checkpoints.stored_args import read_stored_args, tokenizer_paths
from megatron_ext.data.tokenizers.registry import build_tokenizer
from megatron_ext.errors import RunFailure, UsageError
from megatron_ext.features.alignment.packing import Packed
from megatron_ext.features.alignment.rows import AnswerReader
from megatron_ext.features.alignment.scorer import scored_place
from megatron_ext.inference.frozen_model import load_frozen_model
from megatron_ext.job.start import Job
from megatron_ext.preprocess.options import ConversationOptions
from megatron_ext.registry import load_plugin


@dataclass(frozen=True)
class Answer:
    """What a reward may know of one rollout."""

    row: dict[str, Any]
    """As `PromptReader` keeps it."""
    place: str
    text: str
    tokens: list[int]


class Source(Protocol):
    name: str
    is_sharded: bool
    """Whether all ranks of a tensor-parallel group must call it."""

    def load(self, job: Job) -> None:
        """Once Megatron has its process groups. Making a source only checks it."""

    def __call__(self, answers: Sequence[Answer]) -> Sequence[Any]:
        """`None` is for an answer that this source does not apply to."""


def weighted_sum(answer: Answer, rewards: dict[str, Any], weights: Sequence[float]) -> float:
    """`rewards` has each source's, by its name."""
    for name, reward in rewards.items():
        if reward is not None and not (isinstance(reward, numbers.Real) and math.isfinite(reward)):
            raise RunFailure(
                f"{name} gave {reward!r} for {answer.place}, answered {answer.text!r}."
            )
    pairs = [pair for pair in zip(weights, rewards.values(), strict=True) if pair[1] is not None]
    if not pairs:
        raise RunFailure(f"every reward is None for {answer.place}, answered {answer.text!r}.")
    return sum(weight * float(reward) for weight, reward in pairs)


def find_function(flag: str, name: str) -> Callable[..., Any]:
    """`name` is FILE.py:NAME, or MODULE:NAME."""
    place, colon, attribute = name.rpartition(":")
    if not (place and colon and attribute.isidentifier()):
        raise UsageError(f"{flag} {name}: give FILE.py:NAME.")
    try:
        found = load_plugin(place)
    except UsageError as error:
        raise UsageError(*(each.replace("--plugin", flag) for each in error.problems)) from error
    module = importlib.import_module(Path(found).stem if found.endswith(".py") else found)
    function = getattr(module, attribute, None)
    if not callable(function):
        raise UsageError(f"{flag} {name}: {place} has no function {attribute}.")
    return function


class Function:
    is_sharded = False

    def __init__(self, name: str) -> None:
        self.name = name
        self.function = find_function("--reward-function", name)
        self.columns: set[str] = set()

    def load(self, job: Job) -> None:
        """It was imported when it was checked."""

    def __call__(self, answers: Sequence[Answer]) -> Sequence[Any]:
        columns = self.columns.union(*(answer.row["columns"] for answer in answers))
        try:
            rewards = self._call(answers, columns)
        except Exception as error:
            traceback.print_exc()
            culprit = next((each for each in answers if self._fails(each, columns)), None)
            where = culprit.place if culprit else f"the batch that begins with {answers[0].place}"
            raise RunFailure(f"{self.name} failed on {where}: {error!r}") from error
        if hasattr(rewards, "tolist"):
            rewards = rewards.tolist()
        if not isinstance(rewards, list | tuple) or len(rewards) != len(answers):
            raise RunFailure(
                f"{self.name} must give a list of {len(answers)} rewards, one for each completion. "
                f"It gave {str(rewards)[:80]}."
            )
        return [each.item() if hasattr(each, "item") else each for each in rewards]

    def expect(self, columns: set[str]) -> Iterator[str]:
        """It will always be given these. Yields what is then wrong with its parameters."""
        self.columns = columns
        given = ["prompts", "completions", "completion_ids", *sorted(columns)]
        for each in inspect.signature(self.function).parameters.values():
            is_named = each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if is_named and each.default is each.empty and each.name not in given:
                yield (
                    f"--reward-function {self.name} needs {each.name!r}. It gets a list for each "
                    f"of {', '.join(given)}."
                )

    def _fails(self, answer: Answer, columns: set[str]) -> bool:
        try:
            self._call([answer], columns)
        except Exception:
            return True
        return False

    def _call(self, answers: Sequence[Answer], columns: set[str]) -> Any:
        given = {key: [each.row["columns"].get(key) for each in answers] for key in columns}
        given["prompts"] = [_as_given(each)[0] for each in answers]
        given["completions"] = [_as_given(each)[1] for each in answers]
        given["completion_ids"] = [list(each.tokens) for each in answers]
        takes = inspect.signature(self.function).parameters
        if not any(each.kind == each.VAR_KEYWORD for each in takes.values()):
            given = {key: value for key, value in given.items() if key in takes}
        result = self.function(**given)
        return asyncio.run(result) if inspect.iscoroutine(result) else result


def _as_given(answer: Answer) -> tuple[Any, Any]:
    """A prompt and its completion: texts if the row had a text, and messages if it had those."""
    prompt = answer.row["asked"]["prompt"]
    if isinstance(prompt, str):
        return prompt, answer.text
    return answer.row["messages"], [{"role": "assistant", "content": answer.text}]


def is_checkpoint(path: str) -> bool:
    return checkpoint_exists(run_and_step(path, None)[0])


def stored_reward_model(args: Namespace, flag: str, path: str) -> Any:
    """The arguments in a checkpoint, which must be a reward model's."""
    require_step(path, None, [], flag)
    _, stored = read_stored_args(
        Namespace(**vars(args) | {"load": path, "ckpt_step": None}), "load"
    )
    if not has_score_head(stored):
        raise UsageError(f"{flag} {path} holds no reward model. --task reward trains one.")
    return stored


class OwnModel:
    """A checkpoint of `--task reward`. It reads a text as it did in its training."""

    is_sharded = True

    def __init__(self, path: str, args: Namespace) -> None:
        self.name = path
        self.size = args.micro_batch_size
        stored = stored_reward_model(args, "--reward-model", path)
        vars(stored).update(tokenizer_paths(stored, run_and_step(path, None)[0]))
        stored.trust_remote_code = args.trust_remote_code  # A checkpoint cannot opt in.
        tokenizer = build_tokenizer(tokenizer_config_from_args(stored), stored.eod_token)
        is_plain = getattr(stored, "plain_text", args.plain_text)  # An import does not say.
        options = ConversationOptions(stored.chat_template)
        self.reader = AnswerReader(
            tokenizer, options, args.data_cache_path, is_plain, is_scored=True
        )
        self.pad_token = stored.score_head["pad_token"]
        self.positions = stored.max_position_embeddings

    def load(self, job: Job) -> None:
        (self.model,) = load_frozen_model(job, self.name, f"--seq-length={min(32, self.positions)}")

    @torch.no_grad()
    def __call__(self, answers: Sequence[Answer]) -> Sequence[Any]:
        scores = []
        for batch in itertools.batched(answers, self.size):
            chats = [read_row(each.row["asked"] | {"completion": each.text}) for each in batch]
            examples = [self.reader.encode_answer(chat, set()) for chat in chats]
            texts = [example.tokens[-self.positions :] for example in examples]
            places = [scored_place(text, self.pad_token) for text in texts]
            scores.append(Packed(texts, places).scores(self.model))
        return torch.cat(scores).tolist()


def by_length(completion_ids: list[list[int]]) -> list[float]:
    """A rehearsal's reward, in place of a model that is too large for it."""
    return [len(set(tokens)) + tokens[0] % 2 for tokens in completion_ids]
