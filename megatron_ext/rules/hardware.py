"""Fits a command to a machine. Defaults adapt, and typed flags never change silently."""

import os
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megatron_ext.arguments import connections
from megatron_ext.arguments.command import Command
from megatron_ext.compat import devices
from megatron_ext.errors import Problem
from megatron_ext.launch.address import spans_nodes
from megatron_ext.launch.machine import Machine

# Switches that change how a model is computed but not which model it is, by what they need.
# Without that they are refused, or, under --device cpu, turned off with a notice.
_NEED_A_GPU = """
    cuda_graph_impl cuda_graph_modules cuda_graph_scope_deprecated enable_cuda_graph
    external_cuda_graph optimizer_cuda_graph inference_cuda_graph_scope nccl_ub use_sharp
    sharp_enabled_group fsdp_manual_registration nccl_communicator_config_path
    high_priority_stream_groups high_priority_a2a_comm_stream optimizer_cpu_offload
    use_ring_exchange_p2p moe_enable_deepep moe_shared_expert_overlap log_energy log_straggler
    log_memory_to_tensorboard log_device_memory_used record_memory_history gpu_sniff_test_interval
    nvtx_ranges flight_recorder_dump_path pipeline_model_parallel_comm_backend
"""
_NEED_TE_INSTALLED = """
    moe_permute_fusion moe_router_fusion use_precision_aware_optimizer main_grads_dtype
    main_params_dtype exp_avg_dtype exp_avg_sq_dtype te_rng_tracker
"""
_FP8 = "fp8 fp8_recipe first_last_layers_bf16"
_NEED_TE_LAYERS = """
    fp4 fp8_param_gather fp4_param_gather fp8_output_proj
    cross_entropy_mxfp8_grad te_precision_config_file moe_router_padding_for_quantization
    moe_router_padding_for_fp8 tp_comm_overlap symmetric_ar_type delay_wgrad_compute
    overlap_moe_expert_parallel_comm overlap_dispatch_backward_with_experts_wgrad
    fine_grained_activation_offloading offload_modules cpu_offloading_num_layers
    use_te_activation_func use_transformer_engine_op_fuser fused_residual_rmsnorm
    use_grouped_gemm_for_dense_mlp use_grouped_gemm_for_shared_expert moe_use_grouped_tensor
    moe_single_grouped_weight moe_single_grouped_bias moe_paged_stash moe_megakernel_backend
    mla_down_proj_fusion flash_attention_version batch_invariant_mode log_max_attention_logit
    logit_dtype tensor_parallel_num_weight_shards expert_tensor_parallel_num_weight_shards
    tensor_parallel_num_sequence_shards
"""
_NEED_TRITON = "moe_permute_fusion batch_invariant_mode moe_ep_invariant_combine"
_NEED_A_PACKAGE = {
    "enable_ft_package": "nvidia_resiliency_ext",
    "enable_msc": "multistorageclient",
    "use_gigatoken": "gigatoken",
}
# Choices that only a GPU can run, and the CPU's counterpart.
_GPU_CHOICES = {
    "distributed_backend": ({"nccl"}, "gloo"),
    "transformer_impl": ({"transformer_engine", "inference_optimized"}, "torch"),
    "moe_token_dispatcher_type": ({"flex"}, "alltoall"),
    "cross_entropy_fusion_impl": ({"te", "liger"}, "native"),
}

_RUN_IT_HERE = "Leave it out, or pass --device cpu to run this command on the CPU without it."


def fit_to_machine(command: Command, machine: Machine) -> None:
    """Settle `device` and `transformer_impl`, and everything that follows from them."""
    args = command.args
    _choose_device(command, machine)
    if machine.transformer_engine and args.device != "cpu":
        command.set_default(transformer_impl="transformer_engine")
    else:
        command.set_default(transformer_impl="local" if args.spec else "torch")
    for dest, lack, replacement in _unavailable(command, machine):
        turn_off(command, dest, lack, replacement)
    for feature in command.active:
        feature.fit(machine)
    if swapped := [" ".join(pair) for pair in command.swapped.items()]:
        command.notices.append("--device cpu swapped: " + ", ".join(swapped))
    _adapt_defaults(command, machine)


