"""What each way of fine-tuning adds to a run. One that is off adds nothing."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from megatron.training.callbacks import Callback
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.tuning_options import EMAOptions
from megatron_ext.checkpoints import frozen_base as add_ons
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.compat.patches import saving_through
from megatron_ext.errors import UsageError, collecting
from megatron_ext.features import distillation
from megatron_ext.features.ema import average as ema
from megatron_ext.features.sft.samples import sft_samples
from megatron_ext.models.freezing import is_add_on


def open_tuning_files(
    command: Command, config: PretrainConfigContainer, loaded: Checkpoint | None
) -> None:
    """Add what is wrong with them to the command's problems."""
    args, problems = command.args, command.problems
    with collecting(problems):
        _settle_base(command, loaded)
    with collecting(problems):
        if args.use_ema and loaded and loaded.is_resumed and not args.skip_train:
            command.notices.append(
                "--use-ema applies only to a run's start, and this one resumes from its own "
                "weights. To start a new run from the average, add --finetune."
            )
        elif args.use_ema and loaded:
            ema.average_in(loaded.folder)
        if args.ema_decay and args.ema_seed_checkpoint and not (loaded and loaded.is_resumed):
            ema.seed_folder(args.ema_seed_checkpoint)
    with collecting(problems):
        if config.offline_distillation:
            problems += distillation.distillation_problems(config)
    is_teacher = args.logits_save_directory and args.freeze_all_layers
    if is_teacher and args.save and any(map(_is_step, Path(args.save).glob("*"))):
        problems.append(
            f"{command.spell('save')} holds a model, whose latest step the teacher's progress "
            "would overwrite. Leave --save out."
        )
    with collecting(problems):
        if args.sft and not args.mock_data:
            sft_samples(command)


def _is_step(path: Path) -> bool:
    return path.name == "release" or path.name.startswith("iter_")


def _settle_base(command: Command, loaded: Checkpoint | None) -> None:
    args = command.args
    if not add_ons.has_add_ons(args):
        return
    if loaded is None:
        raise UsageError("there is no model to fine-tune: give --pretrained-checkpoint.")
    is_first_start = not add_ons.has_add_ons(loaded.args)
    if is_first_start and loaded.is_resumed:
        raise UsageError(f"{loaded.folder} holds a whole model. To start from it, add --finetune.")
    if not loaded.shapes:
        raise UsageError(f"{loaded.folder} must be in the torch_dist format to be the base.")
    if args.lora_load and not is_first_start and not loaded.is_resumed:
        raise UsageError(f"--lora-load and {loaded.folder} both have adapters. Keep one.")
    if add_ons.has_frozen_base(args):
        if args.use_ema and is_first_start:  # Every later load would take the plain weights.
            raise UsageError(
                "--use-ema: an average cannot be the frozen model. Make it a checkpoint first, "
                "with export-hf --use-ema and import-hf."
            )
        base = loaded.base or loaded.folder
        if args.save and Path(args.save).resolve() == base.parent.resolve():
            raise UsageError(f"{command.spell('save')} holds the frozen model. Choose another.")
        args.frozen_base = add_ons.base_record(base)


@contextmanager
def tuning(command: Command, loaded: Checkpoint | None) -> Iterator[list[Callback]]:
    """Yields the callbacks."""
    args, callbacks = command.args, list[Callback]()
    if args.ema_decay and not args.skip_train:
        resumed = loaded.resumed_step if loaded else None
        callbacks.append(ema.EMA(EMAOptions.from_args(args), resumed))
    if args.logits_load_directory:
        callbacks.append(distillation.UnharmedLogits())
    with ExitStack() as stack:
        if add_ons.has_frozen_base(args):
            stack.enter_context(saving_through(_save_add_ons).applied())
        if args.logits_save_directory and not args.async_save:
            stack.enter_context(saving_through(distillation.save_with_logits).applied())
        yield callbacks


def _save_add_ons(save: Callable[..., None], /, *args: Any, **options: Any) -> None:
    save(*args, **options, adapter_key_filter=is_add_on)
