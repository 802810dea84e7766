"""What retention and patience need."""

from collections.abc import Iterator

from megatron_ext.arguments.command import Command


def saving_problems(command: Command) -> Iterator[str]:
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
