"""Gets sharded weights and torch's Adam into the state in which Megatron can save and load them."""

import functools
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from megatron_ext.checkpoints.loading import Load
from megatron_ext.compat.on_demand import same_local_shards
from megatron_ext.compat.optimizer import fill_in_state
from megatron_ext.errors import SharedUsageError
from megatron_ext.training.run import Run


class ShardedState(Callback):
    def __init__(self, run: Run) -> None:
        self.stack = run.stack
        self.args = run.job.command.args
        self.is_torch_dist = self.args.use_torch_fsdp2 and self.args.ckpt_format == "torch_dist"
        if self.is_torch_dist:
            run.stack.enter_context(same_local_shards().applied())

    def on_data_init_start(self, context: CallbackContext) -> None:
        if self.is_torch_dist and self.args.save:
            _require_even_shards(context.model)
        self._find_weights_in_fp32(unwrap_model(context.model))
        # These hooks would keep the model alive after the run, and a rollback needs its memory.
        for model in unwrap_model(context.model):
            for hook in getattr(model, "grad_acc_hooks", {}).values():
                self.stack.callback(hook.remove)

    def _find_weights_in_fp32(self, models: list[Any]) -> None:
        """Megatron looks them up through the wrapper that only a model in half precision has."""
        if self.args.use_megatron_fsdp and not (self.args.bf16 or self.args.fp16):
            for model in models:
                model.get_parameter = functools.partial(_parameter_of, model)

    def prepare_for_load(self, load: Load) -> None:
        if self.is_torch_dist:
            _require_even_shards(load.models)
        self._find_weights_in_fp32(load.models)
        for part in _with_torchs_adam(load.optimizer):
            _fill_in_and_order(part.optimizer)
        if self.is_torch_dist and load.optimizer is not None:
            # The tensors are read in place, so Megatron leaves out the optimizer's own loading.
            load.options["skip_load_to_model_and_opt"] = False
            for part in getattr(load.optimizer, "chained_optimizers", [load.optimizer]):
                part.load_state_dict = functools.partial(_load_all_but_tensors, part)

    def prepare_for_save(self, chunks: list[Any], optimizer: Any) -> None:
        for module in (module for chunk in chunks for module in chunk.modules()):
            if isinstance(module, FSDPModule):
                module.reshard()  # A validation leaves the outermost weights gathered.
        # Adam passes over a weight of which this rank has no share, yet this rank's step count
        # may be the one that is written.
        states = []
        for part in _with_torchs_adam(optimizer):
            _fill_in_and_order(part.optimizer)
            states += part.optimizer.state.values()
        steps = torch.tensor(max((float(each["step"]) for each in states), default=0.0))
        steps = steps.to(self.args.device)
        dist.all_reduce(steps, dist.ReduceOp.MAX)
        for state in states:
            state["step"].copy_(steps)


def _fill_in_and_order(adam: torch.optim.Optimizer) -> None:
    """All ranks need a state for every weight, in one order: Megatron gathers as it walks them."""
    fill_in_state(adam)
    for group in adam.param_groups:
        for weight in group["params"]:
            adam.state[weight] = adam.state.pop(weight)


def _parameter_of(model: Any, name: str) -> Any:
    return torch.nn.Module.get_parameter(model, re.sub(r"^(module\.)+", "module.", name))


def _with_torchs_adam(optimizer: Any) -> Iterator[Any]:
    for part in getattr(optimizer, "chained_optimizers", [optimizer]):
        if isinstance(getattr(part, "optimizer", None), torch.optim.Adam):
            yield part


def _require_even_shards(chunks: list[Any]) -> None:
    """Megatron takes every rank's share of a weight to be of one size."""
    for name, weight in (each for chunk in chunks for each in chunk.named_parameters()):
        if not isinstance(weight, DTensor):
            continue
        ranks = weight.device_mesh.size()
        is_gated = ".linear_fc1." in name and chunks[0].config.gated_linear_unit
        if len(weight) % ranks or (is_gated and ranks > 1 and ranks % 2):
            raise SharedUsageError(
                f"--use-torch-fsdp2 cannot save or load on {ranks} data-parallel ranks: the "
                f"{len(weight)} rows of {name.replace('module.', '')} do not divide evenly among "
                "them. Use --use-megatron-fsdp, which takes any number."
            )


def _load_all_but_tensors(part: Any, stored: dict[str, Any]) -> None:
    """Without its step count, Adam would correct its moments as if they had just started."""
    inner = stored.get("optimizer", stored)
    # torch's Adam counts for each weight, and the fused ones for each group.
    counts = [inner["state"].get("common_step"), *(g.get("step") for g in inner["param_groups"])]
    steps = max((int(each) for each in counts if each is not None), default=0)
    if isinstance(part.optimizer, torch.optim.Adam):
        for state in part.optimizer.state.values():
            state["step"].fill_(steps)
    elif steps:
        for group in part.param_groups:
            group["step"] = steps
    if "grad_scaler" in stored and getattr(part, "grad_scaler", None):
        part.grad_scaler.load_state_dict(stored["grad_scaler"])
