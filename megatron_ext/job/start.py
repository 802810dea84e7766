"""How any job starts: check the command, meet the other ranks, and make Megatron ready."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.config import PretrainConfigContainer
from megatron.training.global_vars import set_run_config

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.folders import TRACKER
from megatron_ext.checkpoints.loading import load_into
from megatron_ext.compat.globals import fresh_megatron
from megatron_ext.compat.patch import Situation
from megatron_ext.compat.patches import given_tokenizer, loading_through, patched
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.errors import SharedUsageError, UsageError, collecting, print_notices
from megatron_ext.files.lock import only_writer
from megatron_ext.job.epochs import length_from_epochs
from megatron_ext.job.inputs import Inputs, open_inputs
from megatron_ext.job.model_config import choose_compilation, choose_model
from megatron_ext.job.outputs import shared_folders
from megatron_ext.job.process import set_up_process
from megatron_ext.job.validation import register, validate
from megatron_ext.launch.environment import restoring_environment
from megatron_ext.launch.machine import Machine
from megatron_ext.launch.rendezvous import Rendezvous, meet
from megatron_ext.launch.shared_storage import unshared_checkpoint, unshared_folders
from megatron_ext.rules.upstream import Configs
from megatron_ext.rules.values import missing_for_training


@dataclass
class Job:
    command: Command
    inputs: Inputs
    rendezvous: Rendezvous
    summary: dict[str, str]
    """The words for its device and kernels."""

    @property
    def config(self) -> PretrainConfigContainer:
        return self.inputs.configs.config


def prepare(
    command: Command, machine: Machine, defaults: Mapping[str, Any] | None = None
) -> Configs | None:
    """The configs of a whole run, unless the command's flags have `problems`."""
    configs = validate(command, machine, defaults, missing_for_training, length_from_epochs)
    choose_compilation(command, machine)
    if configs:
        choose_model(command, configs.config, machine)
    return configs


@contextmanager
def started(command: Command, defaults: Mapping[str, Any] | None = None) -> Iterator[Job]:
    """Inside, Megatron is patched and has the command's arguments. Outside, it is as it was."""
    args = command.args
    if dist.is_initialized():
        command.set_default(rank=dist.get_rank(), world_size=dist.get_world_size())
    with ExitStack() as stack:
        stack.enter_context(restoring_environment())
        if not args.verbose:
            stack.enter_context(quiet_for(command))
        save = args.save  # As it was typed. Validation may choose a folder of its own.
        tracker = _tracker(save)
        machine = Machine.detect()
        configs = prepare(command, machine, defaults)
        inputs = open_inputs(command, configs)
        if configs is None:
            raise UsageError(*command.problems)

        job = join(command, inputs, machine, stack, lambda: _tracker(save) != tracker)
        stack.enter_context(fresh_megatron())
        register(args)
        set_run_config(job.config)
        yield job


def join(
    command: Command,
    inputs: Inputs | None,
    machine: Machine,
    stack: ExitStack,
    was_overtaken: Callable[[], bool] = lambda: False,
) -> Job:
    """Meet the other ranks, stop if any has a problem, and patch Megatron until `stack` closes."""
    args = command.args
    summary = set_up_process(command, stack)
    timeout = timedelta(minutes=args.distributed_timeout_minutes)
    rendezvous = meet(args.rank, args.world_size, args.dist_url, timeout)
    # Megatron reads these until its process group exists.
    os.environ.update(RANK=str(args.rank), WORLD_SIZE=str(args.world_size))
    if args.rank == 0 and args.save and "://" not in args.save and not command.problems:
        with collecting(command.problems):
            stack.enter_context(only_writer(args.save, command.notices))
            if was_overtaken():
                raise UsageError(f"another job has just saved in {args.save}. Start again.")
    _stop_together(rendezvous, "files", command.problems)
    assert inputs is not None
    job = Job(command, inputs, rendezvous, summary)
    _require_shared_storage(job)
    if args.rank == 0:
        print_notices(command.notices)
    _patch_megatron(job, machine, stack)
    # Checkpoints store the arguments, and plain Megatron must be able to use them.
    args.normalization = job.config.model.transformer.normalization
    for feature in command.active:
        vars(args).update(feature.stored())
    return job


def _require_shared_storage(job: Job) -> None:
    rendezvous = job.rendezvous
    checkpoint = job.inputs.checkpoint
    step = checkpoint.folder.name if checkpoint else None
    _stop_together(rendezvous, "loaded", unshared_checkpoint(rendezvous, step))
    folders = shared_folders(job.command, job.config)
    _stop_together(rendezvous, "shared", unshared_folders(rendezvous, folders))


def _patch_megatron(job: Job, machine: Machine, stack: ExitStack) -> None:
    args = job.command.args
    stack.enter_context(patched(Situation(args, lacks_triton=machine.lacks_triton(args.device))))
    stack.enter_context(given_tokenizer(job.inputs.tokenizer).applied())
    if job.inputs.checkpoint or args.non_persistent_ckpt_type:
        load = functools.partial(load_into, job.command, job.inputs.checkpoint)
        stack.enter_context(loading_through(load).applied())


def _tracker(folder: str | None) -> bytes | None:
    with suppress(OSError):
        return Path(folder, TRACKER).read_bytes() if folder else None
    return None


def quiet_for(command: Command) -> AbstractContextManager[None]:
    args = command.args
    return quiet_megatron(
        show_memory=bool(args.log_memory_interval),
        show_timers=args.timing_log_level > 0,
        show_info=args.logging_level is not None or args.log_straggler,
    )


def _stop_together(rendezvous: Rendezvous, topic: str, problems: list[str]) -> None:
    """Files can differ between nodes, and a problem on any rank must stop them all."""
    ranks_by_problem: dict[str, list[int]] = {}
    for rank, found in enumerate(rendezvous.gather(topic, problems)):
        for problem in found:
            ranks_by_problem.setdefault(problem, []).append(rank)
    if ranks_by_problem:
        raise SharedUsageError(
            *(
                problem if ranks[0] == 0 else f"on rank {ranks[0]}: {problem}"
                for problem, ranks in ranks_by_problem.items()
            )
        )
