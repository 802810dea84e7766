"""What retention, patience and saving in the background need."""

from collections.abc import Iterator

from megatron.core.dist_checkpointing.strategies import nvrx

from megatron_ext.arguments.command import Command
from megatron_ext.launch.machine import Machine


def saving_problems(command: Command, machine: Machine) -> Iterator[str]:
    args = command.args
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
