"""Time decoding beside transformers' generate, and speculation beside plain greedy decoding."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from megatron_ext import cli
from megatron_ext.compat.imports import import_megatron

MODELS = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
PROMPTS = [
    "The history of the city begins with",
    "A class definition is",
    "When an exception is raised inside a function, the interpreter",
    "In 1905, a young clerk at the patent office published",
    "The return value of this method is",
    "To make bread you need",
    "Assignment statements are used to",
    "It was late in the evening when the train finally reached the",
]
# A name, the number of prompts, and the number of beams.
CASES = [("greedy, 1 prompt", 1, 1), ("greedy, 8 prompts", 8, 1), ("4 beams, 1 prompt", 1, 4)]

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = Path(__file__).with_name("questions.txt").read_text().splitlines()

Side = Callable[[], list[list[int]]]


def race(sides: list[Side], rounds: int) -> tuple[list[float], bool]:
    """Each side's median tokens per second, and whether all gave the same tokens."""
    outputs = [side() for side in sides]  # Also their warm-up.
    seconds: list[list[float]] = [[] for _ in sides]
    for _ in range(rounds):
        for side, times in zip(sides, seconds, strict=True):
            start = time.perf_counter()
            side()
            times.append(time.perf_counter() - start)
    tokens = sum(map(len, outputs[0]))
    rates = [tokens / statistics.median(times) for times in seconds]
    return rates, all(output == outputs[0] for output in outputs)


def our_side(model: Any, prompts: list[str], **options: Any) -> tuple[Side, Any]:
    from megatron_ext.inference.generation import Generator
    from megatron_ext.inference.options import DecodingOptions

    generator = Generator(model, DecodingOptions(**options))
    encoded = [model.encode(prompt, "a prompt") for prompt in prompts]
    return lambda: [best[0].tokens for best in generator(encoded)], generator.tally


def transformers_side(name: str, device: torch.device, prompts: list[str], **options: Any) -> Side:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
    options |= {"do_sample": False, "pad_token_id": tokenizer.pad_token_id}
    return lambda: model.generate(**inputs, **options)[:, inputs.input_ids.shape[1] :].tolist()


@contextmanager
def imported(name: str) -> Iterator[Any]:
    from megatron_ext.inference.loading import open_checkpoint

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "checkpoint")
        cli.main(["import-hf", name, str(folder)])
        with open_checkpoint(folder, "--transformer-impl", "torch") as model:
            yield model


def beside_transformers(name: str, tokens: int, rounds: int) -> None:
    with imported(name) as model:
        print(f"\n{name}\n\n| case | ours, tokens/s | transformers | ratio | same tokens |")
        print("| --- " * 5 + "|")
        for case, count, beams in CASES:
            options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "num_beams": beams}
            ours, _ = our_side(model, PROMPTS[:count], **options)
            theirs = transformers_side(name, model.device, PROMPTS[:count], **options)
            (fast, slow), same = race([ours, theirs], rounds)
            print(f"| {case} | {fast:.1f} | {slow:.1f} | {fast / slow:.2f}x | {same} |")


def transformers_answers(
    model: Any, tokenizer: Any, prompts: list[list[int]], limits: list[int]
) -> list[list[int]]:
    """One batch. It stops as soon as each row has reached its end token or its own limit."""
    inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(model.device)
    width = inputs.input_ids.shape[1]
    ends = width + torch.tensor(limits, device=model.device)
    rows = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=max(limits),
        stopping_criteria=[lambda ids, *_, **__: ids.shape[1] >= ends],
        pad_token_id=tokenizer.pad_token_id,
    )
    answers = []
    for row, limit in zip(rows[:, width:].tolist(), limits, strict=True):
        answer = row[:limit]
        if tokenizer.eos_token_id in answer:
            answer = answer[: answer.index(tokenizer.eos_token_id) + 1]
        answers.append(answer)
    return answers


def varying_answers(name: str, most: int, batch_sizes: list[int], cpu_time: bool) -> None:
    """64 questions. Each side runs once for each batch size, after a short warm-up."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from megatron_ext.inference.generation import Generator
    from megatron_ext.inference.options import DecodingOptions

    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    if tokenizer.chat_template:
        chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
        limits = [most] * len(prompts)
    else:  # A base model hardly ever stops, so each prompt draws its own limit.
        prompts = tokenizer(QUESTIONS)["input_ids"]
        random = torch.Generator().manual_seed(0)
        limits = torch.randint(1, most + 1, (len(prompts),), generator=random).tolist()
    clock = time.process_time if cpu_time else time.perf_counter

    with imported(name) as model:
        reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(model.device)

        def ours(size: int, limits: list[int]) -> list[list[int]]:
            found = Generator(model, DecodingOptions())(prompts[: len(limits)], size, limits)
            return [best[0].tokens for best in found]

        def theirs(size: int, limits: list[int]) -> list[list[int]]:
            answers = []
            for first in range(0, len(limits), size):
                batch = slice(first, min(first + size, len(limits)))
                answers += transformers_answers(reference, tokenizer, prompts[batch], limits[batch])
            return answers

        print(f"\n{name}, {len(prompts)} prompts; threads: {torch.get_num_threads()}\n")
        print("| batch size | ours, tokens/s | transformers | ratio |\n" + "| --- " * 4 + "|")
        for size in batch_sizes:
            rates = []
            outputs = []
            for side in (ours, theirs):
                side(size, [2, 3])
                start = clock()
                outputs.append(side(size, limits))
                rates.append(sum(map(len, outputs[-1])) / (clock() - start))
            fast, slow = rates
            print(f"| {size} | {fast:.1f} | {slow:.1f} | {fast / slow:.2f}x |", flush=True)
            assert outputs[0] == outputs[1], "the sides gave different tokens"
    lengths = sorted(map(len, outputs[0]))
    print(f"\nThe same tokens, {statistics.fmean(lengths):.0f} in the mean answer: {lengths}")


def speculation(folder: str, tokens: int, rounds: int) -> None:
    from megatron_ext.inference.loading import open_checkpoint

    with open_checkpoint(folder, "--transformer-impl", "torch") as model:
        drafting, tally = our_side(model, PROMPTS, max_new_tokens=tokens, speculative=True)
        singles = [our_side(model, [prompt], max_new_tokens=tokens)[0] for prompt in PROMPTS]
        (fast, slow), same = race([drafting, lambda: [side()[0] for side in singles]], rounds)
    print(
        f"{folder}: acceptance rate {tally.accepted / tally.drafted:.1%}, {fast:.1f} against "
        f"{slow:.1f} tokens/s, {fast / slow:.2f}x; same tokens: {same}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--speculative", metavar="DIR", help="a checkpoint with MTP depths")
    parser.add_argument("--tokens", type=int, default=64, help="new tokens for each prompt")
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each side")
    parser.add_argument(
        "--varying", nargs="*", default=[], metavar="MODEL", help=f"such as {INSTRUCT}"
    )
    parser.add_argument("--most-tokens", type=int, default=128, help="the limit in --varying")
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[64, 8], help="in --varying")
    parser.add_argument("--cpu-time", action="store_true", help="in --varying, on a busy machine")
    options = parser.parse_args()
    import_megatron()
    for name in options.varying:
        varying_answers(name, options.most_tokens, options.batch_sizes, options.cpu_time)
    for name in options.models:
        beside_transformers(name, options.tokens, options.rounds)
    if options.speculative:
        speculation(options.speculative, options.tokens, options.rounds)


if __name__ == "__main__":
    main()
