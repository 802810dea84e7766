"""Flags that would do nothing in this command. Each gets a notice, so none is ignored unseen."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Facts, flag_of


def _positions(args: Namespace, *kinds: str) -> bool:
    return args.position_embedding_type in kinds or (
        "rope" in kinds and args.use_rotary_position_embeddings
    )


# For upstream's flags; our own options have this on their fields.
# What is needed, how to tell, and the dests that need it. A final _ stands for all that begin so.
_NEEDS: list[tuple[str, Callable[[Namespace], object], str]] = [
    (
        "--position-embedding-type rope",
        lambda args: _positions(args, "rope", "yarn") or args.multi_latent_attention,
        "rotary_base rotary_percent rotary_interleaved rotary_seq_len_interpolation_factor "
        "use_rope_scaling no_rope_freq",
    ),
    ("--use-rope-scaling", lambda args: args.use_rope_scaling, "rope_scaling_factor"),
    ("--position-embedding-type yarn", lambda args: _positions(args, "yarn"), "yarn_"),
    (
        "YaRN (--position-embedding-type yarn, or --multi-latent-attention)",
        lambda args: _positions(args, "yarn") or args.multi_latent_attention,
        "rotary_scaling_factor mscale mscale_all_dim",
    ),
    (
        "--multi-latent-attention",
        lambda args: args.multi_latent_attention,
        "q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim "
        "original_max_position_embeddings",
    ),
    ("--window-size", lambda args: args.window_size, "window_attn_skip_freq"),
    ("--num-experts", lambda args: args.num_experts, "moe_"),
    ("--hybrid-layer-pattern", lambda args: args.hybrid_layer_pattern, "mamba_"),
    ("--use-mup", lambda args: args.use_mup, "mup_"),
    (
        "--mtp-num-layers or --num-nextn-predict-layers",
        lambda args: args.mtp_num_layers,
        "mtp_loss_scaling_factor mtp_detach_heads mtp_use_repeated_layer",
    ),
    (
        "--recompute-granularity full",
        lambda args: args.recompute_granularity == "full",
        "recompute_num_layers recompute_method",
    ),
    (
        "--recompute-granularity selective",
        lambda args: args.recompute_granularity == "selective" or args.recompute_activations,
        "recompute_modules",
    ),
    ("--context-parallel-size", lambda args: args.context_parallel_size > 1, "cp_comm_type"),
    (
        "--use-megatron-fsdp",
        lambda args: args.use_megatron_fsdp,
        "data_parallel_sharding_strategy outer_dp_sharding_strategy megatron_fsdp_",
    ),
    (
        "--fp8-format",
        lambda args: args.fp8 or args.fp4,
        "fp8_recipe fp8_margin fp8_amax_ fp8_wgrad first_last_layers_bf16",
    ),
    (
        "--fp16",
        lambda args: args.fp16,
        "initial_loss_scale min_loss_scale loss_scale_window hysteresis",
    ),
    ("--optimizer adam", lambda args: args.optimizer not in ("sgd", "lion"), "adam_"),
    ("--optimizer sgd", lambda args: args.optimizer == "sgd", "sgd_momentum"),
    ("--optimizer muon", lambda args: "muon" in args.optimizer, "muon_"),
    ("--lr-decay-style WSD", lambda args: args.lr_decay_style == "WSD", "lr_wsd_"),
    (
        "--save",
        lambda args: args.save,
        "save_interval save_retain_interval async_save no_save_optim no_save_rng",
    ),
    (
        "--load",
        lambda args: args.load or args.pretrained_checkpoint,
        "no_load_optim no_load_rng ckpt_step override_opt_param_scheduler "
        "use_checkpoint_opt_param_scheduler",
    ),
    (
        "--tensorboard-dir",
        lambda args: args.tensorboard_dir or args.wandb_project,
        "tensorboard_log_interval tensorboard_queue_size log_timers_to_tensorboard "
        "log_validation_ppl_to_tensorboard log_memory_to_tensorboard log_world_size_to_tensorboard",
    ),
    ("--wandb-project", lambda args: args.wandb_project, "wandb_"),
    ("--manual-gc", lambda args: args.manual_gc, "manual_gc_interval"),
    (
        "--profile",
        lambda args: args.profile,
        "profile_step_ profile_ranks use_pytorch_profiler pytorch_profiler_",
    ),
    ("--fim-data", lambda args: args.fim_data, "fim_"),
    (
        "--transformer-impl local or transformer_engine, since torch has its own fused loss",
        lambda args: args.transformer_impl != "torch",
        "cross_entropy_loss_fusion cross_entropy_fusion_impl fp16_lm_cross_entropy",
    ),
]

# Declared by upstream, and never read in a GPT's training.
_NEVER_READ = """
    use_flash_attn openai_gelu onnx_safe vocab_extra_ids mask_prob short_seq_prob sample_rate
    exit_signal_handler_for_dataloader dist_ckpt_save_pre_mcore_014 enable_full_sharding_in_hsdp
    bert_ decoder_seq_length decoder_num_layers relative_attention_ max_tokens_to_oom
    output_bert_embeddings inference_dynamic_ inference_max_ inprocess_ langrl_ dino_
    num_classes img_ num_channels patch_dim classes_fraction data_per_class_fraction head_lr_mult
    vision_backbone_type swin_backbone_type mask_type mask_factor iter_per_epoch
    deprecated_use_mcore_models use_dist_ckpt_deprecated dist_ckpt_format_deprecated
"""


def idle_flags(command: Command) -> Iterator[str]:
    written = [
        dest
        for dest, setting in command.settings.items()
        if setting.is_written and command.changed(dest) and dest not in command.task.serves.split()
    ]
    by_reason: dict[str, list[str]] = defaultdict(list)
    for needed, is_met, names in _NEEDS:
        if not is_met(command.args):
            by_reason[f"without {needed}"] += _among(written, names)
    for dest in written:
        needs = command.facts.get(dest, Facts()).needs
        if needs and not any(_is_met(command, need) for need in needs):
            by_reason[f"without {_any_of(needs)}"].append(dest)
    by_reason["on a GPT in megatron-core 0.21"] = _among(written, _NEVER_READ)
    by_reason[f"under --task {command.task.task_name}"] = _among(written, "rl_ grpo_")

    for reason, dests in by_reason.items():
        if flags := [command.flag(dest) for dest in written if dest in dests]:
            yield f"{', '.join(flags)} {'has' if len(flags) == 1 else 'have'} no effect {reason}."


def is_idle(args: Namespace, dest: str) -> bool:
    return any(_among([dest], names) and not is_met(args) for _, is_met, names in _NEEDS)


def _among(dests: list[str], names: str) -> list[str]:
    prefixes = tuple(name for name in names.split() if name.endswith("_"))
    return [dest for dest in dests if dest in names.split() or dest.startswith(prefixes)]


def _is_met(command: Command, need: str) -> bool:
    dest, _, wanted = need.partition("=")
    value = getattr(command.args, dest)
    return value == wanted if wanted else bool(value)


def _any_of(needs: tuple[str, ...]) -> str:
    *others, last = (flag_of(need).replace("=", " ") for need in needs)
    return f"{', '.join(others)} or {last}" if others else last
