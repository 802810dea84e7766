"""Checkpoints under both kinds of FSDP: with torch's Adam, and from and to other runs.

torch's FSDP saves `torch_dist`, as plain runs do. Megatron's has a format of its own, so weights
that cross that border are read one by one, into the model before it is sharded.
"""

from collections.abc import Iterator
from typing import Any

from megatron.training.callbacks import Callback
from megatron.training.global_vars import get_train_state

from megatron_ext.checkpoints.checkpoint import Checkpoint
from megatron_ext.checkpoints.loading import Load
from megatron_ext.feature import Feature, Save
from megatron_ext.features.fsdp.state import ShardedState
from megatron_ext.job.inputs import Inputs
from megatron_ext.training.run import Run


class FSDPCheckpoints(Feature):
    name = "FSDP's checkpoints"
    state: ShardedState | None = None
    crossing: Checkpoint | None = None
    """One in the other format."""
    has_crossed = False

    def is_on(self) -> bool:
        args = self.args
        is_sharded = args.use_megatron_fsdp or args.use_torch_fsdp2
        return bool(is_sharded or args.load or args.pretrained_checkpoint)

    def problems(self) -> Iterator[str]:
        args = self.args
        if args.use_megatron_fsdp and args.save and args.pipeline_model_parallel_size > 1:
            yield (
                "Megatron FSDP's checkpoints number each pipeline stage's layers from 0, so the "
                "stages would overwrite each other. Shard with --use-distributed-optimizer."
            )
        is_sharded = args.use_megatron_fsdp or args.use_torch_fsdp2
        if is_sharded and args.optimizer_cpu_offload and args.optimizer_offload_fraction:
            yield (
                "--optimizer-cpu-offload cannot copy FSDP's sharded gradients in megatron-core "
                "0.21. Shard with --use-distributed-optimizer, or leave it out."
            )

    def open_files(self, inputs: Inputs) -> Iterator[str]:
        args, checkpoint = self.args, inputs.checkpoint
        if checkpoint is None:
            return
        is_from_fsdp = getattr(checkpoint.args, "ckpt_format", None) == "fsdp_dtensor"
        is_from_fsdp &= not checkpoint.shapes  # Only torch_dist has shapes.
        crosses = bool(checkpoint.shapes) if args.use_megatron_fsdp else is_from_fsdp
        if not crosses:
            return
        if checkpoint.is_resumed and not args.skip_train:
            yield (
                f"{checkpoint.folder} was saved with{'' if is_from_fsdp else 'out'} "
                "--use-megatron-fsdp, so only its weights can be loaded. Do the same, or start a "
                "new run from them with --pretrained-checkpoint."
            )
        elif checkpoint.base or args.init_model_with_meta_device:
            yield (
                f"{checkpoint.folder} has another format than this run. Its weights can be loaded "
                "only without adapters, and without --init-model-with-meta-device."
            )
        else:
            self.crossing = checkpoint
            model = inputs.configs.config.model
            model.pre_wrap_hooks = [*model.pre_wrap_hooks, self._read_weights]

    def _read_weights(self, chunks: list[Any]) -> list[Any]:
        from megatron_ext.features.fsdp.crossing import read_weights

        assert self.crossing
        read_weights(self.crossing, chunks)
        self.has_crossed = True
        return chunks

    def callbacks(self, run: Run) -> dict[str, Callback]:
        args = self.args
        if not (args.use_megatron_fsdp or args.use_torch_fsdp2):
            return {}
        self.state = ShardedState(run)
        return {"ShardedState": self.state}

    def before_load(self, load: Load) -> None:
        if self.crossing:
            assert self.has_crossed, "the model was built without its pre-wrap hooks"
            load.upstream = _loaded_already
        elif self.state:
            self.state.prepare_for_load(load)

    def around_save(self, save: Save) -> Save:
        def save_shards(step: int, model: Any, optimizer: Any, *args: Any, **options: Any) -> None:
            if self.state:
                self.state.prepare_for_save(model, optimizer)
            save(step, model, optimizer, *args, **options)

        return save_shards


def _loaded_already(*_: Any, **__: Any) -> tuple[int, int]:
    """Returns what Megatron's loader would: the step, and the operations so far."""
    if state := get_train_state():
        state.effective_finetune = True
    return 0, 0
