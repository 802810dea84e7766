"""The forward step and the datasets that a run gets unless its caller brings others."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.utils import make_viewless_tensor, unwrap_model
from megatron.training import get_timers
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import RetroOptions
from megatron_ext.data.datasets import guarded
from megatron_ext.features.retro import task as retro
from megatron_ext.features.sft.samples import sft_datasets
from megatron_ext.training.batches import Batch, BatchReader


def gpt_forward_step(reader: BatchReader) -> Callable[..., Any]:
    loss_function = functools.cache(lambda: build_loss_func(reader.config))

    def forward_step(
        iterator: Iterator[Batch] | None, model: Any, return_schedule_plan: bool = False
    ) -> tuple[Any, Callable[..., Any]]:
        timer = get_timers()("batch-generator", log_level=2)
        timer.start()
        inputs = reader.read(iterator, model, model.training)
        timer.stop()
        if return_schedule_plan:
            output = model.build_schedule_plan(**inputs)
        elif inputs.get("packed_seq_params") is None:
            output = model(**inputs)
        else:
            output = _forward_packed(model, inputs, reader.micro_batch_size(model.training))
        return output, functools.partial(loss_function(), inputs["loss_mask"], model=model)

    return forward_step


def _forward_packed(model: Any, inputs: Batch, batch_size: int) -> Tensor:
    """A packed micro-batch is one long row, but pipeline stages exchange `[sequence, batch]`."""
    gpt = unwrap_model(model)
    if batch_size == 1 or gpt.config.variable_seq_lengths:  # With those, the shape is sent too.
        return model(**inputs)
    if not gpt.pre_process:
        gpt.set_input_tensor(gpt.decoder.input_tensor.flatten(end_dim=1)[:, None])
    output = model(**inputs)
    if gpt.post_process:
        return output
    output = output.view(-1, batch_size, output.shape[2])
    return make_viewless_tensor(output, requires_grad=True, keep_graph=True)


def datasets_for(command: Command, reader: BatchReader) -> Callable[..., Any]:
    args = command.args
    if args.sft and not args.mock_data:
        return sft_datasets(command)
    if args.retro_project_dir and not args.mock_data:
        return retro.project_datasets(reader.config, RetroOptions.from_args(args))
    if args.retro_add_retriever:
        return retro.with_mock_neighbors(gpt_datasets(reader), reader.config)
    return gpt_datasets(reader)


def gpt_datasets(reader: BatchReader) -> Callable[..., Any]:
    def provide(sample_counts: Any, vp_stage: int | None = None) -> Any:
        kind, dataset, _ = reader.config.data.builder_inputs()
        here = parallel_state.get_tensor_model_parallel_rank() == 0 and reader.reads_data(vp_stage)
        builder = BlendedMegatronDatasetBuilder(guarded(kind), sample_counts, lambda: here, dataset)
        return builder.build()

    provide.is_distributed = True  # type: ignore[attr-defined]
    return provide


def for_any_stage(provider: Callable[..., Any]) -> Callable[..., Any]:
    """Let a provider that knows nothing of virtual pipeline stages serve each of them."""
    if "vp_stage" in inspect.signature(provider).parameters:
        return provider

    def provide(sample_counts: Any, vp_stage: int | None = None) -> Any:
        return provider(sample_counts)

    provide.is_distributed = getattr(provider, "is_distributed", False)  # type: ignore[attr-defined]
    return provide
