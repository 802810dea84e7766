"""`--use-checkpoint-args`: the checkpoint beats the defaults, and the user beats the checkpoint."""

import copy
import io
from argparse import Namespace
from contextlib import redirect_stdout
from pathlib import Path

from megatron.training.checkpointing import checkpoint_exists, load_args_from_checkpoint

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.settings import CHECKPOINT
from megatron_ext.checkpoints.folders import step_to_load
from megatron_ext.compat.storages import on_the_host
from megatron_ext.features.retro.rules import stored_retro
from megatron_ext.rules.upstream import blaming_the_flags

# Parts of the architecture that upstream stores and does not restore.
_ALSO_RESTORED = """
    layernorm_epsilon layernorm_zero_centered_gamma qk_layernorm qk_l2_norm quick_geglu
    window_size window_attn_skip_freq no_rope_freq softmax_type attn_logit_softcapping
    attention_output_gate use_rope_scaling
    rope_scaling_factor rotary_seq_len_interpolation_factor rope_type rotary_scaling_factor mscale
    mscale_all_dim original_max_position_embeddings yarn_original_max_position_embeddings
    yarn_beta_fast yarn_beta_slow multi_latent_attention q_lora_rank kv_lora_rank qk_head_dim
    qk_pos_emb_head_dim v_head_dim moe_router_num_groups moe_router_group_topk
    moe_shared_expert_gate make_vocab_size_divisible_by num_nextn_predict_layers
    share_mtp_embedding_and_output_weight bias_gelu_fusion yarn_correction_range_round_to_int
    extra_vocab_size hf_origin activation_func_clamp_value glu_linear_offset softmax_scale
    moe_apply_probs_on_input moe_router_dtype use_mup mup_base_hidden_size mup_base_head_dim
    mup_embedding_mult mup_output_mult mup_attn_scale_power lora_rank lora_alpha lora_dropout
    lora_targets prompt_tuning
"""
_TOKENIZER_FILES = """
    vocab_file merge_file vocab_size eod_token special_tokens tiktoken_num_special_tokens
    tokenizer_hf_no_include_special_tokens tokenizer_sentencepiece_legacy
    tokenizer_sentencepiece_ignore_extra_whitespaces
"""


def read_stored_args(args: Namespace, dest: str) -> tuple[Namespace, Namespace | None]:
    """`args` as upstream would restore them from the folder `dest`, and all that it stores."""
    restored, root = copy.copy(args), getattr(args, dest)
    if checkpoint_exists(root):
        restored.ckpt_step = step_to_load(root, args.ckpt_step, [])
    with redirect_stdout(io.StringIO()), on_the_host():
        result = load_args_from_checkpoint(restored, load_arg=dest)
    restored.ckpt_step = args.ckpt_step
    return restored, result[1] if isinstance(result, tuple) else None


def tokenizer_paths(stored: Namespace, root: str) -> dict[str, str]:
    """Where the tokenizer's files are now, by dest, if the checkpoint in `root` carries them."""
    own = Path(root, "tokenizer").absolute()
    was = Path(getattr(stored, "tokenizer_model", None) or "")
    if hasattr(stored, "hf_origin") and was.name == own.name and own.is_dir():
        return {"tokenizer_model": str(own)}
    return {}


def apply_checkpoint_args(command: Command) -> None:
    args = command.args
    folders = [dest for dest in ("load", "pretrained_checkpoint") if getattr(args, dest)]
    restored, stored = args, None
    for dest in folders:
        with blaming_the_flags(command):
            restored, stored = read_stored_args(args, dest)
        if stored is not None:
            break
    if stored is None:
        where = " or ".join(map(command.spell, folders))
        complete = args.num_layers and args.hidden_size
        report = command.notices if folders and complete else command.problems
        report.append(
            f"--use-checkpoint-args found no checkpoint in {where}."
            if folders
            else "--use-checkpoint-args needs --load or --pretrained-checkpoint."
        )
        return

    is_on_base = args.base_checkpoint and hasattr(stored, "frozen_base")
    moved = tokenizer_paths(stored, args.base_checkpoint if is_on_base else getattr(args, dest))
    same_tokenizer = args.use_tokenizer_model_from_checkpoint_args and not (
        command.given("tokenizer_type") or command.given("tokenizer_model")
    )
    for dest in (_ALSO_RESTORED + (_TOKENIZER_FILES if same_tokenizer else "")).split():
        if hasattr(stored, dest):
            setattr(restored, dest, getattr(stored, dest))
    if args.bf16 or args.fp16:
        restored.fp32_residual_connection = getattr(stored, "fp32_residual_connection", False)
    vars(restored).update(stored_retro(stored))
    if same_tokenizer:
        vars(restored).update(moved)
    for dest, value in vars(restored).items():
        if value != getattr(args, dest, None) and not command.has_say(dest):
            command.choose(dest, value, CHECKPOINT)
    # The values are settings now. Read again, the checkpoint would undo a switch that is off.
    command.settings.pop("use_checkpoint_args", None)
