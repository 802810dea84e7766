"""A checkpoint, held against the flags of the run that will load it."""

from argparse import Namespace
from collections.abc import Iterator
from typing import Any

from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import mtp_has_own_tables
from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.frozen_base import has_add_ons
from megatron_ext.checkpoints.parameter_order import other_order
from megatron_ext.features.retro.project import default_retro_layers
from megatron_ext.features.retro.rules import stored_retro

# What decides which weights a model has.
_SHAPE = """
    num_layers hidden_size ffn_hidden_size num_attention_heads kv_channels swiglu quick_geglu
    add_bias_linear add_qkv_bias untie_embeddings_and_output_weights qk_layernorm
    attention_output_gate multi_latent_attention num_experts
"""
_SHAPE_OF_EXPERTS = """
    moe_ffn_hidden_size moe_layer_freq moe_shared_expert_intermediate_size moe_shared_expert_gate
    moe_router_enable_expert_bias
"""
_SHAPE_OF_LATENTS = "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim"
_SHAPE_OF_RETRO = "retro_add_retriever retro_layers retro_encoder_layers retro_final_norm"
# What changes the function that the same weights compute.
_MEANING = """
    position_embedding_type rotary_base rotary_percent rotary_interleaved use_rope_scaling
    layernorm_epsilon layernorm_zero_centered_gamma squared_relu window_size softmax_type
    rope_scaling_factor rotary_seq_len_interpolation_factor rotary_scaling_factor mscale
    mscale_all_dim qk_l2_norm moe_router_topk moe_router_score_function moe_router_pre_softmax
    moe_router_topk_scaling_factor moe_router_num_groups moe_router_group_topk no_rope_freq
    activation_func_clamp_value glu_linear_offset moe_apply_probs_on_input use_mup
    mup_base_hidden_size mup_embedding_mult mup_output_mult
"""
# What the scheduler refuses to change, where the run config has it, and the flags behind it.
_SCHEDULE = {
    ("optimizer", "lr"): "--lr",
    ("optimizer", "min_lr"): "--min-lr",
    ("scheduler", "lr_decay_style"): "--lr-decay-style",
    ("scheduler", "lr_warmup_steps"): "the warm-up, in samples,",
    ("scheduler", "lr_decay_steps"): "the length of the decay, in samples,",
    ("scheduler", "wd_incr_steps"): "the run's length (--train-iters x batch size), in samples,",
    ("scheduler", "start_weight_decay"): "the initial weight decay",
    ("scheduler", "end_weight_decay"): "the final weight decay",
}


