"""`--task dpo` (arXiv 2305.18290): a model learns to prefer the chosen answer of each pair.

The reference is the model as the run begins. So its log-probabilities are computed before the
first step, and saved with each checkpoint. No second model is ever in memory.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.num_microbatches_calculator import get_current_global_batch_size
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state
from torch import Tensor

from megatron_ext.compat import devices
from megatron_ext.errors import SharedUsageError
from megatron_ext.features.alignment.options import DPOOptions, TextOptions
from megatron_ext.features.alignment.packing import Packed
from megatron_ext.features.alignment.pairs import PairTask
from megatron_ext.files.versions import require_known_version
from megatron_ext.job.inputs import Inputs
from megatron_ext.progress import progress_bar
from megatron_ext.toolkit.cycling import Epochs
from megatron_ext.training.run import Run

VERSION = 1
_NEW_REFERENCE = "Start a new run from it with --finetune, which makes it the reference."


class DPO(PairTask):
    name = "DPO"
    task_name = "dpo"
    own_options = (DPOOptions, TextOptions)
    usual_rate = 1e-6

    covered: dict[str, int]
    """For which pairs the run has its reference: a checksum, a seed and how many are trained on."""
    reference: "Reference"

    def problems(self) -> Iterator[str]:
        yield from super().problems()
        yield from self.command.refusing("skip_train", self.flag)

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        yield from super().open_files(inputs)
        train = inputs.configs.final.train
        samples = train.train_samples or train.train_iters * train.global_batch_size
        self.covered = {
            "checksum": sum(rows.checksum() << 32 * n for n, rows in enumerate(self.splits)),
            "seed": self.args.seed,
            "pairs": min(samples, len(self.splits[0])),
        }
        loaded = inputs.checkpoint
        if not (loaded and loaded.is_resumed and hasattr(loaded.args, "dpo_reference")):
            return
        wanted = self.covered
        self.covered = vars(loaded.args)["dpo_reference"]
        is_whole = self.covered["pairs"] == len(self.splits[0])
        is_enough = (
            wanted["pairs"] <= self.covered["pairs"] and wanted["seed"] == self.covered["seed"]
        )
        if wanted["checksum"] != self.covered["checksum"]:
            yield f"{loaded.folder} has the reference of other pairs than these. {_NEW_REFERENCE}"
        elif not (is_whole or is_enough):
            yield (
                f"{loaded.folder} has the reference of only the {self.covered['pairs']:,} pairs "
                f"that its run was to draw. {_NEW_REFERENCE}"
            )

    def stored(self) -> dict[str, Any]:
        return super().stored() | {"dpo_reference": getattr(self, "covered", None)}

    def callbacks(self, run: Run) -> dict[str, Callback]:
        self.reference = Reference(self)
        return super().callbacks(run) | {"DPOReference": self.reference}

    def forward(self, model: Any, numbers: list[int]) -> Tensor:
        """The summed log-probabilities of each pair's two answers, and their lengths."""
        packed = Packed.answers_of(self.examples(numbers))
        output = packed.log_probs(model, self.vocabulary)
        if not unwrap_model(model).post_process:
            return output
        sums = torch.stack([each.sum() for each in output[0].split(packed.counts)])
        counts = devices.send(torch.tensor(packed.counts), sums.device)
        return torch.stack([sums, counts]).view(2, -1, 2)

    def losses(self, numbers: list[int], output: Tensor) -> dict[str, Tensor]:
        args = self.args
        sums, counts = output
        known = self.reference.sums[torch.tensor(numbers).clamp(min=0)]
        log_ratios = sums - devices.send(known, sums.device)
        chosen, rejected = (args.dpo_beta * log_ratios).unbind(dim=1)
        if args.dpo_loss == "ipo":
            means = log_ratios / counts
            loss = (means[:, 0] - means[:, 1] - 1 / (2 * args.dpo_beta)) ** 2
        else:
            loss = -F.logsigmoid(chosen - rejected)
        if args.dpo_sft_weight:
            # SFT's loss is a mean over a step's tokens, so a sum is divided by their mean length.
            trains = torch.is_grad_enabled()
            length = self.reference.chosen_length if trains else self.chosen_length(numbers)
            loss = loss - args.dpo_sft_weight * sums[:, 0] / length
        return {
            "lm loss": loss,
            "accuracy": (chosen > rejected).float(),
            "margin": chosen - rejected,
            "chosen reward": chosen,
            "rejected reward": rejected,
        }

    def chosen_length(self, numbers: list[int]) -> float:
        return float(np.mean([each.is_answer[1:].sum() for each in self.examples(numbers)[::2]]))


