"""How any job starts: check the command, meet the other ranks, and make Megatron ready."""

import functools
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import set_run_config

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import LaunchOptions
from megatron_ext.checkpoints.folders import TRACKER
from megatron_ext.checkpoints.loading import load_into
from megatron_ext.compat.patch import applied
from megatron_ext.compat.patches import WITHOUT_TRITON, given_tokenizer, loading_through, patched
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.errors import SharedUsageError, UsageError, collecting, print_notices
from megatron_ext.files.lock import only_writer
from megatron_ext.job import process
from megatron_ext.job.epochs import length_from_epochs
from megatron_ext.job.inputs import Files, open_files
from megatron_ext.job.model_config import choose_compilation, with_our_model
from megatron_ext.job.validation import register, validate
from megatron_ext.launch.machine import Machine
from megatron_ext.launch.rendezvous import Meeting, meet
from megatron_ext.launch.shared_storage import shared_folders, unshared_checkpoint, unshared_folders
from megatron_ext.rules.values import missing_for_training


@dataclass
class Job:
    config: PretrainConfigContainer
    files: Files
    meeting: Meeting
    summary: dict[str, str]
    """The words for its device and kernels."""


def prepare(
    command: Command,
    machine: Machine,
    defaults: Mapping[str, Any] | None = None,
    own_datasets: bool = False,
) -> PretrainConfigContainer | None:
    """The config to hand to `pretrain()`, unless the command's flags have `problems`."""
    config = validate(
        command,
        machine,
        defaults,
        lambda c: missing_for_training(c, needs_data=not own_datasets),
        lambda c: length_from_epochs(c, own_datasets),
    )
    choose_compilation(command, machine)
    return config and with_our_model(config, command.args, machine)


@contextmanager
def started(
    command: Command, defaults: Mapping[str, Any] | None = None, own_datasets: bool = False
) -> Iterator[Job]:
    """Inside, Megatron is patched and has the command's arguments. Outside, it is as it was."""
    args = command.args
    if dist.is_initialized():
        command.adapt(rank=dist.get_rank(), world_size=dist.get_world_size())
    with ExitStack() as stack:
        stack.enter_context(process.restoring_environment())
        if not args.verbose:
            stack.enter_context(_quiet(command))
        save, tracker = args.save, _tracker(args.save)
        machine = Machine.detect()
        config = prepare(command, machine, defaults, own_datasets)
        files = open_files(command, config, own_datasets)
        if config is None:
            raise UsageError(*command.problems)

        summary = process.tune(command, stack)
        meeting = meet(
            LaunchOptions.from_args(args), timedelta(minutes=args.distributed_timeout_minutes)
        )
        # Megatron reads these until its process group exists.
        os.environ.update(RANK=str(args.rank), WORLD_SIZE=str(args.world_size))
        if args.rank == 0 and args.save and "://" not in args.save and not command.problems:
            with collecting(command.problems):
                stack.enter_context(only_writer(args.save, command.notices))
                if _tracker(save) != tracker:
                    raise UsageError(f"another job has just saved in {args.save}. Start again.")
        _stop_together(meeting, "files", command.problems)
        step = files.checkpoint.folder.name if files.checkpoint else None
        _stop_together(meeting, "loaded", unshared_checkpoint(meeting, step))
        _stop_together(
            meeting, "shared", unshared_folders(meeting, shared_folders(command, config))
        )
        if args.rank == 0:
            print_notices(command.notices)

        ours = args.transformer_impl == "torch"
        stack.enter_context(patched(cpu=args.device == "cpu", torch_kernels=ours))
        if machine.lacks_triton(args.device):
            stack.enter_context(applied(WITHOUT_TRITON))
        stack.enter_context(given_tokenizer(files.tokenizer).applied())
        if files.checkpoint:
            load = functools.partial(load_into, args, files.checkpoint)
            stack.enter_context(loading_through(load).applied())
        stack.enter_context(process.fresh_megatron())
        # Checkpoints store the arguments, and plain Megatron must be able to use them.
        args.normalization = config.model.transformer.normalization
        register(args)
        set_run_config(config)
        yield Job(config, files, meeting, summary)


def _tracker(folder: str | None) -> bytes | None:
    with suppress(OSError):
        return Path(folder, TRACKER).read_bytes() if folder else None
    return None


def _quiet(command: Command) -> AbstractContextManager[None]:
    args = command.args
    return quiet_megatron(
        show_memory=bool(args.log_memory_interval),
        show_timers=args.timing_log_level > 0,
        show_info=args.logging_level is not None or args.log_straggler,
    )


def _stop_together(meeting: Meeting, topic: str, problems: list[str]) -> None:
    """Files can differ between nodes, and a problem on any rank must stop them all."""
    ranks_by_problem: dict[str, list[int]] = {}
    for rank, found in enumerate(meeting.gather(topic, problems)):
        for problem in found:
            ranks_by_problem.setdefault(problem, []).append(rank)
    if ranks_by_problem:
        raise SharedUsageError(
            *(
                problem if ranks[0] == 0 else f"on rank {ranks[0]}: {problem}"
                for problem, ranks in ranks_by_problem.items()
            )
        )
