"""The layouts in which a job fits, ranked by a model of its step time."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron_ext.preflight.planning.memory import PlannedJob
from megatron_ext.rules.layout import PIPELINE_SHAPES
from megatron_ext.toolkit.configs import changed

_BEST_EFFICIENCY = 0.6
_TOKENS_AT_HALF_EFFICIENCY = 1024
_FP8_SPEED_UP = 2
_MICRO_BATCHES = (1, 2, 4, 8, 16)
_FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
_RECOMPUTE = ("recompute_modules", "recompute_activations", *_FULL)


@dataclass(frozen=True)
class Cluster:
    usable_bytes: float
    gpus_per_node: int
    flops: float
    """One device's, per second."""
    node_bandwidth: float
    network_bandwidth: float

    def seconds(self, size: float, span: int) -> float:
        """To send `size` bytes among ranks that lie within `span` neighbours."""
        return size / (
            self.node_bandwidth if span <= self.gpus_per_node else self.network_bandwidth
        )


@dataclass(frozen=True)
class Layout:
    changes: dict[str, Any]
    """By dest."""
    peak: int
    seconds: float


def _powers_of_two(*multiples: int) -> list[int]:
    """Those that divide each of `multiples`."""
    common = math.gcd(*multiples)
    return [2**n for n in range(common.bit_length()) if common % 2**n == 0]