def mismatches(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    args = command.args
    for problem in _mismatches(command, config, checkpoint):
        if args.auto_resume and args.load == args.save and "--no-load-optim" in problem:
            problem += f" --auto-resume overrides that flag: use --load {args.save} this once."
        yield problem


def _mismatches(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    if getattr(checkpoint.args, "use_legacy_models", False):
        yield (
            f"{checkpoint.folder} holds a legacy model, whose weights have other names. Convert it "
            "with the tools/checkpoint/convert.py of Megatron-LM 0.17 or before."
        )
    elif checkpoint.args is not None:
        yield from _other_model(command, checkpoint, checkpoint.args)
    if checkpoint.lacks_retrieval_of(command.args) and not checkpoint.weights_only:
        yield f"{checkpoint.folder} holds a GPT. To fit Retro to it, pass --finetune."
    if checkpoint.lacks_retrieval_of(command.args) and not command.args.retro_final_norm:
        yield f"--retro-no-final-norm would drop the final norm of {checkpoint.folder}."
    if checkpoint.args and not checkpoint.weights_only and not command.args.skip_train:
        command.notices += _inexact_resume(command, checkpoint.args)
    stored = checkpoint.run_config
    has_optimizer = stored.get("checkpoint", {}).get("save_optim")
    wants_optimizer = not checkpoint.weights_only and config.checkpoint.load_optim
    if has_optimizer is False and wants_optimizer and not command.args.skip_train:
        yield f"{checkpoint.folder} has no optimizer state. Pass --no-load-optim or --finetune."
    if wants_optimizer and not command.args.skip_train:
        yield from other_order(command.args, config, checkpoint)
    if has_optimizer and wants_optimizer:
        yield from _other_optimizer(command, command.final, checkpoint)


def _inexact_resume(command: Command, stored: Namespace) -> Iterator[str]:
    args = command.args

    def changes(dests: str) -> str:
        return ", ".join(
            f"{command.flag(dest)} was {was} and is {getattr(args, dest)}"
            for dest in dests.split()
            if (was := getattr(stored, dest, getattr(args, dest))) != getattr(args, dest)
        )

    if listed := changes("seed seq_length split data_path train_data_path dataloader_type"):
        yield f"the data will not go on where it stopped: {listed}."
    if listed := changes("global_batch_size"):
        yield f"the steps change their size: {listed}."
    layout = changes("world_size tensor_model_parallel_size pipeline_model_parallel_size")
    if layout and (args.hidden_dropout or args.attention_dropout):
        yield f"dropout's random state cannot be kept, and starts from the seed: {layout}."


def _facts(args: Namespace) -> dict[str, Any]:
    """The values that decide a model's weights, without those that its other flags make moot."""
    names = _SHAPE.split()
    names += _SHAPE_OF_EXPERTS.split() if getattr(args, "num_experts", None) else []
    names += _SHAPE_OF_LATENTS.split() if getattr(args, "multi_latent_attention", None) else []
    facts = {name: getattr(args, name) for name in names if hasattr(args, name)}
    if hasattr(args, "group_query_attention"):
        grouped = args.group_query_attention
        facts["num_query_groups"] = args.num_query_groups if grouped else args.num_attention_heads
    if hasattr(args, "normalization"):
        facts["normalization"] = args.normalization.removeprefix("Lightop")
    if getattr(args, "position_embedding_type", None) == "learned_absolute":
        facts["max_position_embeddings"] = args.max_position_embeddings
    return facts


def _other_model(command: Command, checkpoint: Checkpoint, stored: Namespace) -> Iterator[str]:
    args = command.args
    ours, theirs = _facts(args), _facts(stored)
    changes = {
        name: (theirs[name], ours[name])
        for name in ours
        if theirs.get(name, ours[name]) != ours[name]
    }
    meanings = {
        name: (getattr(stored, name), getattr(args, name))
        for name in _MEANING.split()
        if getattr(stored, name, getattr(args, name)) != getattr(args, name)
    }
    if "learned_absolute" in meanings.get("position_embedding_type", ()):
        changes["position_embedding_type"] = meanings.pop("position_embedding_type")
    for name, values in _other_retro(stored, args).items():
        (changes if name in _SHAPE_OF_RETRO.split() else meanings)[name] = values
    for name, values in _other_add_ons(stored, args).items():
        (meanings if name == "lora_alpha" else changes)[name] = values
    depths = getattr(stored, "mtp_num_layers", None) or 0, args.mtp_num_layers or 0
    if depths[0] != depths[1]:  # Depths can be dropped, but not made up.
        (changes if depths[0] < depths[1] else meanings)["mtp_num_layers"] = depths
    if all(depths) and _own_tables(stored) != _own_tables(args):
        changes["share_mtp_embedding_and_output_weight"] = _own_tables(args), _own_tables(stored)

    def listed(differences: dict[str, Any]) -> str:
        return ", ".join(
            f"{name} ({command.flag(name)}) is {was} there and {now} here"
            for name, (was, now) in differences.items()
        )

    on_purpose = args.moe_use_upcycling or command.changed("dist_ckpt_strictness")
    if changes and not on_purpose:
        yield (
            f"{checkpoint.folder} holds another model: {listed(changes)}. "
            "--use-checkpoint-args takes the flags that you leave out from the checkpoint, "
            "and --dist-ckpt-strictness log_all loads what fits."
        )
    elif changes or meanings:
        command.notices.append(
            f"this run differs from {checkpoint.folder}: {listed(changes | meanings)}."
        )


def _other_retro(stored: Namespace, args: Namespace) -> dict[str, tuple[Any, Any]]:
    theirs, ours = stored_retro(stored), stored_retro(args)
    if not (theirs and ours):
        return {"retro_add_retriever": (True, False)} if theirs else {}
    for values, model in ((theirs, stored), (ours, args)):
        layers = values["retro_layers"] or default_retro_layers(model.num_layers)
        values.update(retro_layers=sorted(set(layers)), retro_project_dir=None)
    return {name: (theirs[name], ours[name]) for name in ours if theirs[name] != ours[name]}


def _other_add_ons(stored: Namespace, args: Namespace) -> dict[str, tuple[Any, Any]]:
    def facts(model: Namespace) -> dict[str, Any]:
        lora = model.lora_rank, model.lora_alpha, sorted(set(model.lora_targets))
        names = ("lora_rank", "lora_alpha", "lora_targets")
        found = dict(zip(names, lora, strict=True)) if model.lora_rank else {}
        return found | (getattr(model, "prompt_tuning", None) or {})

    theirs, ours = facts(stored) if has_add_ons(stored) else {}, facts(args)
    return {name: (was, ours.get(name)) for name, was in theirs.items() if was != ours.get(name)}


def _own_tables(args: Namespace) -> bool:
    return hasattr(args, "num_nextn_predict_layers") and mtp_has_own_tables(args)


def _other_optimizer(
    command: Command, config: PretrainConfigContainer, checkpoint: Checkpoint
) -> Iterator[str]:
    args, stored = command.args, checkpoint.run_config
    if not (args.override_opt_param_scheduler or args.use_checkpoint_opt_param_scheduler):
        changes = [
            f"{name} was {stored[section][field]} and is {now}"
            for (section, field), name in _SCHEDULE.items()
            if stored.get(section, {}).get(field, now := getattr(getattr(config, section), field))
            != now
        ]
        if changes and not args.skip_train:
            yield (
                f"the schedule differs from {checkpoint.folder}'s: {'; '.join(changes)}. Pass "
                "--override-opt-param-scheduler to go on with the new one, or "
                "--use-checkpoint-opt-param-scheduler to keep the old."
            )

    if (kind := stored.get("optimizer", {}).get("optimizer", args.optimizer)) != args.optimizer:
        yield f"{checkpoint.folder} was saved with --optimizer {kind}. Pass --no-load-optim."
    elif kind == "sgd" and args.use_distributed_optimizer:
        yield (
            "megatron-core 0.21 cannot load SGD's state into the distributed optimizer. Resume "
            "with --load and --no-load-optim."
        )
    was_sharded = stored.get("optimizer", {}).get("use_distributed_optimizer")
    if was_sharded is not None and was_sharded != config.optimizer.use_distributed_optimizer:
        yield (
            f"{checkpoint.folder} was saved with{'' if was_sharded else 'out'} "
            "--use-distributed-optimizer. Do the same, or start afresh with --no-load-optim."
        )
    model = stored.get("model", {}).get("transformer", {})
    sizes = ["tensor_model_parallel_size", "pipeline_model_parallel_size"]
    if args.num_experts:
        sizes += ["expert_model_parallel_size", "expert_tensor_parallel_size"]
    moved = [name for name in sizes if model.get(name, getattr(args, name)) != getattr(args, name)]
    reshardable = stored["checkpoint"].get("dist_ckpt_optim_fully_reshardable")
    if moved and was_sharded and not reshardable and args.ckpt_format == "torch_dist":
        yield (
            f"{checkpoint.folder}'s optimizer state fits only {command.flag(moved[0])} "
            f"{model[moved[0]]}. Pass --no-load-optim, or first save once in that layout with "
            "--dist-ckpt-optim-fully-reshardable."
        )
