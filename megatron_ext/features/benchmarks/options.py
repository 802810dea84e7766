"""The options of benchmarks. Their dests are not the flags' names, which users' scripts have."""

from dataclasses import dataclass
from typing import Any

from megatron_ext.arguments.options import InToy, Options, Use, option

_BOTH = (Use.TRAIN, Use.EVALUATE)


def _detail(default: Any, *flags: str, uses: tuple[Use, ...] = _BOTH, **facts: Any) -> Any:
    facts |= {"needs": "benchmark_tasks", "toy": InToy.DROPPED, "arg_names": list(flags)}
    return option(default, uses=uses, **facts)


@dataclass
class BenchmarkOptions(Options):
    """Tasks of lm-evaluation-harness."""

    benchmark_tasks: list[str] | None = option(
        None, uses=_BOTH, toy=InToy.DROPPED, arg_names=["--tasks"]
    )
    """Names of tasks or groups, patterns, or YAML files. A run scores them at each validation."""

    benchmark_path: list[str] | None = _detail(None, "--task-path", "--include-path")
    """Folders with task files of your own."""

    benchmark_limit: int | None = _detail(None, "--task-limit", at_least=1)
    """Score only this many examples of each task, from the first on."""

    benchmark_shots: int | None = _detail(None, "--num-fewshot", at_least=0)
    """The solved examples before each question. By default, what the task says."""

    benchmark_chat: bool = _detail(False, "--apply-chat-template")
    """Put each question into the chat template, with the solved examples as earlier turns."""

    benchmark_system: str | None = _detail(None, "--system-instruction")
    """A text to put before each question, or in a chat its system message."""

    benchmark_batch_size: int = _detail(8, "--task-batch-size", at_least=1, uses=(Use.TRAIN,))
    """The texts in one forward pass."""

    benchmark_unsafe: bool = _detail(False, "--confirm-run-unsafe-code")
    """Allow tasks that run the model's code, or that download code for their metrics."""
