"""How a job's checkpoint is loaded: by upstream, and never with weights missing."""

import functools
from argparse import Namespace
from collections.abc import Callable
from typing import Any

from megatron.core.utils import unwrap_model

from megatron_ext.errors import UsageError
from megatron_ext.training.checkpoints import Checkpoint
from megatron_ext.training.retro import load_gpt_into_retro

Load = Callable[..., Any]
"""Upstream's `load_checkpoint`."""


def loader_for(args: Namespace, checkpoint: Checkpoint) -> Callable[..., Any]:
    """It is called with a `Load`, and then with that function's arguments."""
    if checkpoint.lacks_retrieval_of(args):
        return load_gpt_into_retro
    return functools.partial(_load_all, checkpoint)


def _load_all(checkpoint: Checkpoint, load: Load, chunks: Any, *args: Any, **options: Any) -> Any:
    """In the torch format, upstream answers missing weights with a print and goes on."""
    if not any(checkpoint.folder.glob("mp_rank_*")):
        return load(chunks, *args, **options)
    missing: set[str] = set()

    def note(model: Any, keys: Any) -> None:
        missing.update(dict(model.named_parameters()).keys() & set(keys.missing_keys))

    hooks = [model.register_load_state_dict_post_hook(note) for model in unwrap_model(chunks)]
    result = load(chunks, *args, **options)
    for hook in hooks:
        hook.remove()
    if missing:
        raise UsageError(
            f"{checkpoint.folder} lacks {len(missing)} of this model's weights, such as "
            f"{min(missing)}. In the torch format, their names depend on --transformer-impl."
        )
    return result
