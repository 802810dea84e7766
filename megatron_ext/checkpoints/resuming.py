"""Where a run starts from, with one command line for its first start and every later one."""

import os
from argparse import Namespace
from contextlib import suppress

from megatron.training.checkpointing import checkpoint_exists

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.finding import run_and_step
from megatron_ext.checkpoints.folders import TRACKER, step_to_load, steps_in
from megatron_ext.errors import UsageError, collecting


def resume_if_saved(command: Command) -> None:
    args = command.args
    if not args.auto_resume:
        return
    if not args.save:
        command.problems.append("--auto-resume needs --save.")
    elif _steps_back_in_place(args):
        command.problems.append(
            "--auto-resume cannot tell a step back from a restart. Give --ckpt-step a new --save."
        )
    elif checkpoint_exists(args.save) and not args.freeze_all_layers:  # That resumes by itself.
        command.notices.append(f"--auto-resume continues the run in {args.save}.")
        args.load, args.finetune, args.ckpt_step = args.save, False, None
        args.no_load_optim, args.no_load_rng = args.no_save_optim, args.no_save_rng
    elif (steps := steps_in(args.save)) and not checkpoint_exists(args.save):
        command.notices.append(
            f"WARNING: {args.save} has no {TRACKER}, so --auto-resume starts over. To go on from "
            f"step {max(steps)}, write that number into the file."
        )


def _steps_back_in_place(args: Namespace) -> bool:
    with suppress(UsageError):  # `settle_step` reports it.
        root, step = run_and_step(args.load or "", args.ckpt_step)
        return bool(step and root) and os.path.realpath(root) == os.path.realpath(args.save)
    return False


def settle_step(command: Command) -> None:
    """Megatron takes a run's folder and a number, and would load a torn step."""
    args = command.args
    if not command.opens_files:
        return
    for dest in ("load", "pretrained_checkpoint"):
        if not getattr(args, dest):
            continue
        with collecting(command.problems):
            root, step = run_and_step(getattr(args, dest), args.ckpt_step)
            if not checkpoint_exists(root):
                continue
            if args.non_persistent_ckpt_type and root != getattr(args, dest):
                raise UsageError(
                    f"{command.spell(dest)} names one step, but --non-persistent-ckpt-type would "
                    "load a later one. Leave one of them out."
                )
            setattr(args, dest, root)
            # Megatron itself compares a non-persistent checkpoint with the tracked one.
            is_megatrons_choice = args.non_persistent_ckpt_type
            args.ckpt_step = (
                step if is_megatrons_choice else step_to_load(root, step, command.notices)
            )
        return
