"""The default task: a GPT learns the next token of tokenized corpora. Others build on it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from megatron.core import parallel_state
from megatron.core.utils import make_viewless_tensor, unwrap_model
from megatron.training import get_timers
from megatron.training.losses import build_loss_func
from torch import Tensor

from megatron_ext.arguments.lengths import sample_length
from megatron_ext.data import blends
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.datasets import GuardedBuilder
from megatron_ext.feature import Task
from megatron_ext.job.inputs import given_blends
from megatron_ext.kernels.loss import as_masked_sum
from megatron_ext.training.batches import Batch
from megatron_ext.training.run import Run


class Pretraining(Task):
    name = "pretraining"
    switch = "megatron_ext_task"
    task_name = "pretrain"
    reads_corpora = True

    def is_on(self) -> bool:
        return False  # It is the task of a run in which no other is on.

    def samples_per_epoch(self) -> float:
        whole, per_split = given_blends(self.command)
        blend = whole or (per_split and per_split[0])
        span = blends.split_spans(self.args.split or "969,30,1")[0] if whole else (0.0, 1.0)
        if not (blend and span):
            return 0
        prefixes, _ = blends.tidy(blend, [])
        ranges = (Corpus(prefix).token_range(span) for prefix in prefixes)
        return sum(end - start for start, end in ranges) / sample_length(self.args)

    def example_sizes(self) -> tuple[int, int] | None:
        """Where examples are packed whole: the tokens of the longest, and of all that train."""
        return None

    def datasets(self, run: Run, counts: Any, vp_stage: int | None) -> Any:
        kind, dataset, _ = run.config.data.builder_inputs()
        is_reader = parallel_state.get_tensor_model_parallel_rank() == 0
        is_here = is_reader and run.reader.reads_data(vp_stage)
        return GuardedBuilder(kind, counts, lambda: is_here, dataset).build()

    def forward_step(self, run: Run) -> Callable[..., Any]:
        """A task's own batch fields reach the model as keyword arguments."""
        reader = run.reader
        loss_function = functools.cache(lambda: build_loss_func(run.config))
        # A plugin, or a hook on the model, may weigh the tokens' losses in its own way.
        features = run.job.command.active
        is_built_in = all(type(each).__module__.startswith("megatron_ext.") for each in features)

        def step(
            iterator: Iterator[Batch] | None, model: Any, return_schedule_plan: bool = False
        ) -> tuple[Any, Callable[..., Any]]:
            timer = get_timers()("batch-generator", log_level=2)
            timer.start()
            inputs = reader.read(iterator, model, model.training)
            timer.stop()
            with as_masked_sum(is_built_in and not unwrap_model(model)._forward_hooks):
                if return_schedule_plan:
                    output = model.build_schedule_plan(**inputs)
                else:
                    output = self.forward(model, inputs, reader.micro_batch_size(model.training))
            return output, functools.partial(loss_function(), inputs["loss_mask"], model=model)

        return step

    def forward(self, model: Any, inputs: Batch, batch_size: int) -> Tensor:
        """A packed micro-batch is one long row, but stages exchange `[sequence, batch]`."""
        gpt = unwrap_model(model)
        is_reshaped = batch_size > 1 and inputs.get("packed_seq_params") is not None
        if not is_reshaped or gpt.config.variable_seq_lengths:  # With those, the shape is sent too.
            return model(**inputs)
        if not gpt.pre_process:
            gpt.set_input_tensor(gpt.decoder.input_tensor.flatten(end_dim=1)[:, None])
        output = model(**inputs)
        if gpt.post_process:
            return output
        output = output.view(-1, batch_size, output.shape[2])
        return make_viewless_tensor(output, requires_grad=True, keep_graph=True)
