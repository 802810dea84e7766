"""Which patches a run gets. Each list's name is the condition under which it applies."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training.config import container
from packaging.version import Version

from megatron_ext.compat import optimizer
from megatron_ext.compat.patch import Patch, applied, returning


def _ignoring_absent_classes(is_instance: Callable[[Any], bool]) -> Callable[[Any], bool]:
    def check(module: Any) -> bool:
        try:
            return is_instance(module)
        except TypeError:
            return False

    return check


def _refill_storage(discarded: torch.Tensor, recomputed: torch.Tensor) -> None:
    storage = discarded.untyped_storage()
    storage.resize_(recomputed.untyped_storage().nbytes())
    storage.copy_(recomputed.untyped_storage())


def _counting_ramped_steps(resolve: Callable[[Any], None]) -> Callable[[Any], None]:
    def count_first(config: Any) -> None:
        train = config.train
        if train.step_batch_size_schedule and train.train_samples and not train.train_iters:
            calculator, samples, steps = container._build_step_batch_size_calculator(config), 0, 0
            while samples < train.train_samples:
                calculator.update(samples, consistency_check=False)
                samples, steps = samples + calculator.get_current_global_batch_size(), steps + 1
            with mock.patch.object(container, "update_train_iters"):
                resolve(config)
            train.train_iters = steps
        else:
            resolve(config)

    return count_first


def _pass_over_batch(iterators: Any) -> None:
    for iterator in iterators if isinstance(iterators, list) else [iterators]:
        for _ in range(0 if iterator is None else get_num_microbatches()):
            next(iterator)
        if hasattr(iterator, "advance"):  # It keeps what it gave, in case a step is run again.
            iterator.advance()


def _without_a_background_writer(validate: Callable[[Any], None]) -> Callable[[Any], None]:
    def check(config: Any) -> None:
        assumed = {} if config.checkpoint.async_save else dict.fromkeys(_ASYNC, True)
        with mock.patch.dict(vars(config.checkpoint), assumed):
            validate(config)

    return check


_ASYNC = ("async_save", "use_persistent_ckpt_worker")

ALWAYS = [
    Patch(
        "synchronous-teacher",
        "A teacher must save in the background, which needs a GPU and another library.",
        "megatron.training.config.container:PretrainConfigContainer._validate_offline_distillation",
        _without_a_background_writer,
    ),
    Patch(
        "skip-on-any-stage",
        "A skipped step takes every pipeline stage to have exactly one data iterator.",
        "megatron.training.training:dummy_train_step",
        lambda _original: _pass_over_batch,
    ),
    Patch(
        "ramp-in-samples",
        "With --train-samples, a batch size schedule is read from a global that is set up later.",
        "megatron.training.config.container:PretrainConfigContainer._resolve_scheduler_step_fields",
        _counting_ramped_steps,
    ),
    Patch(
        "prebuilt-dataset-helpers",
        "Start-up runs make in a folder without a Makefile, although the helper ships compiled.",
        "megatron.core.datasets.utils:compile_helpers",
        returning(None),
    ),
    Patch(
        "mtp-without-te",
        "Without Transformer Engine, the MTP layer hands mock objects to isinstance.",
        "megatron.core.transformer.multi_token_prediction:is_inference_column_parallel_linear",
        _ignoring_absent_classes,
    ),
    Patch(
        "mla-without-te",
        "Without Transformer Engine, latent attention hands None to isinstance.",
        "megatron.core.transformer.multi_latent_attention:QuantizedTensor",
        lambda kind: kind if isinstance(kind, type) else type("NoQuantizedTensor", (), {}),
    ),
    Patch(
        "recompute-without-compiling",
        "Recomputing a norm builds a C++ extension in mid-step, under a lock that can go stale.",
        "megatron.core.activation_policy.recompute.checkpointing:_get_share_storage",
        returning(_refill_storage),
    ),
    Patch(
        "sgd-state",
        "SGD has no function that makes its state, so no checkpoint's can be loaded into it.",
        "megatron.training.training:get_megatron_optimizer",
        optimizer.with_resumable_sgd,
    ),
    Patch(
        "adam-step-counts",
        "A resumed distributed optimizer gives all parameters one step counter, which torch's "
        "Adam then advances once for each of them. It also asks for state before there is any, "
        "and torch's Adam and the fused ones count their steps in different places.",
        "megatron.training.training:get_megatron_optimizer",
        optimizer.with_resumable_adam,
    ),
]

WITH_TORCH_KERNELS = [
    Patch(
        "fused-adam",
        "Without Transformer Engine or Apex, Adam is built unfused, with no option to fuse it.",
        "megatron.training.training:get_megatron_optimizer",
        optimizer.with_fused_adam,
    ),
    Patch(
        "batched-gradient-norm",
        "The fallback gradient norm reads each tensor's norm back to the host.",
        "megatron.core.optimizer.clip_grads:l2_norm_impl",
        optimizer.batched_l2_norm,
    ),
    Patch(
        "in-place-gradient-clipping",
        "The fallback gradient clipping makes a copy of each gradient.",
        "megatron.core.optimizer.clip_grads:multi_tensor_scale_impl",
        optimizer.in_place_scale,
    ),
    Patch(
        "compiled-rope",
        "Attention has no seam for its rotary embedding, which only Transformer Engine fuses.",
        "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd",
        torch.compile,
    ),
    Patch(
        "no-logits-warm-up",
        "The kernel warm-up allocates whole logits for a loss that we do not use.",
        "megatron.training.training:warmup_training_kernels",
        returning(None),
    ),
]

WITHOUT_TRITON = [
    Patch(
        "no-triton",
        "Megatron launches Triton's kernels wherever Triton imports, even if none can be built.",
        f"megatron.core.{target}",
        lambda _: False,
    )
    for target in (
        "fusions.fused_bias_swiglu:HAVE_TRITON",
        "fusions.fused_embedding_wgrad:HAVE_TRITON",
        "fusions.fused_moe_residual_add:HAVE_TRITON",
        "fusions.fused_row_copy:HAVE_TRITON",
        "transformer.attention:HAVE_FUSED_QKV_QKNORM_ROPE",
    )
]

WHEN_ASSUMING_A_CLUSTER = [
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
]


@contextmanager
def _assumed_fused_adam() -> Iterator[None]:
    """OptimizerConfig imports Transformer Engine's Adam, only to read its signature."""

    def fused_adam(
        master_weight_dtype: Any, exp_avg_dtype: Any, exp_avg_sq_dtype: Any, use_decoupled_grad: Any
    ) -> None: ...

    name = "transformer_engine.pytorch.optimizers"
    stand_in: Any = SimpleNamespace(FusedAdam=fused_adam)
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        if sys.modules[name] is stand_in:
            del sys.modules[name]


