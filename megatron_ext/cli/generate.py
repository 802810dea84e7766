"""Continue prompts with a checkpoint."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from typing import Any, TextIO

import torch.distributed as dist

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.arguments.removal import remove_original_params
from megatron_ext.errors import UsageError, collecting
from megatron_ext.files.atomic import unwritable
from megatron_ext.files.failures import writing
from megatron_ext.files.text import strict_json
from megatron_ext.inference.generation import Continuation, Generator
from megatron_ext.inference.model_flags import add_model_flags, open_model
from megatron_ext.inference.options import DecodingOptions, PromptOptions
from megatron_ext.inference.prompts import Prompt, encode_prompts, read_prompts

_NOT_WITH_SPECULATION = "num_beams repetition_penalty no_repeat_ngram_size min_new_tokens"


def main(argv: list[str]) -> None:
    parser = build_tool_parser("generate", __doc__, prompts=PromptOptions, decoding=DecodingOptions)
    remove_original_params(add_model_flags(parser), "transformer_impl")
    command = read_tool_command(parser, argv)
    options = PromptOptions.from_args(command.args)
    decoding = DecodingOptions.from_args(command.args)
    command.problems += _decoding_problems(command, decoding)
    with collecting(command.problems):
        _check_prompt_flags(options)
        prompts = read_prompts(options)

    with open_model(command, prefers_cache=True) as model, ExitStack() as stack:
        is_fixed = command.given("max_new_tokens")
        needed = decoding.max_new_tokens if is_fixed else max(1, decoding.min_new_tokens)
        encoded = encode_prompts(prompts, model, options, needed)
        decoding.max_new_tokens = max(decoding.max_new_tokens, needed)
        generator = Generator(model, decoding)
        speaks = dist.get_rank() == 0
        stream: TextIO = sys.stdout
        if speaks and options.output:
            stream = stack.enter_context(_output_file(options.output))
        as_text = not (
            options.prompts_file or options.json or options.output or decoding.n_best > 1
        )
        start, tokens = time.perf_counter(), 0
        results = stack.enter_context(closing(generator.stream(encoded, options.batch_size)))
        for prompt, best in zip(prompts, results, strict=True):
            tokens += sum(len(each.tokens) for each in best)
            if speaks:
                line = best[0].text if as_text else _as_json(prompt, best)
                print(line, file=stream, flush=True)
        if speaks:
            print(_pace(generator, tokens, time.perf_counter() - start), file=sys.stderr)


@contextmanager
def _output_file(name: str) -> Iterator[TextIO]:
    """It takes its name once it is whole. Until then it can be watched, and outlives a failure."""
    partial = f"{name}.partial"
    with writing(partial):
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(partial, "w", encoding="utf-8") as stream:
            yield stream
        os.rename(partial, name)


def _check_prompt_flags(options: PromptOptions) -> None:
    if (options.prompt is None) == (options.prompts_file is None):
        raise UsageError("give one of --prompt TEXT and --prompts-file FILE.")
    if options.prompts_format and options.prompts_file is None:
        raise UsageError("--prompts-format needs --prompts-file.")
    if options.output and not os.path.basename(options.output):
        raise UsageError(f"--output {options.output} must name a file.")
    if options.output and os.path.lexists(options.output):
        raise UsageError(f"--output {options.output} exists. Choose a new file.")
    if options.output and (reason := unwritable(os.path.dirname(options.output) or ".")):
        raise UsageError(f"--output {options.output}: {reason}.")


def _decoding_problems(command: Command, options: DecodingOptions) -> Iterator[str]:
    if 0 < (options.temperature or 0) < 1e-6:
        yield f"{command.spell('temperature')} is too small. 0 decodes greedily."
    if command.given("max_new_tokens") and options.min_new_tokens > options.max_new_tokens:
        yield f"{command.spell('min_new_tokens')} is above {command.spell('max_new_tokens')}."
    if "" in (options.stop or []):
        yield "--stop needs a string that is not empty."
    if options.n_best > options.num_beams and not (options.samples and options.num_beams == 1):
        yield f"{command.spell('n_best')} needs as many --num-beams, or a --temperature."
    if options.speculative:
        others = _NOT_WITH_SPECULATION + " temperature top_k top_p" * options.samples
        for dest in filter(command.changed, others.split()):
            yield f"--speculative decodes greedily, so it cannot have {command.spell(dest)}."

    idle = {"length_penalty": "--num-beams"} if options.num_beams == 1 else {}
    idle |= {} if options.samples else dict.fromkeys(["seed", "top_k", "top_p"], "sampling")
    if options.speculative and command.changed("batch_size"):
        command.notices.append("--speculative decodes one prompt at a time, whatever --batch-size.")
    command.notices += [
        f"{command.flag(dest)} has no effect without {needed}."
        for dest, needed in idle.items()
        if command.changed(dest)
    ]


def _as_json(prompt: Prompt, best: list[Continuation]) -> str:
    def fields(each: Continuation) -> dict[str, Any]:
        return {name: value for name, value in asdict(each).items() if value is not None}

    result = {"continuation": best[0].text, "candidates": [fields(each) for each in best]}
    # A file's own fields of these names, such as a reference continuation, are kept.
    clashes = {f"input_{name}": prompt.record[name] for name in result if name in prompt.record}
    return strict_json(prompt.record | clashes | result)


def _pace(generator: Generator, tokens: int, seconds: float) -> str:
    pace = f"{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:.1f} per second"
    if drafted := generator.tally.drafted:
        accepted = generator.tally.accepted
        pace += f"; acceptance rate {accepted / drafted:.1%} ({accepted:,} of {drafted:,} drafts)"
    return pace
