"""`--auto-resume`: one command line for a run's first start and for every later one."""

import os

from megatron.training.checkpointing import checkpoint_exists

from megatron_ext.arguments.command import Command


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
    elif checkpoint_exists(args.save):
        command.notices.append(f"--auto-resume continues the run in {args.save}.")
        args.load, args.finetune, args.ckpt_step = args.save, False, None
        args.no_load_optim, args.no_load_rng = args.no_save_optim, args.no_save_rng