def turn_off(command: Command, dest: str, lack: str, replacement: str | None = None) -> None:
    """A typed flag lacks something here. That is an error, unless --device cpu was typed too."""
    if "cpu" in command.words_for(["device"]):
        command.swapped[command.spell(dest)] = f"-> {replacement}" if replacement else "off"
    else:
        on_cpu = command.args.device == "cpu"
        way_out = _RUN_IT_HERE if on_cpu else "Leave it out, or see docs/hardware.md."
        command.problems.append(Problem(f"{command.spell(dest)} needs {lack}. {way_out}", dest))
    command.drop(dest)
    if replacement:
        setattr(command.args, dest, replacement)


def _choose_device(command: Command, machine: Machine) -> None:
    args = command.args
    if args.device == "cpu":
        if machine.transformer_engine and not machine.assumed:
            command.problems.append(
                "--device cpu came too late: Megatron has already loaded Transformer Engine. "
                "Give it on the command line, or hide the GPUs with CUDA_VISIBLE_DEVICES=''."
            )
        return
    if machine.unusable_gpus:
        command.problems.append(
            f"this machine has GPUs, but torch {torch.__version__} cannot use them: "
            f"{machine.unusable_gpus}. See docs/hardware.md for its CUDA 12 wheels, or pass "
            "--device cpu."
        )
    elif not machine.gpus and args.device == "cuda":
        command.problems.append(
            "--device cuda: torch finds no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES."
        )
    elif not machine.gpus and spans_nodes(args.dist_url, args.world_size, os.environ):
        command.problems.append(
            f"this job spans several nodes, and {os.uname().nodename} has no GPU that torch can "
            "use. Check its driver with nvidia-smi, or pass --device cpu to train on CPUs."
        )
    elif 0 < machine.gpus <= args.local_rank and not (
        args.external_gpu_device_mapping or machine.assumed
    ):
        command.problems.append(
            f"local rank {args.local_rank} has no GPU: this process sees {machine.gpus}. Start "
            "fewer processes per node, or pass --external-gpu-device-mapping if the scheduler "
            "gives each its own."
        )
    args.device = "cuda" if machine.gpus else "cpu"


def _unavailable(command: Command, machine: Machine) -> Iterator[tuple[str, str, str | None]]:
    """Each typed flag that cannot work here, what it lacks, and the value that can replace it."""
    args = command.args
    cpu = args.device == "cpu"
    has_te = machine.transformer_engine and not cpu
    for dest, (choices, replacement) in _GPU_CHOICES.items():
        if command.given(dest) and getattr(args, dest) in choices:
            if cpu:
                yield dest, "a GPU, and torch finds none", replacement
            elif not has_te and getattr(args, dest) in ("transformer_engine", "te"):
                yield dest, "Transformer Engine, which is not installed", replacement

    if args.parallel_linear_impl == "flux" and not machine.has("flux"):
        lack = "ByteDance's Flux, which is not installed; --parallel-linear-impl overlap does not"
        yield "parallel_linear_impl", lack, "overlap"

    lacks: dict[str, str] = {}
    if cpu:
        lacks |= dict.fromkeys(_NEED_A_GPU.split(), "a GPU, and torch finds none")
    if not has_te:
        needs_te = (_NEED_TE_INSTALLED + _NEED_TE_LAYERS).split()
        lacks |= dict.fromkeys(needs_te, "a GPU with Transformer Engine")
    elif args.transformer_impl in ("torch", "local"):
        lacks |= dict.fromkeys(_NEED_TE_LAYERS.split(), "--transformer-impl transformer_engine")
    if cpu:
        lacks |= dict.fromkeys(_FP8.split(), "a GPU, and torch finds none")
    elif args.transformer_impl == "local":
        lacks |= dict.fromkeys(_FP8.split(), "--transformer-impl transformer_engine or torch")
    if machine.lacks_triton(args.device):
        lack = f"Triton's kernels, and there is no {machine.missing_compiler(args.device)}"
        lacks |= dict.fromkeys(_NEED_TRITON.split(), lack)
    for dest, package in _NEED_A_PACKAGE.items():
        if command.changed(dest) and not machine.has(package):
            lacks[dest] = f"the package {package.replace('_', '-')}, which is not installed"
    yield from ((dest, lack, None) for dest, lack in lacks.items() if command.changed(dest))


