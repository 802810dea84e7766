"""The flags of retention and of the guards, checked and handed to Megatron."""

import re
from collections.abc import Iterator

from megatron.core.dist_checkpointing.strategies import nvrx

from megatron_ext.arguments.command import Command
from megatron_ext.launch.machine import Machine

_MOST_SKIPPED = 10**6


def run_problems(command: Command, machine: Machine) -> Iterator[str]:
    args = command.args
    yield from _skip_batches(command)
    if not args.grad_norm_skip_threshold > 0:
        yield f"{command.spell('grad_norm_skip_threshold')} must be above 0."

    validates = (args.eval_iters or args.full_validation) and args.eval_interval
    for dest in filter(command.changed, ("patience", "keep_best_checkpoints")):
        if not validates:
            yield f"{command.spell(dest)} needs validation: give --eval-interval and --eval-iters."
    if args.keep_best_checkpoints and validates and (args.save_interval or 1) % args.eval_interval:
        yield (
            "--keep-best-checkpoints needs a validation at each save: make --save-interval a "
            f"multiple of {command.spell('eval_interval')}."
        )
    for dest in filter(command.changed, ("keep_last_checkpoints", "keep_best_checkpoints")):
        if "://" in (args.save or ""):
            yield f"{command.spell(dest)} needs --save on a file system."

    has_writer = not machine.assumed and machine.has("nvidia_resiliency_ext")
    if args.async_save and has_writer and not nvrx.has_nvrx_async_support():
        yield f"--async-save needs nvidia-resiliency-ext {nvrx.NVRX_MIN_VERSION} or later."
    elif args.async_save and has_writer and args.device == "cpu":
        yield "--async-save copies from a GPU in the background, and this run has none."


def _skip_batches(command: Command) -> Iterator[str]:
    args = command.args
    for word in ",".join(args.skip_batches).split(",") if args.skip_batches else []:
        ends = re.fullmatch(r"([0-9]+)(?:-([0-9]+))?", word.strip())
        first, last = (int(ends[1]), int(ends[2] or ends[1])) if ends else (0, 0)
        if not 1 <= first <= last < first + _MOST_SKIPPED:
            yield f"--skip-batches {word}: give a step from 1 on, or a range such as 1200-1250."
        else:
            args.iterations_to_skip = sorted({*args.iterations_to_skip, *range(first, last + 1)})
