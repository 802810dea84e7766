"""The CPU device layer: what lets Megatron's unmodified loop run without a GPU."""

import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist

from megatron_ext.compat.patch import Patch, applied, returning
from megatron_ext.compat.torch_view import build_torch_view

_TORCH_VIEW = build_torch_view()


def _named_as_cuda(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    def parameter_type(parameter: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = tensor_type(parameter, *args, **kwargs)
        asked_by_megatron = _is_megatron(sys._getframe(1).f_globals.get("__name__", ""))
        if isinstance(result, str) and asked_by_megatron:
            return result.replace("torch.", "torch.cuda.")
        return result

    return parameter_type


def _to_host(tensor: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def _gathering_any_sizes(all_gather: Callable[..., Any]) -> Callable[..., Any]:
    def gather(
        parts: list[torch.Tensor], own: torch.Tensor, group: Any = None, async_op: bool = False
    ) -> Any:
        if len({part.shape for part in parts}) == 1:
            return all_gather(parts, own, group, async_op)
        parts[dist.get_rank(group)].copy_(own)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)
        return None

    return gather


def _mesh_on_cpu(from_group: Callable[..., Any]) -> Any:
    return staticmethod(lambda group, device_type, **more: from_group(group, "cpu", **more))


def _scaling_first(prepare: Callable[..., Any]) -> Callable[..., Any]:
    return lambda gradient, scale, config, *_, **__: prepare(gradient, scale, config, group_size=1)


PATCHES = [
    Patch(
        "cpu-fsdp-reduction",
        "Megatron FSDP scales its gradients inside the sum, with an operator of NCCL's.",
        "megatron.core.distributed.fsdp.src.megatron_fsdp.param_and_grad_buffer:"
        "gradient_reduce_preprocessing",
        _scaling_first,
    ),
    Patch(
        "cpu-device-mesh",
        "Both kinds of FSDP ask for a mesh of CUDA devices.",
        "torch.distributed:DeviceMesh.from_group",
        _mesh_on_cpu,
    ),
    Patch(
        "cpu-uneven-gather",
        "Experts under tensor parallelism gather parts of unequal sizes, which gloo cannot.",
        "torch.distributed:all_gather",
        _gathering_any_sizes,
    ),
    Patch(
        "cpu-tensor-cuda",
        "Megatron moves models and batches with .cuda().",
        "torch:Tensor.cuda",
        lambda _: lambda tensor, *_args, **_kwargs: tensor,
    ),
    Patch(
        "cpu-record-stream",
        "Megatron ties tensors to CUDA streams.",
        "torch:Tensor.record_stream",
        returning(None),
    ),
    *(
        Patch(
            "cpu-parameter-type",
            "The optimizers accept a parameter only if its type's name says cuda.",
            f"{kind}.type",
            _named_as_cuda,
        )
        for kind in ("torch.nn:Parameter", "torch.distributed.tensor:DTensor")
    ),
    Patch(
        "cpu-rng-state",
        "The RNG tracker restores its states through CUDA's private functions.",
        "megatron.core.tensor_parallel.random:_set_cuda_rng_state",
        lambda _: _TORCH_VIEW.cuda.set_rng_state,
    ),
    Patch(
        "cpu-expert-counts",
        "The MoE dispatcher gets its token counts as NumPy arrays only if they were on a GPU.",
        "megatron.core.transformer.moe.token_dispatcher:maybe_move_tensor_to_cpu",
        lambda _: _to_host,
    ),
    *(
        Patch(
            "cpu-no-warm-up",
            "Warming up GPU kernels costs a CPU minutes, and gains it nothing.",
            f"megatron.training.training:{function}",
            returning(None),
        )
        for function in ("set_jit_fusion_options", "warmup_training_kernels")
    ),
]


def _is_megatron(module_name: str) -> bool:
    return module_name.startswith("megatron.")


def _swap_torch(module: ModuleType, old: ModuleType, new: ModuleType) -> None:
    if vars(module).get("torch") is old:
        vars(module)["torch"] = new


def _swap_torch_everywhere(old: ModuleType, new: ModuleType) -> None:
    for name, module in list(sys.modules.items()):
        if _is_megatron(name) and module is not None:
            _swap_torch(module, old, new)


@contextmanager
def viewed_from(namespaces: Sequence[dict[str, Any]]) -> Iterator[None]:
    """Give the view to a script's own modules too, which ask for CUDA as Megatron's do."""
    swapped = [names for names in namespaces if names.get("torch") is torch]
    for names in swapped:
        names["torch"] = _TORCH_VIEW
    try:
        yield
    finally:
        for names in swapped:
            names["torch"] = torch


class _ViewLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _swap_torch(module, torch, _TORCH_VIEW)


class _LateImports:
    """Gives the view to the modules that Megatron imports in the middle of a run."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if _is_megatron(name) else None
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ViewLoader(spec.loader.name, spec.loader.path)
        return spec


def _is_not_about_shared_rng(record: logging.LogRecord) -> bool:
    # Here the CPU generator is the tracked one, so it is meant to change.
    return "CPU RNG state changed" not in record.getMessage()


@contextmanager
def sharing_the_generator() -> Iterator[None]:
    logger = logging.getLogger("megatron.core.tensor_parallel.random")
    logger.addFilter(_is_not_about_shared_rng)
    try:
        yield
    finally:
        logger.removeFilter(_is_not_about_shared_rng)


@contextmanager
def cpu_layer() -> Iterator[None]:
    late_imports = _LateImports()
    _swap_torch_everywhere(torch, _TORCH_VIEW)
    sys.meta_path.insert(0, late_imports)
    try:
        with applied(PATCHES), sharing_the_generator():
            yield
    finally:
        sys.meta_path.remove(late_imports)
        _swap_torch_everywhere(_TORCH_VIEW, torch)