class Reference(Callback):
    def __init__(self, task: DPO) -> None:
        self.task = task
        self.sums = torch.full((sum(map(len, task.splits)), 2), torch.nan)
        """For each pair, its two answers' summed log-probabilities. NaN if it is never drawn."""
        self.is_loaded = False
        self.order = Epochs(len(task.splits[0]), task.args.seed)
        self.chosen_length = 0.0
        """The mean of the step under way, over all ranks."""

    def state_dict(self) -> dict[str, Any]:
        return {"version": VERSION, "sums": self.sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        require_known_version(state["version"], VERSION, "DPO's reference")
        self.sums = state["sums"]
        self.is_loaded = True

    def on_train_start(self, context: CallbackContext) -> None:
        if self.is_loaded:
            return
        if context.train_state.iteration:
            raise SharedUsageError(f"the checkpoint has lost its reference. {_NEW_REFERENCE}")
        training = [self.order[index] for index in range(self.task.covered["pairs"])]
        held_out = range(len(self.task.splits[0]), len(self.sums))
        self._compute(context.model, [*training, *held_out])

    def on_train_step_start(self, context: CallbackContext) -> None:
        first = get_train_state().consumed_train_samples
        step = [self.order[first + n] for n in range(get_current_global_batch_size())]
        if self.sums[step].isnan().any():  # As after a change of the batch size.
            raise SharedUsageError(f"the run has no reference for its next pairs. {_NEW_REFERENCE}")
        if self.task.args.dpo_sft_weight:
            self.chosen_length = self.task.chosen_length(step)

    @torch.no_grad()
    def _compute(self, chunks: list[Any], numbers: list[int]) -> None:
        """Through Megatron's own schedule, in the micro-batches that training will have."""
        args = self.task.args
        replicas = parallel_state.get_data_parallel_group()
        unit = args.micro_batch_size * replicas.size()
        filled = np.resize(numbers, unit * math.ceil(len(numbers) / unit))
        batches = filled.reshape(-1, replicas.size(), args.micro_batch_size)[:, replicas.rank()]
        found: list[tuple[list[int], Tensor]] = []

        def keep(batch: list[int], output: Tensor, non_loss_data: bool) -> None:
            found.append((batch, output[0].cpu()))

        with progress_bar("the reference's log-probabilities", len(batches)) as advance:

            def step(
                iterator: Iterator[list[int]], model: Any
            ) -> tuple[Tensor, Callable[..., Any]]:
                batch = next(iterator)
                advance(1)
                return self.task.forward(model, batch), functools.partial(keep, batch)

            chunks[0].eval()
            get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=iter(batches.tolist()),
                model=chunks,
                num_microbatches=len(batches),
                seq_length=args.seq_length,
                micro_batch_size=args.micro_batch_size,
                forward_only=True,
                collect_non_loss_data=True,
            )
            chunks[0].train()
        self._share(found)

    def _share(self, found: list[tuple[list[int], Tensor]]) -> None:
        mine = None
        if found and parallel_state.get_tensor_model_parallel_rank() == 0:
            batches, sums = zip(*found, strict=True)
            mine = np.concatenate(batches), torch.cat(sums).numpy()
        shares: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(shares, mine)
        for numbers, sums in filter(None, shares):
            self.sums.numpy()[numbers] = sums
