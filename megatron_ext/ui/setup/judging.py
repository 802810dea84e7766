"""Checks and plans a form's command, as `check` and `plan` do. It runs in the checker's process."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.resolved import as_yaml
from megatron_ext.checkpoints.folders import TRACKER
from megatron_ext.errors import Problem, UsageError
from megatron_ext.preflight.cluster import outside_any_job, rewritten, validate_for_cluster
from megatron_ext.preflight.planning.plan import plan
from megatron_ext.preflight.run_size import RunSize, run_size
from megatron_ext.ui import runs
from megatron_ext.ui.setup import preview
from megatron_ext.ui.setup.fields import FIELDS, Form
from megatron_ext.ui.setup.form import gigabytes, typed, words_of
from megatron_ext.ui.setup.host import Host
from megatron_ext.ui.setup.verdict import Verdict

USUAL_GPU_GB = 80
_SAVES_IN_A_RUN = 5
_MOST_UNSAVED_STEPS = 500
_RETENTION = ("keep_last_checkpoints", "keep_best_checkpoints", "save_retain_interval")
_NEEDS_A_TOKENIZER = "text needs a tokenizer, such as openai-community/gpt2."
_SET_BY_THE_PAGE = "metrics_file dist_url rank"


@dataclass
class _Checked:
    words: list[str]
    command: Command
    size: RunSize | None


def judge(form: Form, host: Host, folder: Path | None) -> Verdict:
    """`folder` is that of a run on this machine. Without one, the command is for a cluster."""
    notices: list[str] = []
    try:
        words = words_of(form, notices)
        with outside_any_job():
            asked = read_command(words)
        notices += _about_the_weights(form, asked)
        if form["source"] == "checkpoint" and (folder is None or host.has_bf16):
            words += _precision(asked)
        if folder is None:
            checked = _check(words, typed(form, "skip_files"), None)
        else:
            checked = _check_here(words, asked, host, folder)
    except UsageError as error:
        return Verdict(list(error.problems))
    except SystemExit:
        return Verdict([Problem("--help is for the command line.", "extra")])
    verdict = _verdict(checked)
    verdict.notices = notices + verdict.notices
    memory = float(USUAL_GPU_GB)
    if folder is not None:
        verdict.folder = str(folder)
        memory = host.memory_of_each(verdict.processes, verdict.on_cpu)
    memory = gigabytes(typed(form, "gpu_memory")) or memory
    verdict.values["gpu_memory"] = f"{memory:.4g}"
    _add_plan(verdict, checked.command, memory)
    return verdict


def search_layouts(verdict: Verdict) -> list[dict[str, Any]]:
    """The fastest that fit. Each one's flags keep the job's size and its batch."""
    found, _ = plan([*verdict.plan_words, "--search"])
    kept = f"--world-size {found['world_size']}"
    if not any(word.startswith("--step-batch-size-schedule") for word in verdict.plan_words):
        kept += f" --global-batch-size {found['global_batch_size']}"
    return [layout | {"flags": f"{layout['flags']} {kept}"} for layout in found["layouts"]]


def _check(words: list[str], skip_files: bool, host: Host | None) -> _Checked:
    with outside_any_job():
        command = read_command(words)
        machine = host.as_machine() if host else None
        configs = validate_for_cluster(command, skip_files, machine).configs
    return _Checked(words, command, run_size(command) if configs and not command.problems else None)


def _about_the_weights(form: Form, asked: Command) -> Iterator[str]:
    has_weights = any(map(asked.given, ("hf_model", "pretrained_checkpoint", "load")))
    if form["task"] != "pretrain" and not has_weights:
        yield "WARNING: no model or checkpoint is named, so the run starts from random weights."


def _precision(asked: Command) -> list[str]:
    """On a GPU, a checkpoint is tuned in bf16, as a Hugging Face model is."""
    is_settled = asked.args.device == "cpu" or any(map(asked.user_wrote, ("bf16", "fp16")))
    return [] if is_settled else ["--bf16"]


def _refusals_here(asked: Command, host: Host) -> Iterator[str]:
    args = asked.args
    yield from asked.refusing(_SET_BY_THE_PAGE, "a run that the page starts")
    if host.unusable_gpus and args.device != "cpu":
        reason = f"this machine has GPUs, but torch cannot use them: {host.unusable_gpus}."
        yield Problem(f"{reason} Choose cpu to train without them.", "device")
    elif not host.gpus and args.device == "cuda":
        yield Problem("this machine has no GPU.", "device")
    # Otherwise Continue, before this run's first save, would go on with that other run.
    is_resumed = args.auto_resume or (args.load and Path(args.load) == Path(args.save or ""))
    if args.save and not is_resumed and os.path.exists(Path(args.save, TRACKER)):
        way_out = "Name another folder, or add --auto-resume to go on with that run."
        yield Problem(f"{args.save} holds another run's checkpoints. {way_out}", "save")


def _check_here(words: list[str], asked: Command, host: Host, folder: Path) -> _Checked:
    """Everything that Start adds to a command is added here, and so is judged."""
    if refused := list(_refusals_here(asked, host)):
        raise UsageError(*refused)
    if not host.gpus and asked.args.device != "cpu":
        words = [*words, "--device=cpu"]
    if not asked.args.save:
        words = [*words, f"--save={folder / runs.CHECKPOINTS}"]
    words = words + [each for each in runs.page_flags(folder) if each not in words]
    has_interval = asked.given("save_interval")
    if not has_interval and asked.args.keep_best_checkpoints and asked.args.eval_interval:
        words.append(f"--save-interval={asked.args.eval_interval}")  # It needs a score at each.
        has_interval = True
    checked = _check(words, False, host)
    has_interval |= bool(checked.command.args.keep_best_checkpoints)  # A task has chosen both.
    if not has_interval and checked.size and checked.size.steps:
        checked = _check(words + _saving_flags(asked, checked.size.steps), False, host)
    args = checked.command.args
    most = host.most_processes(args.device == "cpu")
    if args.world_size > most:
        message = f"this machine can run {most} processes, not {args.world_size}."
        checked.command.problems.append(Problem(message, "world_size"))
    return checked


def _saving_flags(asked: Command, steps: int) -> list[str]:
    """A run that is stopped or killed should lose little, and not fill the disk."""
    interval = min(math.ceil(steps / _SAVES_IN_A_RUN), _MOST_UNSAVED_STEPS)
    keeping = [] if any(map(asked.given, _RETENTION)) else ["--keep-last-checkpoints=2"]
    return [f"--save-interval={interval}", *keeping]


def _verdict(checked: _Checked) -> Verdict:
    command, args = checked.command, checked.command.args
    verdict = Verdict(
        errors=command.problems,
        notices=command.notices,
        words=checked.words,
        save=args.save or "",
        processes=args.world_size,
        on_cpu=args.device == "cpu",
    )
    if args.world_size == 1:  # That needs no note.
        verdict.notices = [each for each in command.notices if "world size of 1," not in each]
    if any("NullTokenizer takes ids" in each for each in command.problems):  # One for each line.
        verdict.errors = [Problem(_NEEDS_A_TOKENIZER, "tokenizer_model")]
    if command.problems:
        return verdict
    flags = (name for name, field in FIELDS.items() if field.is_flag)
    verdict.values = {dest: getattr(args, dest, None) for dest in flags}
    verdict.config = as_yaml(command)
    if checked.size:
        verdict.steps = checked.size.steps
        verdict.tokens_per_step = checked.size.tokens_per_step
    verdict.rows = preview.sample(command)
    return verdict


def _add_plan(verdict: Verdict, command: Command, memory_gb: float) -> None:
    words = verdict.words
    if not verdict.errors:
        # A plan opens no data, and some of the defaults depend on those.
        settled: dict[str, Any] = {"transformer_impl": command.args.transformer_impl}
        if verdict.steps and command.args.train_epochs:
            settled |= {"train_epochs": None, "train_iters": verdict.steps}
        words = rewritten(command, settled)
    words = [*words, f"--gpu-memory-gb={memory_gb}"]
    if not any(word.startswith("--world-size") for word in words):
        words.append(f"--world-size={verdict.processes}")
    verdict.plan_words = words
    if verdict.errors:  # If they are about the layout, a search can still find another.
        return
    try:
        verdict.plan, _ = plan(words)
    except UsageError as error:
        verdict.why_no_plan = " ".join(error.problems)
        verdict.plan_words = []
