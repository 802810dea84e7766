"""How a job's checkpoint is loaded: by upstream, in one part or two, with no weight missing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron.core.utils import unwrap_model

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints import frozen_base, other_kernels
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.folders import step_of
from megatron_ext.checkpoints.parameter_order import require_same_order
from megatron_ext.compat.optimizer import make_adam_resumable
from megatron_ext.compat.storages import on_the_host
from megatron_ext.errors import UsageError


@dataclass
class Load:
    """One call of upstream's `load_checkpoint`, as the features see it."""

    checkpoint: Checkpoint
    models: list[Any]
    """The chunks, unwrapped."""
    optimizer: Any
    options: dict[str, Any]
    upstream: Callable[..., Any]
    may_lack: list[Callable[[str], bool]] = field(default_factory=list)
    """Each tells the names of weights that a feature adds to what is loaded."""


@on_the_host()
def load_into(
    command: Command,
    checkpoint: Checkpoint | None,
    upstream: Callable[..., Any],
    model: Any,
    optimizer: Any,
    *more: Any,
    **options: Any,
) -> Any:
    """In place of `upstream`, Megatron's `load_checkpoint`. `model` is a list of chunks."""
    make_adam_resumable(optimizer)
    if checkpoint is None:  # Only Megatron can find one in a node's own storage.
        return upstream(model, optimizer, *more, **options)
    load = Load(checkpoint, unwrap_model(model), optimizer, options, upstream)
    other_kernels.accept_local_names(load.models)
    if checkpoint.is_resumed and optimizer is not None and not command.args.no_load_optim:
        require_same_order(checkpoint, model, optimizer)
    if checkpoint.base:
        load.options |= _load_base(command, checkpoint.base, upstream, model)
    for feature in command.active:
        feature.before_load(load)
    if checkpoint.shapes:
        load.options = other_kernels.forgiving_extra_state(checkpoint.folder, load.options)

    is_torch_format = any(checkpoint.folder.glob("mp_rank_*"))
    with other_kernels.renaming_weights(load.models if is_torch_format else []) as missing:
        result = load.upstream(model, optimizer, *more, **load.options)
    # In the torch format, upstream answers a missing weight with a print, and goes on.
    lacking = [name for name in missing if not any(is_new(name) for is_new in load.may_lack)]
    if lacking:
        raise UsageError(
            f"{checkpoint.folder} lacks {len(lacking)} of this model's weights, such as "
            f"{min(lacking)}."
        )
    for feature in command.active:
        feature.after_load(load)
    return result


def _load_base(
    command: Command, step: Path, upstream: Callable[..., Any], chunks: Any
) -> dict[str, Any]:
    """Load the frozen model. Returns the options that then load the adapters alone."""

    def is_adapters(name: str) -> bool:
        return any(each.owns(name) for each in command.features)

    options = frozen_base.only(lambda name: not is_adapters(name))
    upstream(
        chunks,
        None,
        None,
        finetune=True,
        restore_training_state=False,
        load_dir=str(step.parent),
        ckpt_step=step_of(step),
        pretrained_checkpoint=None,
        **other_kernels.forgiving_extra_state(step, options),
    )
    return frozen_base.only(is_adapters)
