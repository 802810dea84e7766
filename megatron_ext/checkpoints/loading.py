"""How a job's checkpoint is loaded: by upstream, in one part or two, with no weight missing."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron.core.utils import unwrap_model

from megatron_ext.checkpoints import frozen_base as add_ons
from megatron_ext.checkpoints import other_kernels
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.parameter_order import require_same_order
from megatron_ext.compat.storages import on_the_host
from megatron_ext.errors import UsageError
from megatron_ext.features.ema.average import load_average
from megatron_ext.features.retro.model import is_retro_weight
from megatron_ext.features.retro.task import load_gpt_into_retro


@on_the_host()
def load_into(
    args: Namespace,
    checkpoint: Checkpoint,
    load: Callable[..., Any],
    chunks: Any,
    optimizer: Any,
    *more: Any,
    **options: Any,
) -> Any:
    """In place of upstream's `load_checkpoint`, which is `load`."""
    models = unwrap_model(chunks)
    other_kernels.accept_local_names(models)
    if checkpoint.is_resumed and optimizer is not None and not args.no_load_optim:
        require_same_order(checkpoint, chunks, optimizer)
    if checkpoint.base:
        add_ons.load_base(load, chunks, checkpoint.base)
        options |= add_ons.keeping(True)
    elif add_ons.has_add_ons(args) and not add_ons.has_add_ons(checkpoint.args):
        if args.lora_load:
            add_ons.load_peft_adapter(models, args.lora_load, args.lora_rank, args.num_layers)
        options |= add_ons.keeping(False)
    if checkpoint.shapes:
        options = other_kernels.forgiving_extra_state(checkpoint.folder, options)

    fits_retro = checkpoint.lacks_retrieval_of(args)
    if fits_retro:
        load = functools.partial(load_gpt_into_retro, load)
    is_torch_format = any(checkpoint.folder.glob("mp_rank_*"))
    with other_kernels.renaming_weights(models if is_torch_format else []) as missing:
        result = load(chunks, optimizer, *more, **options)
    # In the torch format, upstream answers a missing weight with a print, and goes on.
    if lacking := [name for name in missing if not (fits_retro and is_retro_weight(name))]:
        raise UsageError(
            f"{checkpoint.folder} lacks {len(lacking)} of this model's weights, such as "
            f"{min(lacking)}."
        )
    if args.use_ema and (checkpoint.weights_only or args.skip_train):
        load_average(models, checkpoint.folder)
        if optimizer is not None:
            optimizer.reload_model_params()
    return result
