"""Where a run starts from, with one command line for its first start and every later one."""

import os

from megatron.training.checkpointing import checkpoint_exists

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.folders import TRACKER, step_to_load, steps_in
from megatron_ext.errors import collecting


def resume_if_saved(command: Command) -> None:
    args = command.args
    if not args.auto_resume:
        return
    if not args.save:
        command.problems.append("--auto-resume needs --save.")
    elif (
        args.ckpt_step and args.load and os.path.realpath(args.load) == os.path.realpath(args.save)
    ):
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


def settle_step(command: Command) -> None:
    args = command.args
    roots = filter(checkpoint_exists, [args.load, args.pretrained_checkpoint])
    # Megatron itself compares a non-persistent checkpoint with the tracked one.
    if command.opens_files and not args.non_persistent_ckpt_type and (root := next(roots, None)):
        with collecting(command.problems):
            args.ckpt_step = step_to_load(root, args.ckpt_step, command.notices)
