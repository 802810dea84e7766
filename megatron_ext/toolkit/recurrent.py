"""What GPTs and hybrid models share for their recurrent layers: kernels, and toy sizes."""

from collections.abc import Iterator
from typing import Any

from megatron_ext.arguments.command import Command
from megatron_ext.launch.machine import Machine
from megatron_ext.rules.hardware import turn_off

# Only upstream's own layer has these.
_NOT_IN_OURS = """
    context_parallel_size gdn_pre_gated_delta_rule_fusion gdn_gated_output_norm_fusion
    delay_wgrad_compute
"""
_TOY_SIZES = {
    "M": {"mamba_num_heads": 4, "mamba_head_dim": 8, "mamba_num_groups": 2, "mamba_state_dim": 8},
    "G": {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    },
}


def choose_delta_kernel(command: Command, machine: Machine) -> bool:
    """Returns whether the layer is ours. Upstream's needs both libraries."""
    args = command.args
    if args.device == "cuda" and machine.has("fla"):
        return args.transformer_impl == "torch"
    if command.user_wrote("gdn_kernel_backend") and args.gdn_kernel_backend != "torch":
        turn_off(command, "gdn_kernel_backend", "a GPU and flash-linear-attention")
    elif args.device == "cuda" and not command.user_wrote("gdn_kernel_backend"):
        command.notices.append("with flash-linear-attention, gated delta layers would be faster.")
    args.gdn_kernel_backend = "torch"
    return True


def delta_kernel_problems(command: Command) -> Iterator[str]:
    """For our layer."""
    args = command.args
    subject = "gated delta layers, without Transformer Engine and flash-linear-attention"
    yield from command.refusing(_NOT_IN_OURS, subject)
    if "gdn_norm_out" in (args.recompute_modules or ()):
        yield f"--recompute-modules gdn_norm_out is not supported by {subject}. Use gdn."
    if args.gdn_kernel_backend == "transformer_engine":
        yield f"{command.spell('gdn_kernel_backend')} needs --transformer-impl transformer_engine."


def shrink_recurrent_layers(toy: Any) -> None:
    """For a rehearsal: few and small heads, and none of what only upstream's layers have."""
    pattern = toy.args.hybrid_layer_pattern or "G"
    for symbol, sizes in _TOY_SIZES.items():
        toy.changes |= sizes if symbol in pattern else {}
    toy.leave_out(f"{_NOT_IN_OURS} gdn_kernel_backend cp_comm_type")
