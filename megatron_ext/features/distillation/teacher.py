"""The run that stores its outputs: without dropout, and with a digest of each sample."""

import json
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.distillation import get_logits_saver
from megatron.training.global_vars import get_run_config

from megatron_ext.checkpoints.folders import TRACKER
from megatron_ext.feature import Save
from megatron_ext.features.distillation import record
from megatron_ext.features.distillation.digests import SampleWatcher
from megatron_ext.features.distillation.shards import Digests, with_digests
from megatron_ext.files.atomic import sync, write_atomically
from megatron_ext.files.failures import writing
from megatron_ext.training.run import Run


class Teacher(Callback):
    def __init__(self, run: Run) -> None:
        self.args = run.job.command.args
        self.config = run.config
        self.folder = self.args.logits_save_directory
        self.is_local = "://" not in self.folder
        self.digests: Digests = {}
        """Of this rank's samples since the last save."""

    def on_train_start(self, context: CallbackContext) -> None:
        SampleWatcher(context, self.digests.update)
        if self.is_local and dist.get_rank() == 0:
            with writing(self.folder):
                record.write(Path(self.folder), self.args, self.config)

    def on_train_step_start(self, context: CallbackContext) -> None:
        """At each step, since a validation ends by putting all back into training mode."""
        if not self.config.train.freeze_all_layers:
            return
        for chunk in unwrap_model(context.model):
            for name, part in chunk.named_children():
                if name != "output_layer":  # Upstream stores its outputs only in training mode.
                    part.eval()

    def save(self, save: Save, step: int, /, *args: Any, **options: Any) -> None:
        """In place of `save`. The outputs come first, since a restart goes on after that step."""
        config = get_run_config()
        saver = get_logits_saver()
        if saver:
            header = with_digests(saver.metadata_dict, self.digests)
            saver._meta_bytes = json.dumps(header).encode()
        self.digests.clear()
        if config.checkpoint.async_save:  # Upstream's background writer takes them along.
            save(step, *args, **options)
            return

        if saver:
            self._write_shard(saver)
        dist.barrier()
        if not config.train.freeze_all_layers:
            save(step, *args, **options)
        elif dist.get_rank() == 0:
            with writing(config.checkpoint.save):
                write_atomically(Path(config.checkpoint.save, TRACKER), str(step).encode())

    def _write_shard(self, saver: Any) -> None:
        path, outputs, header, has_object_store, earlier, _ = saver.take_pending_data()
        if not outputs:
            return
        if not self.is_local:
            saver._write_batched_tar(path, outputs, header, has_object_store, earlier)
            return
        # It sets aside the shards that this one replaces, but takes the folder for a pattern.
        earlier = [str(each) for each in Path(self.folder).glob(f"dp{saver.dp_rank}__*.tar")]
        try:
            with writing(path):
                saver._write_batched_tar(path, outputs, header, has_object_store, earlier)
                sync(Path(path))
        finally:
            Path(f"{path}.tmp").unlink(missing_ok=True)
