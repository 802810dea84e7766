"""Every patch that a run on a GPU can have: its reason, and when the run needs it."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training.config import container

from megatron_ext.compat import optimizer
from megatron_ext.compat.patch import Patch, Situation, applied, live_patches, returning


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


_NOT_COUNTING_AGAIN = Patch(
    "ramp-in-samples",
    "The steps have just been counted.",
    "megatron.training.config.container:update_train_iters",
    returning(None),
)


def _counting_ramped_steps(resolve: Callable[[Any], None]) -> Callable[[Any], None]:
    def count_first(config: Any) -> None:
        train = config.train
        if train.step_batch_size_schedule and train.train_samples and not train.train_iters:
            calculator = container._build_step_batch_size_calculator(config)
            samples = steps = 0
            while samples < train.train_samples:
                calculator.update(samples, consistency_check=False)
                samples += calculator.get_current_global_batch_size()
                steps += 1
            with _NOT_COUNTING_AGAIN.applied():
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
        saving = config.checkpoint
        before = saving.async_save, saving.use_persistent_ckpt_worker
        if not saving.async_save:
            saving.async_save = saving.use_persistent_ckpt_worker = True
        try:
            validate(config)
        finally:
            saving.async_save, saving.use_persistent_ckpt_worker = before

    return check


def _has_torch_kernels(run: Situation) -> bool:
    return run.is_running and run.args.transformer_impl == "torch"


def _recomputes(run: Situation) -> bool:
    args = run.args
    is_on = args.recompute_granularity or args.recompute_mtp_norm or args.moe_layer_recompute
    return run.is_running and bool(is_on)


PATCHES = [
    Patch(
        "synchronous-teacher",
        "A teacher must save in the background, which needs a GPU and another library.",
        "megatron.training.config.container:PretrainConfigContainer._validate_offline_distillation",
        _without_a_background_writer,
        when=lambda run: run.args.logits_save_directory,
    ),
    Patch(
        "skip-on-any-stage",
        "A skipped step takes every pipeline stage to have exactly one data iterator.",
        "megatron.training.training:dummy_train_step",
        lambda _original: _pass_over_batch,
        when=lambda run: run.args.iterations_to_skip or run.args.result_rejected_tracker_filename,
    ),
    Patch(
        "ramp-in-samples",
        "With --train-samples, a batch size schedule is read from a global that is set up later.",
        "megatron.training.config.container:PretrainConfigContainer._resolve_scheduler_step_fields",
        _counting_ramped_steps,
        when=lambda run: run.args.step_batch_size_schedule,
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
        when=lambda _: not HAVE_TE,
    ),
    Patch(
        "mla-without-te",
        "Without Transformer Engine, latent attention hands None to isinstance.",
        "megatron.core.transformer.multi_latent_attention:QuantizedTensor",
        lambda kind: kind if isinstance(kind, type) else type("NoQuantizedTensor", (), {}),
        when=lambda _: not HAVE_TE,
    ),
    Patch(
        "recompute-without-compiling",
        "Recomputing a norm builds a C++ extension in mid-step, under a lock that can go stale.",
        "megatron.core.activation_policy.recompute.checkpointing:_get_share_storage",
        returning(_refill_storage),
        when=_recomputes,
    ),
    Patch(
        "sgd-state",
        "SGD has no function that makes its state, so no checkpoint's can be loaded into it.",
        "megatron.training.training:get_megatron_optimizer",
        optimizer.with_resumable_sgd,
        when=lambda run: run.args.optimizer == "sgd",
    ),
    Patch(
        "fused-adam",
        "Without Transformer Engine or Apex, Adam is built unfused, with no option to fuse it.",
        "megatron.training.training:get_megatron_optimizer",
        optimizer.with_fused_adam,
        when=_has_torch_kernels,
    ),
    Patch(
        "batched-gradient-norm",
        "The fallback gradient norm reads each tensor's norm back to the host.",
        "megatron.core.optimizer.clip_grads:l2_norm_impl",
        optimizer.batched_l2_norm,
        when=_has_torch_kernels,
    ),
    Patch(
        "in-place-gradient-clipping",
        "The fallback gradient clipping makes a copy of each gradient.",
        "megatron.core.optimizer.clip_grads:multi_tensor_scale_impl",
        optimizer.in_place_scale,
        when=_has_torch_kernels,
    ),
    Patch(
        "compiled-rope",
        "Attention has no seam for its rotary embedding, which only Transformer Engine fuses.",
        "megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd",
        torch.compile,
        when=_has_torch_kernels,
    ),
    Patch(
        "no-logits-warm-up",
        "The kernel warm-up allocates whole logits for a loss that we do not use.",
        "megatron.training.training:warmup_training_kernels",
        returning(None),
        when=_has_torch_kernels,
    ),
    *(
        Patch(
            "no-triton",
            "Megatron uses Triton's kernels wherever Triton imports, even if none can be built.",
            f"megatron.core.{target}",
            lambda _: False,
            when=lambda run: run.lacks_triton,
        )
        for target in (
            "fusions.fused_bias_swiglu:HAVE_TRITON",
            "fusions.fused_embedding_wgrad:HAVE_TRITON",
            "fusions.fused_moe_residual_add:HAVE_TRITON",
            "fusions.fused_row_copy:HAVE_TRITON",
            "transformer.attention:HAVE_FUSED_QKV_QKNORM_ROPE",
        )
    ),
]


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
    """`save` is called with upstream's function, and then with its arguments."""
    return Patch(
        "atomic-save",
        "Checkpoints and trackers are written in place, and callbacks hear of it only afterwards.",
        "megatron.training.training:save_checkpoint",
        lambda original: functools.partial(save, original),
    )


@contextmanager
def patched(run: Situation) -> Iterator[None]:
    """Patch Megatron for one run. Inside another, only what that one lacks is added."""
    live = live_patches()
    with ExitStack() as stack:
        if run.args.device == "cpu" or run.assumes_a_cluster:
            from megatron_ext.compat import cpu

            if cpu.PATCHES[0] not in live:
                stack.enter_context(cpu.cpu_layer())
        stack.enter_context(
            applied(each for each in PATCHES if each.when(run) and each not in live)
        )
        if run.assumes_a_cluster:
            from megatron_ext.compat.assumed import assumed_libraries

            stack.enter_context(assumed_libraries())
        yield