def given_tokenizer(tokenizer: Any) -> Patch:
    return Patch(
        "our-tokenizer",
        "pretrain() builds only upstream's tokenizers, and cannot be handed one.",
        "megatron.training.vocab_utils:build_tokenizer",
        returning(tokenizer),
    )


def loading_through(load: Callable[..., Any]) -> Patch:
    """`load` is called with upstream's function, and then with its arguments."""
    return Patch(
        "partial-load",
        "pretrain() cannot be told that a checkpoint holds only a part of the model, or must not.",
        "megatron.training.training:load_checkpoint",
        lambda original: functools.partial(load, original),
    )


def saving_through(save: Callable[..., Any]) -> Patch:
    """Likewise."""
    return Patch(
        "atomic-save",
        "Checkpoints and trackers are written in place, and callbacks hear of it only afterwards.",
        "megatron.training.training:save_checkpoint",
        lambda original: functools.partial(save, original),
    )


@contextmanager
def patched(*, cpu: bool, torch_kernels: bool = False, assumed: bool = False) -> Iterator[None]:
    """Patch Megatron for one run. With `assumed`, its GPUs and libraries are taken on trust."""
    with ExitStack() as stack:
        if cpu or assumed:
            from megatron_ext.compat.cpu import cpu_layer

            stack.enter_context(cpu_layer())
        stack.enter_context(applied(ALWAYS))
        if torch_kernels:
            stack.enter_context(applied(WITH_TORCH_KERNELS))
        if assumed:
            stack.enter_context(applied(WHEN_ASSUMING_A_CLUSTER))
            stack.enter_context(_assumed_fused_adam())
        yield
