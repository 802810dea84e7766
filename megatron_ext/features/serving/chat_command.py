"""Talk to a checkpoint. /clear starts again, Ctrl-C ends an answer, and Ctrl-D leaves."""

import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch.distributed as dist

from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.chat.template import ChatTemplate, Messages
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.features.serving.options import ChatOptions
from megatron_ext.features.serving.text import Answer, Decoder
from megatron_ext.features.serving.worker import Token, Worker, working
from megatron_ext.inference.decoding.requests import Request
from megatron_ext.inference.decoding_flags import sampling_problems
from megatron_ext.inference.generation import ends_of, seeds_from
from megatron_ext.inference.model import LanguageModel
from megatron_ext.inference.model_flags import add_model_flags, open_model
from megatron_ext.inference.options import SamplingOptions

_USUAL_ANSWER = 512
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # A terminal would obey these.


def main(argv: list[str]) -> None:
    parser = build_tool_parser("chat", __doc__, conversation=ChatOptions, decoding=SamplingOptions)
    remove_original_params(add_model_flags(parser), "transformer_impl")
    parser.set_defaults(max_new_tokens=_USUAL_ANSWER)
    command = read_tool_command(parser, argv)
    options = ChatOptions.from_args(command.args)
    sampling = SamplingOptions.from_args(command.args)
    command.problems += sampling_problems(command, sampling)

    with open_model(command, prefers_cache=True) as model:
        template = ChatTemplate(model.tokenizer, options.chat_template or model.chat_template)
        model.turn_ends += template.stop_tokens()
        command.set_default(max_new_tokens=min(_USUAL_ANSWER, model.max_length // 2))
        sampling.max_new_tokens = max(command.args.max_new_tokens, sampling.min_new_tokens)
        if sampling.max_new_tokens >= model.max_length:
            raise UsageError(
                f"{sampling.max_new_tokens} new tokens leave no room within "
                f"{model.describe_limit()}"
            )
        with working(model, batch_size=1) as worker:
            if dist.get_rank() == 0:
                Conversation(model, worker, template, sampling, options.system).hold()
                worker.stop()
            worker.run()


class Conversation:
    def __init__(
        self,
        model: LanguageModel,
        worker: Worker,
        template: ChatTemplate,
        sampling: SamplingOptions,
        system: str | None,
    ) -> None:
        self.model = model
        self.worker = worker
        self.template = template
        self.sampling = sampling
        self.opening = [] if system is None else [{"role": "system", "content": system}]
        self.turns: Messages = []
        self.seeds = seeds_from(sampling.seed)

    def hold(self) -> None:
        for line in _lines():
            if line == "/exit":
                return
            if line == "/clear":
                self.turns = []
            elif line:
                try:
                    prompt = self._ask(line)
                except UsageError as error:  # The conversation is as it was, and can go on.
                    print(error, file=sys.stderr, flush=True)
                    continue
                self.turns.append({"role": "assistant", "content": self._answer(prompt)})

    def _ask(self, line: str) -> list[int]:
        """Add the question, and give the prompt. The oldest turns make room for the answer."""
        self.model.encode(line, "this message")
        turns = [*self.turns, {"role": "user", "content": line}]
        room = self.model.max_length + 1 - self.sampling.max_new_tokens
        for first in range(0, len(turns), 2):
            prompt = self.template.encode(self.opening + turns[first:], "this message", None, None)
            if len(prompt) <= room:
                if first:
                    print_notices([f"the {first} oldest messages no longer fit, and are dropped."])
                self.turns = turns[first:]
                return prompt
        raise UsageError(f"this message makes {len(prompt)} tokens, and there is room for {room}.")

    def _answer(self, prompt: list[int]) -> str:
        sampling = self.sampling
        request = Request(prompt, sampling.max_new_tokens, [next(self.seeds)], sampling)
        decoder = Decoder(self.model.tokenizer, prompt)
        answer = Answer(decoder, ends_of(self.model), sampling.stop or [])
        pieces = []

        def show(token: Token | str) -> None:
            if isinstance(token, Token):
                pieces.append(answer.add(token.id, token.is_last))
                print(_CONTROL.sub("", pieces[-1]), end="", flush=True)

        number = self.worker.submit(request, show)
        with _noting_interrupts() as interrupts:
            while not (answer.finish_reason or interrupts):
                self.worker.step()
        self.worker.cancel(number)
        print(flush=True)
        if answer.finish_reason == "length":
            print_notices([f"the answer has reached --max-new-tokens {request.limit}."])
        return "".join(pieces)


def _lines() -> Iterator[str]:
    is_typed = sys.stdin.isatty()
    if is_typed:
        import readline  # noqa: F401  With it, `input` has editing and a history.

        print(__doc__, file=sys.stderr)
    with suppress(EOFError):
        while True:
            yield input("> " if is_typed else "").strip()


@contextmanager
def _noting_interrupts() -> Iterator[list[int]]:
    """An exception in the middle of a step would spoil the cache."""
    interrupts: list[int] = []
    before = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, before)