def _ends(layers: int, stages: int) -> tuple[int | None, int | None] | None:
    """The layers of the first and last stage, if the others can then have equally many."""
    if layers % stages == 0:
        return None, None
    rest = layers - (stages - 2) * math.ceil(layers / stages)
    return (rest - rest // 2, rest // 2) if rest >= 2 else None


def _choices(job: PlannedJob, cluster: Cluster) -> Iterator[dict[str, Any]]:
    config, world, length = job.config, job.args.world_size, job.sizes.length
    heads = config.num_query_groups, config.ffn_hidden_size, job.sizes.vocabulary, length
    for tensor in _powers_of_two(world, cluster.gpus_per_node, *heads):
        depths = (n for n in range(1, config.num_layers + 1) if world // tensor % n == 0)
        for stages in filter(lambda n: _ends(config.num_layers, n), depths):
            first, last = _ends(config.num_layers, stages) or (None, None)
            contexts = _powers_of_two(world // tensor // stages, max(1, length // tensor // 2), 16)
            experts = _powers_of_two(world // stages, config.num_moe_experts or 1)
            for context, expert, batch in itertools.product(contexts, experts, _MICRO_BATCHES):
                if job.args.global_batch_size % (world // tensor // stages // context * batch):
                    continue
                yield {
                    "tensor_model_parallel_size": tensor,
                    "sequence_parallel": tensor > 1,
                    "pipeline_model_parallel_size": stages,
                    "decoder_first_pipeline_num_layers": first,
                    "decoder_last_pipeline_num_layers": last,
                    "context_parallel_size": context,
                    "expert_model_parallel_size": expert,
                    "expert_tensor_parallel_size": 1 if config.num_moe_experts else None,
                    "micro_batch_size": batch,
                }


def _in_layout(job: PlannedJob, choice: dict[str, Any]) -> PlannedJob:
    config = changed(
        job.config,
        **choice,
        num_layers_in_first_pipeline_stage=choice["decoder_first_pipeline_num_layers"],
        num_layers_in_last_pipeline_stage=choice["decoder_last_pipeline_num_layers"],
        virtual_pipeline_model_parallel_size=None,
    )
    sizes = dataclasses.replace(job.sizes, config=config, batch=choice["micro_batch_size"])
    return dataclasses.replace(job, sizes=sizes)


def step_seconds(job: PlannedJob, flops: float, cluster: Cluster) -> float:
    """docs/planning.md states this model."""
    config, sizes, world = job.config, job.sizes, job.args.world_size
    tensor, stages = config.tensor_model_parallel_size, config.pipeline_model_parallel_size
    context, expert = config.context_parallel_size, config.expert_model_parallel_size
    passes = 4 if config.recompute_granularity == "full" else 3
    work = sizes.tokens / tensor
    efficiency = _BEST_EFFICIENCY * work / (work + _TOKENS_AT_HALF_EFFICIENCY)
    compute = flops * passes / 3 / world / cluster.flops / efficiency
    compute *= 1 - _fp8_share(job, flops) * (1 - 1 / _FP8_SPEED_UP)

    whole = sizes.tokens * config.hidden_size * sizes.element
    keys = sizes.tokens * 2 * config.num_query_groups * config.kv_channels * sizes.element / tensor
    per_layer = cluster.seconds(4 * whole * (1 - 1 / tensor), tensor)
    per_layer += cluster.seconds(keys * (context - 1), tensor * context)
    if config.num_moe_experts:
        sparse = sum("E" in sizes.kinds(n) for n in range(config.num_layers)) / config.num_layers
        routed = 2 * sizes.stream * config.moe_router_topk * (1 - 1 / expert)
        per_layer += sparse * cluster.seconds(routed, expert)
    exchange = per_layer * (passes - 1) * config.num_layers / stages * job.micro_batches
    exchange += cluster.seconds(2 * sizes.stream * job.micro_batches * (stages > 1), world)
    bubble = (stages - 1) / (config.virtual_pipeline_model_parallel_size or 1) / job.micro_batches

    shares = (job.share(weight) for weight in job.inventory.all if weight.is_trained)
    gradients = sum(size * (1 - 1 / copies) for size, copies in shares) / stages
    reduction = cluster.seconds(gradients * (4 + sizes.element), world // stages)
    return (compute + exchange) * _imbalance(job) * (1 + bubble) + reduction


def _fp8_share(job: PlannedJob, flops: float) -> float:
    """Of a step's FLOPs. Each weight that a token meets costs 6, forward and backward."""
    config = job.config
    if not config.fp8:
        return 0
    used = config.moe_router_topk / (config.num_moe_experts or 1)
    layers = (layer for n, layer in enumerate(job.inventory.layers) if job.sizes.is_fp8(n))
    linears = [weight for layer in layers for weight in layer if weight.is_linear]
    met = sum(weight.size * (used if weight.is_expert else 1) for weight in linears)
    return min(1, 6 * met * job.args.global_batch_size * job.sizes.length / flops)


def _imbalance(job: PlannedJob) -> float:
    """The work of the busiest stage, over the mean. The output layer counts as some layers."""
    config, stages = job.config, job.config.pipeline_model_parallel_size
    used = config.moe_router_topk / (config.num_moe_experts or 1)
    # A GPT's last layer is like most. A hybrid model's are all unlike.
    usual_layers = job.inventory.layers[0 if job.sizes.pattern else -1 :]
    weights = itertools.chain.from_iterable(usual_layers)
    layer = sum(w.size * (used if w.is_expert else 1) for w in weights) / len(usual_layers)
    head = job.sizes.vocabulary * config.hidden_size / layer
    usual = math.ceil(config.num_layers / stages)
    last = config.num_layers_in_last_pipeline_stage or usual
    return max(usual, last + head) * stages / (config.num_layers + head)


def layouts(job: PlannedJob, flops: float, cluster: Cluster) -> Iterator[Layout]:
    """The fastest first. Memory is worked out only as far as the caller reads."""
    plain = dict.fromkeys([*PIPELINE_SHAPES.split(), *_RECOMPUTE])
    ways: list[dict[str, Any]] = [{}, _FULL]
    choices = (plain | choice | way for choice in _choices(job, cluster) for way in ways)
    jobs = [(choice, _in_layout(job, choice)) for choice in choices]
    timed = sorted(((step_seconds(j, flops, cluster), n) for n, (_, j) in enumerate(jobs)))
    for seconds, number in timed:
        choice, candidate = jobs[number]
        if all(stage.total <= cluster.usable_bytes for stage in candidate.stages()):
            yield Layout(choice, max(stage.total for stage in candidate.stages()), seconds)
