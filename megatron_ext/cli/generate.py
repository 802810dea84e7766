"""Continue prompts with a checkpoint, or score continuations that are given."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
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
from megatron_ext.inference import decoding_flags
from megatron_ext.inference.decoding.ensemble import Ensemble
from megatron_ext.inference.decoding.phrases import Progress
from megatron_ext.inference.generation import Continuation, Generator
from megatron_ext.inference.given_texts import ScoredText, score_texts, texts_to_score
from megatron_ext.inference.model_flags import add_model_flags, open_model
from megatron_ext.inference.options import DecodingOptions, EnsembleOptions, PromptOptions
from megatron_ext.inference.prompts import Prompt, encode_prompts, read_prompts

Write = Callable[[str], None]


def main(argv: list[str]) -> None:
    parser = build_tool_parser(
        "generate",
        __doc__,
        prompts=PromptOptions,
        decoding=DecodingOptions,
        further_models=EnsembleOptions,
    )
    remove_original_params(add_model_flags(parser), "transformer_impl")
    command = read_tool_command(parser, argv)
    options = PromptOptions.from_args(command.args)
    prompts = _checked_prompts(command, options)
    partners = EnsembleOptions.from_args(command.args)
    command.problems += decoding_flags.ensemble_problems(command, partners)

    with open_model(command, prefers_cache=True) as model:
        ensemble = decoding_flags.open_ensemble(model, partners)
        if options.score is None:
            _generate(command, ensemble, prompts, options)
            return
        contexts = encode_prompts(prompts, model, options, 1)
        results = list(score_texts(ensemble, prompts, contexts, options.score, options.batch_size))
        with _results(options) as write:
            for prompt, scored in zip(prompts, results, strict=True):
                likeliest = max(scored, key=lambda each: each.log_probability)
                write(_as_json(prompt, likeliest.text, scored))


def _checked_prompts(command: Command, options: PromptOptions) -> list[Prompt]:
    """What is wrong with them, or with the way to continue them, is added to the command."""
    decoding = DecodingOptions.from_args(command.args)
    has_phrases = decoding.require is not None
    prompts: list[Prompt] = []
    problems: list[str] = []
    with collecting(problems):
        _check_prompt_flags(options)
        prompts = read_prompts(options)
        if options.score is not None:
            for prompt in prompts:
                texts_to_score(prompt, options.score)
        elif has_phrases and not sum(len(_required(decoding, each)) for each in prompts):
            raise UsageError('--require needs phrases, or records with a "require".')
    if options.score is None:
        command.problems += decoding_flags.sampling_problems(command, decoding)
        command.problems += decoding_flags.search_problems(command, decoding, has_phrases)
    else:
        command.problems += command.refusing(" ".join(DecodingOptions.facts()), "--score")
    command.problems += problems
    return prompts


def _generate(
    command: Command, ensemble: Ensemble, prompts: list[Prompt], options: PromptOptions
) -> None:
    decoding = DecodingOptions.from_args(command.args)
    is_fixed = command.given("max_new_tokens")
    needed = decoding.max_new_tokens if is_fixed else max(1, decoding.min_new_tokens)
    encoded = encode_prompts(prompts, ensemble.main, options, needed)
    decoding.max_new_tokens = max(decoding.max_new_tokens, needed)
    generator = Generator(ensemble, decoding)
    phrases = [_phrases(generator, *each) for each in zip(prompts, encoded, strict=True)]
    as_text = not (options.prompts_file or options.json or options.output or decoding.n_best > 1)
    start, tokens = time.perf_counter(), 0
    results = generator.stream(encoded, options.batch_size, phrases=phrases)
    with _results(options) as write, closing(results):
        for prompt, best in zip(prompts, results, strict=True):
            if not best:
                raise UsageError(
                    f"{prompt.place}: no beam came to an end within the rules. Loosen "
                    "--no-repeat-ngram-size or --stop, or add --num-beams."
                )
            tokens += sum(len(each.tokens) for each in best)
            write(best[0].text if as_text else _as_json(prompt, best[0].text, best))
    if dist.get_rank() == 0:
        print(_pace(generator, tokens, time.perf_counter() - start), file=sys.stderr)


def _required(decoding: DecodingOptions, prompt: Prompt) -> list[str]:
    """Without the flag, a record's "require" is a field like any other."""
    return [] if decoding.require is None else [*decoding.require, *prompt.strings("require")]


def _phrases(generator: Generator, prompt: Prompt, tokens: list[int]) -> Progress:
    phrases = generator.required(_required(generator.options, prompt), prompt.place)
    room = min(generator.options.max_new_tokens, generator.model.max_length + 1 - len(tokens))
    if phrases.distance > room:
        raise UsageError(
            f"{prompt.place}: the required phrases have {phrases.distance} tokens, and there is "
            f"room for {room}. Raise --max-new-tokens, or shorten the prompt."
        )
    return phrases


@contextmanager
def _results(options: PromptOptions) -> Iterator[Write]:
    """Gives the function that writes one. Only rank 0's does anything."""
    if dist.get_rank() != 0:
        yield lambda line: None
        return
    with ExitStack() as stack:
        stream = stack.enter_context(_output_file(options.output)) if options.output else sys.stdout
        yield lambda line: print(line, file=stream, flush=True)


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


def _as_json(prompt: Prompt, best: str, candidates: Sequence[Continuation | ScoredText]) -> str:
    def fields(each: Continuation | ScoredText) -> dict[str, Any]:
        return {name: value for name, value in asdict(each).items() if value is not None}

    result = {"continuation": best, "candidates": [fields(each) for each in candidates]}
    # A file's own fields of these names, such as a reference continuation, are kept.
    clashes = {f"input_{name}": prompt.record[name] for name in result if name in prompt.record}
    return strict_json(prompt.record | clashes | result)


def _pace(generator: Generator, tokens: int, seconds: float) -> str:
    pace = f"{tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:.1f} per second"
    if drafted := generator.tally.drafted:
        accepted = generator.tally.accepted
        pace += f"; acceptance rate {accepted / drafted:.1%} ({accepted:,} of {drafted:,} drafts)"
    return pace