def _adapt_defaults(command: Command, machine: Machine) -> None:
    args = command.args
    cpu = args.device == "cpu"

    def has_apex(extension: str) -> bool:
        return not cpu and machine.has(extension)

    if cpu:
        # Loader processes would take cores from the ranks.
        command.set_default(distributed_backend="gloo", num_workers=0, pin_memory=False)
    if args.use_torch_fsdp2 or not has_apex("fused_weight_gradient_mlp_cuda"):
        command.set_default(gradient_accumulation_fusion=False)
    if not has_apex("scaled_masked_softmax_cuda"):
        command.set_default(masked_softmax_fusion=False)
    if args.transformer_impl in ("torch", "local"):
        command.set_default(apply_rope_fusion=False)
        if args.num_experts:  # Experts that run one after another have no fused GELU.
            command.set_default(bias_gelu_fusion=False)
        if args.normalization != "LayerNorm" or not has_apex("fused_layer_norm_cuda"):
            command.set_default(no_persist_layer_norm=True)
    if args.transformer_impl == "transformer_engine" and args.num_experts and args.add_bias_linear:
        # Upstream's experts refuse these two defaults of its own.
        if not (args.swiglu or args.quick_geglu):
            command.set_default(bias_gelu_fusion=False)
        if args.moe_grouped_gemm:
            command.set_default(bias_dropout_fusion=False)
    if args.multi_latent_attention and not _can_fuse_latent_rope(args, machine):
        command.set_default(apply_rope_fusion=False)
    if args.transformer_impl == "torch":
        args.create_attention_mask_in_dataloader = False
    elif args.transformer_impl == "transformer_engine":
        # TE ignores the dense mask, which is 64 MiB for each sample of 8K tokens.
        may_be_read = command.has_callers_step or args.spec or args.experimental_attention_variant
        if command.task.packs_documents or args.use_varlen_dataset or not may_be_read:
            command.set_default(create_attention_mask_in_dataloader=False)


def _can_fuse_latent_rope(args: Namespace, machine: Machine) -> bool:
    """That kernel is Triton's, only for YaRN, and only for heads of a power of two."""
    sizes = (args.qk_head_dim, args.qk_pos_emb_head_dim, args.v_head_dim)
    fits = all(size.bit_count() == 1 for size in sizes)
    return fits and args.rope_type != "rope" and not machine.lacks_triton(args.device)


@contextmanager
def with_connections(command: Command, machine: Machine) -> Iterator[None]:
    """For upstream's validation, which insists on a CUDA_DEVICE_MAX_CONNECTIONS of its liking."""
    args, name = command.args, connections.VARIABLE
    is_real = args.device == "cuda" and not machine.assumed
    if is_real and (name in os.environ or devices.generation() >= devices.BLACKWELL):
        yield
        return
    if args.use_megatron_fsdp or args.use_torch_fsdp2:
        os.environ[name] = "8"  # CUDA's own default.
    elif connections.upstream_wants_one(vars(args)):
        os.environ[name] = "1"
    gains = connections.gains_from_one(vars(args))
    if is_real and gains:
        command.notices.append(
            f"CUDA had started before {name}=1 could be set, so tensor and context parallelism "
            "may overlap less. Export it before the run."
        )
    try:
        yield
    finally:
        if is_real and not gains:
            os.environ.pop(name, None)
