"""How a job's checkpoint is loaded: by upstream, in one part or two, with no weight missing."""

from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from megatron.core.utils import unwrap_model

from megatron_ext.errors import UsageError
from megatron_ext.training import add_ons
from megatron_ext.training.checkpoints import Checkpoint
from megatron_ext.training.ema import load_average
from megatron_ext.training.retro import load_gpt_into_retro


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
    models, is_partial = unwrap_model(chunks), True
    if checkpoint.base:
        add_ons.load_base(load, chunks, checkpoint.base)
        options |= add_ons.keeping(True)
    elif add_ons.has_add_ons(args) and not add_ons.has_add_ons(checkpoint.args):
        if args.lora_load:
            add_ons.load_peft_adapter(models, args.lora_load, args.lora_rank, args.num_layers)
        options |= add_ons.keeping(False)
    else:
        is_partial = False

    if checkpoint.lacks_retrieval_of(args):
        result = load_gpt_into_retro(load, chunks, optimizer, *more, **options)
    elif is_partial or not any(checkpoint.folder.glob("mp_rank_*")):
        result = load(chunks, optimizer, *more, **options)
    else:
        with _none_missing(models, checkpoint):
            result = load(chunks, optimizer, *more, **options)
    if args.use_ema and (checkpoint.weights_only or args.skip_train):
        load_average(models, checkpoint.folder)
        if optimizer is not None:
            optimizer.reload_model_params()
    return result


@contextmanager
def _none_missing(models: list[Any], checkpoint: Checkpoint) -> Iterator[None]:
    """In the torch format, upstream answers missing weights with a print and goes on."""
    missing: set[str] = set()

    def note(model: Any, keys: Any) -> None:
        missing.update(dict(model.named_parameters()).keys() & set(keys.missing_keys))

    hooks = [model.register_load_state_dict_post_hook(note) for model in models]
    yield
    for hook in hooks:
        hook.remove()
    if missing:
        raise UsageError(
            f"{checkpoint.folder} lacks {len(missing)} of this model's weights, such as "
            f"{min(missing)}. In the torch format, their names depend on --transformer-impl."
        )
