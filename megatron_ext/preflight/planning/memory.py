"""The peak of tensor memory on one device of each pipeline stage, and a checkpoint's size."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megatron.core.transformer.multi_token_prediction import get_mtp_num_layers_to_build

from megatron_ext.arguments.lengths import data_parallel_size
from megatron_ext.arguments.run_options import mtp_has_own_tables
from megatron_ext.models.layers import layers_of_stage
from megatron_ext.preflight.planning.activations import FLOAT, Activations
from megatron_ext.preflight.planning.inventory import Inventory, Weight

_BYTES = {"fp32": 4, "fp16": 2, "bf16": 2, "fp8": 1}


@dataclass(frozen=True)
class Stage:
    """In bytes."""

    layers: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    """With the temporaries of the moment at which the total is highest."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations


@dataclass(frozen=True)
class PlannedJob:
    args: Namespace
    """For what does not depend on the layout."""
    inventory: Inventory
    sizes: Activations
    more_state: float
    """The bytes that features add to the optimizer's, for each trained weight."""

    @property
    def config(self) -> Any:
        return self.sizes.config

    @property
    def replicas(self) -> int:
        return data_parallel_size(self.config, self.args.world_size)

    @property
    def micro_batches(self) -> int:
        return max(1, self.args.global_batch_size // self.replicas // self.sizes.batch)

    def stages(self) -> Iterator[Stage]:
        return map(self._stage, range(self.config.pipeline_model_parallel_size))

    def _stage(self, rank: int) -> Stage:
        config, inventory = self.config, self.inventory
        virtual = config.virtual_pipeline_model_parallel_size
        places: list[int | None] = list(range(virtual)) if virtual else [None]
        chunks = [self._layers_of(place, rank) for place in places]
        depths = sum(get_mtp_num_layers_to_build(config, place, rank) for place in places)
        is_first, is_last = rank == 0, rank == config.pipeline_model_parallel_size - 1

        weights = [w for chunk in chunks for layer in chunk for w in inventory.layers[layer]]
        embeds = is_first or bool(depths and not mtp_has_own_tables(self.args))
        if embeds:
            weights += inventory.embedding
        if is_last:
            weights += inventory.head if embeds else inventory.head + inventory.tied
        if depths:
            weights += inventory.depths
        parts = zip(*map(self._bytes, weights), strict=True)
        own, gradients, optimizer = map(math.fsum, parts)
        own += sum(self._fp8_bytes(inventory.layers[n], n) for chunk in chunks for n in chunk)
        if depths:
            own += self._fp8_bytes(inventory.depths, -1)
        peak = max(self._moments(rank, chunks, depths))
        return Stage(sum(map(len, chunks)), *map(round, (own, gradients, optimizer, peak)))

    def _layers_of(self, place: int | None, rank: int) -> list[int]:
        segments = self.sizes.pattern.split("|")
        if len(segments) == 1:
            return list(layers_of_stage(self.config, place, rank))
        own = (place or 0) * self.config.pipeline_model_parallel_size + rank
        first = sum(map(len, segments[:own]))
        return list(range(first, first + len(segments[own])))

    def _fp8_bytes(self, weights: list[Weight], layer: int) -> float:
        """What FP8 adds to a layer's weights: each matrix by rows, and by columns for backward."""
        if not self.sizes.is_fp8(layer):
            return 0
        element = self.sizes.element
        held = sum(self._bytes(weight)[0] for weight in weights if weight.is_linear) / element
        copies = 2 * self.sizes.fp8_element
        if self.args.fp8_param_gather:  # Then they replace the matrix.
            return held * (copies - element)
        return held * copies

    def checkpoint_bytes(self, has_frozen_weights: bool) -> dict[str, int]:
        """Of one saved step, in which each weight stands once, whatever the layout."""
        args, element = self.args, self.sizes.element
        trained = sum(weight.size for weight in self.inventory.all if weight.is_trained)
        saved = sum(weight.size for weight in self.inventory.all) if has_frozen_weights else trained
        state = FLOAT * (2 if args.optimizer == "adam" else 1)
        if element < FLOAT or args.use_distributed_optimizer:
            state += FLOAT  # The optimizer's own copy of the weight.
        if args.no_save_optim:
            state = 0
        optimizer = round(trained * (state + self.more_state))
        weights = saved * element
        return {"weights": weights, "optimizer": optimizer, "total": weights + optimizer}

    def share(self, weight: Weight) -> tuple[float, float]:
        """The elements that one rank has of a weight, and the ranks that have the same ones."""
        config, stage = self.config, self.args.world_size / self.config.pipeline_model_parallel_size
        if weight.is_expert:
            split, spread = config.expert_tensor_parallel_size, config.expert_model_parallel_size
        else:
            split, spread = config.tensor_model_parallel_size, 1
        return weight.size / spread / (split if weight.is_split else 1), stage / split / spread

    def _bytes(self, weight: Weight) -> tuple[float, float, float]:
        args, element = self.args, self.sizes.element
        size, copies = self.share(weight)
        strategy = "optim" if args.use_distributed_optimizer else ""
        if args.use_megatron_fsdp or args.use_torch_fsdp2:
            fully = "optim_grads_params"
            strategy = fully if args.use_torch_fsdp2 else args.data_parallel_sharding_strategy
        copies = max(1, copies / args.num_distributed_optimizer_instances)
        weights, gradients, states = (
            size / (copies if part in strategy else 1) for part in ("params", "grads", "optim")
        )
        if not weight.is_trained:
            return weights * element, 0, 0
        gradient = FLOAT if args.accumulate_allreduce_grads_in_fp32 else element
        return weights * element, gradients * gradient, states * self._state_bytes(gradient)

    def _state_bytes(self, gradient: int) -> float:
        args = self.args
        size = _BYTES[args.exp_avg_dtype]
        if args.optimizer == "adam":
            size += _BYTES[args.exp_avg_sq_dtype]
        if self.sizes.element < FLOAT:
            size += _BYTES[args.main_params_dtype]
        if gradient < FLOAT and not args.use_precision_aware_optimizer:
            size += FLOAT  # The optimizer's own copy of the gradient.
        kept = 1 - args.optimizer_offload_fraction if args.optimizer_cpu_offload else 1
        return size * kept + self.more_state

    def _moments(self, rank: int, chunks: list[list[int]], depths: int) -> Iterator[float]:
        """The activations at each moment that can be the worst."""
        config, sizes = self.config, self.sizes
        later, virtual = config.pipeline_model_parallel_size - 1 - rank, len(chunks)
        in_flight = later + 1
        if virtual > 1:  # Of chunks.
            group = config.microbatch_group_size_per_vp_stage or config.pipeline_model_parallel_size
            in_flight = 2 * later + (virtual - 1) * group + 1
        in_flight = min(in_flight, self.micro_batches * virtual)
        runs = [sizes.layers(chunk) for chunk in chunks]
        each = sum(kept for kept, _ in runs) / virtual + sizes.stream * (rank > 0)
        depth, _ = sizes.layers([config.num_layers - 1])
        kept = in_flight * each + depths * (depth + 6 * sizes.stream) + sizes.gathered
        working = max(needed for _, needed in runs)
        is_tied = bool(self.inventory.tied) and rank == later == 0
        if later == 0:
            head, scratch = sizes.head()
            yield kept + head * (1 + (config.mtp_num_layers or 0)) + scratch
        # A tied table's gradient waits for the embedding's.
        yield kept + working + sizes.table * is_tied
        if rank == 0:
            yield kept - each + sizes.table * (1 + is_tied) + 2 * sizes.stream
