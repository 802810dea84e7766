"""A model's parameters, counted on the real model on the meta device."""

import re
from argparse import Namespace
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt.experimental_attention_variant_module_specs import (
    get_linear_attention_pattern,
)
from megatron.core.process_groups_config import ProcessGroupCollection

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.parsing import read_command
from megatron_ext.compat.globals import fresh_megatron
from megatron_ext.compat.patch import Situation
from megatron_ext.compat.patches import patched
from megatron_ext.errors import UsageError
from megatron_ext.job.start import prepare
from megatron_ext.launch.environment import keep_gloo_on_loopback
from megatron_ext.launch.machine import Machine
from megatron_ext.models.builder import GPTConfig
from megatron_ext.models.layers import has_experts
from megatron_ext.preflight.cluster import rewritten
from megatron_ext.rules.layout import PIPELINE_SHAPES

# None of these changes which weights a model has.
_LEFT_OUT = f"""
    {PIPELINE_SHAPES} tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size
    expert_model_parallel_size expert_tensor_parallel_size sequence_parallel global_batch_size
    rampup_batch_size step_batch_size_schedule eval_global_batch_size use_megatron_fsdp
    use_torch_fsdp2 optimizer num_distributed_optimizer_instances ckpt_format overlap_param_gather
    overlap_param_gather_with_optimizer_step defer_embedding_wgrad_compute recompute_granularity
    recompute_method recompute_num_layers recompute_modules distribute_saved_activations
    init_model_with_meta_device use_checkpoint_args layer_wise_param_layout cp_comm_type
    hierarchical_context_parallel_sizes
"""
_LINEAR = re.compile(r"layers\..*\.linear_\w+\.weight\d*$")


@dataclass(frozen=True)
class Weight:
    size: int
    is_split: bool
    """By tensor parallelism."""
    is_expert: bool
    is_trained: bool
    is_linear: bool
    """Whether it is the matrix of one of a layer's linears, which are what FP8 applies to."""


@dataclass(frozen=True)
class Inventory:
    layers: list[list[Weight]]
    embedding: list[Weight]
    head: list[Weight]
    """All that comes after the layers, without a tied table."""
    depths: list[Weight]
    """Those of multi-token prediction."""
    tied: list[Weight]

    @property
    def all(self) -> list[Weight]:
        return [w for part in (*self.layers, self.embedding, self.head, self.depths) for w in part]


def take_inventory(command: Command, rows: int) -> Inventory:
    """Of a validated command, whose embedding has `rows` rows."""
    alone: dict[str, Any] = dict.fromkeys(_LEFT_OUT.split())
    alone |= {"device": "cpu", "transformer_impl": "local" if command.args.spec else "torch"}
    if pattern := command.args.hybrid_layer_pattern:
        alone["hybrid_layer_pattern"] = pattern.replace("|", "")
        alone["hybrid_override_pattern"] = None
    single = read_command(rewritten(command, alone))
    single.opens_files = False
    single.is_only_planned = True
    configs = prepare(single, Machine(gpus=0, transformer_engine=False))
    if configs is None:
        raise UsageError(*(f"plan builds the model on the CPU, where {p}" for p in single.problems))
    model = configs.config.model
    model.vocab_size = rows
    model.should_pad_vocab = False
    transformer = model.transformer
    transformer.use_cpu_initialization = True
    transformer.perform_initialization = False
    kinds = list(range(transformer.num_layers))
    if transformer.num_moe_experts and type(model) is GPTConfig:
        # One layer of each kind stands for all, which can have thousands of experts.
        recurs = get_linear_attention_pattern(transformer)
        traits = [(int(has_experts(transformer, layer)), recurs[layer]) for layer in kinds]
        built = list(reversed(dict.fromkeys(reversed(traits))))  # MTP copies the last.
        kinds = [built.index(each) for each in traits]
        transformer.num_layers = len(built)
        transformer.moe_layer_freq, transformer.linear_attention_freq = map(
            list, zip(*built, strict=True)
        )

    parts: dict[str, list[Weight]] = defaultdict(list)
    for name, parameter in _build(model, single.args).named_parameters():
        layer = re.match(r"decoder\.layers\.(\d+)", name)
        is_split = getattr(parameter, "tensor_model_parallel", False)
        is_expert = ".experts." in name
        is_linear = bool(_LINEAR.search(name))
        weight = Weight(parameter.numel(), is_split, is_expert, parameter.requires_grad, is_linear)
        part = layer[1] if layer else name.split(".")[0]
        parts[part if layer or part in ("embedding", "mtp") else "head"].append(weight)
    tied = parts["embedding"][:1] if model.share_embeddings_and_output_weights else []
    layers = [_summed(parts[str(kind)]) for kind in kinds]
    return Inventory(layers, parts["embedding"], parts["head"], _summed(parts["mtp"]), tied)


def _summed(weights: list[Weight]) -> list[Weight]:
    sizes: dict[tuple[bool, bool, bool, bool], int] = defaultdict(int)
    for weight in weights:
        sizes[weight.is_split, weight.is_expert, weight.is_trained, weight.is_linear] += weight.size
    return [Weight(size, *kind) for kind, size in sizes.items()]


def _build(model: Any, args: Namespace) -> torch.nn.Module:
    with patched(Situation(args, is_running=False)), fresh_megatron():
        keep_gloo_on_loopback()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        parallel_state.initialize_model_parallel()
        tensor_parallel.model_parallel_cuda_manual_seed(1)
        builder = model.get_builder_cls()(model)
        with torch.device("meta"):
            chunks = [builder.build_model(ProcessGroupCollection.use_mpu_process_groups())]
            for hook in model.pre_wrap_hooks:
                chunks = hook(chunks)
    return chunks[0]
