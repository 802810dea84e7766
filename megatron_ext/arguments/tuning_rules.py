"""The defaults that follow from a way of fine-tuning, and what each can be combined with."""

import os
from collections.abc import Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.errors import collecting
from megatron_ext.features.lora.peft import apply_peft_config

_FSDP = "use_megatron_fsdp use_torch_fsdp2 "
_ONE_STAGE = "pipeline_model_parallel_size context_parallel_size sequence_parallel "
# Each feature, and the dests that it cannot have.
_LIMITS = {
    "lora_rank": _FSDP
    + """
        retro_add_retriever freeze_all_layers freeze_base_model_for_mtp attention_output_gate
        use_transformer_engine_op_fuser use_grouped_gemm_for_dense_mlp fp8_param_gather
        experimental_attention_variant moe_use_upcycling ckpt_format non_persistent_ckpt_type
    """,
    "ema_decay": _FSDP
    + "use_precision_aware_optimizer optimizer_cpu_offload fp8_param_gather freeze_all_layers",
    "predict_with_generate": _FSDP + _ONE_STAGE + "mock_data",
    "classes": _FSDP
    + _ONE_STAGE
    + """
        sft lora_rank retro_add_retriever data_path mock_data ckpt_format logits_load_directory
        logits_save_directory rampup_batch_size step_batch_size_schedule full_validation
        train_samples eval_iters train_data_path valid_data_path test_data_path
    """,
}
_STEPS_IN_A_SHARD = 100


def adapt_to_tuning(command: Command) -> None:
    args = command.args
    if args.lora_load and command.opens_files:
        with collecting(command.problems):
            apply_peft_config(command)
    if args.lora_rank and args.lora_alpha is None:
        args.lora_alpha = 2.0 * args.lora_rank
    if args.sft and not args.ddp_average_in_collective:
        command.adapt(calculate_per_token_loss=True)  # Micro-batches differ in their answers' size.
    if args.chat_template:  # An export looks for it, from any folder.
        args.chat_template = os.path.abspath(args.chat_template)
    if args.predict_with_generate:
        command.adapt(transformer_impl="torch")
    if args.logits_save_directory:  # Its outputs stay in memory until a save.
        progress = os.path.join(args.logits_save_directory, "progress")
        command.adapt(save=progress, save_interval=_STEPS_IN_A_SHARD)


def tuning_problems(command: Command) -> Iterator[str]:
    args = command.args
    for feature, others in _LIMITS.items():
        name = "ptune" if feature == "classes" else command.flag(feature)
        for dest in others.split() if getattr(args, feature, None) else []:
            if command.changed(dest):
                yield f"{name} does not support {command.spell(dest)}."
    if args.lora_rank:
        yield from _lora_problems(command)
    is_ptune = "classes" in command.actions
    if (args.predict_with_generate or is_ptune) and args.transformer_impl != "torch":
        yield f"{'ptune' if is_ptune else 'generating'} needs --transformer-impl torch."
    if getattr(args, "prompt_tuning", None) and not (is_ptune or args.skip_train):
        yield "that checkpoint is a classifier. megatron-ext ptune continues it."
    distills = args.logits_save_directory or args.logits_load_directory
    if distills and args.sft and args.context_parallel_size > 1:
        yield "distillation on --sft data does not support --context-parallel-size."
    if args.predict_with_generate and not args.sft:
        yield "--predict-with-generate needs --sft."
    if args.use_ema and not (args.load or args.pretrained_checkpoint):
        yield "--use-ema needs --load or --pretrained-checkpoint."


def _lora_problems(command: Command) -> Iterator[str]:
    args, targets = command.args, set(command.args.lora_targets)
    if not (args.load or args.pretrained_checkpoint):
        yield "--lora-rank needs a model to adapt: give --pretrained-checkpoint."
    if targets & {"q", "k", "v"}:
        groups = args.num_query_groups if args.group_query_attention else args.num_attention_heads
        if args.multi_latent_attention:
            yield "latent attention has no q, k or v to adapt. Use --lora-targets o fc1 fc2."
        elif (groups or args.tensor_model_parallel_size) < args.tensor_model_parallel_size:
            yield "LoRA on q, k or v needs a query group for each tensor-parallel rank."
    pattern = args.moe_layer_freq
    has_dense = not args.num_experts or (0 in pattern if isinstance(pattern, list) else pattern > 1)
    if not has_dense and targets <= {"fc1", "fc2"}:
        yield f"{command.spell('lora_targets')}: all MLPs are experts, which get no adapters."
