"""Lets upstream's validation take a cluster's libraries on trust. No run imports this."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from packaging.version import Version

from megatron_ext.compat.patch import Patch, applied, returning

PATCHES = [
    Patch(
        "assumed-te-version",
        "Validation compares features with the version of the installed Transformer Engine.",
        "megatron.core.utils:get_te_version",
        returning(Version("2.21.0")),
    ),
    *(
        Patch(
            "assumed-te-kernels",
            "TransformerConfig checks that Transformer Engine's fused kernels were imported.",
            f"megatron.core.{target}",
            lambda kernel: kernel or NotImplemented,
        )
        for target in (
            "models.common.embeddings.rope_utils:fused_apply_rotary_pos_emb",
            "transformer.moe.moe_utils:fused_permute",
            "transformer.moe.moe_utils:fused_permute_with_probs",
            "transformer.moe.moe_utils:fused_sort_chunks_by_index",
            "transformer.moe.moe_utils:fused_sort_chunks_by_index_with_probs",
            "transformer.moe.moe_utils:fused_unpermute",
        )
    ),
    *(
        Patch(
            "assumed-sparse-attention",
            "TransformerConfig imports the libraries of sparse attention's fused kernels.",
            f"megatron.core.utils:_missing_{library}_dsa_kernel_dependencies",
            returning([]),
        )
        for library in ("cudnn", "tilelang")
    ),
    Patch(
        "assumed-background-writer",
        "Under FSDP, validation looks for the library that saves in the background.",
        "megatron.training.utils:has_nvrx_checkpointing_async_support",
        returning(True),
    ),
]


def _fused_adam(
    master_weight_dtype: Any, exp_avg_dtype: Any, exp_avg_sq_dtype: Any, use_decoupled_grad: Any
) -> None: ...


# Validation imports these only to see that they are there, or to read a signature.
_STAND_INS: dict[str, Any] = {
    "transformer_engine.pytorch.optimizers": SimpleNamespace(FusedAdam=_fused_adam),
    "nvidia_resiliency_ext.checkpointing.local.ckpt_managers.local_manager": SimpleNamespace(
        LocalCheckpointManager=None
    ),
}


@contextmanager
def assumed_libraries() -> Iterator[None]:
    absent = _STAND_INS.keys() - sys.modules.keys()
    sys.modules.update({name: _STAND_INS[name] for name in absent})
    try:
        with applied(PATCHES):
            yield
    finally:
        for name in absent:
            del sys.modules[name]
