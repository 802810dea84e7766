"""--verify-integrity for every file of a checkpoint. Megatron hashes only those of the tensors."""

import hashlib
import json
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CheckpointingException
from megatron.core.dist_checkpointing.validation import INTEGRITY_FNAME, verify_integrity_manifest
from megatron.training.global_vars import get_run_config

from megatron_ext.checkpoints.folders import step_folder, steps_in
from megatron_ext.checkpoints.loading import Load
from megatron_ext.errors import SharedUsageError
from megatron_ext.feature import Feature, Save


class Integrity(Feature):
    name = "integrity"
    switch = "verify_integrity"

    def around_save(self, save: Save) -> Save:
        def save_and_hash(step: int, *args: Any, **options: Any) -> None:
            if not (options.get("save") and options.get("on_saved")):
                return save(step, *args, **options)
            staging, publish = Path(options["save"]), options["on_saved"]

            def hash_and_publish() -> None:
                if dist.get_rank() == 0:
                    _write_hashes(step_folder(staging, step), staging / f"state_{step}")
                publish()

            return save(
                step, *args, **options | {"on_saved": hash_and_publish, "verify_integrity": False}
            )

        return save_and_hash

    def before_load(self, load: Load) -> None:
        folder = load.checkpoint.folder
        if not (folder / INTEGRITY_FNAME).exists():
            raise SharedUsageError(
                f"{folder} was saved without --verify-integrity, so it has no hashes. Leave that "
                "flag out for this start."
            )
        try:
            verify_integrity_manifest(str(folder))
        except CheckpointingException as error:
            names = [line.split(":")[0].strip() for line in str(error).splitlines()[1:]]
            others = [each for each in steps_in(folder.parent).values() if each.name < folder.name]
            way_out = f" To go back, pass --load {others[-1]} for this start." if others else ""
            raise SharedUsageError(
                f"{folder} is damaged: the bytes of {', '.join(names) or INTEGRITY_FNAME} have "
                f"changed since it was saved.{way_out}"
            ) from error
        get_run_config().checkpoint.verify_integrity = False  # Once is enough.

    def after_load(self, load: Load) -> None:
        get_run_config().checkpoint.verify_integrity = True


def _write_hashes(draft: Path, callbacks_states: Path) -> None:
    """In Megatron's format, so that Megatron alone checks them too."""
    hashes = {}
    for folder in (draft, callbacks_states):
        for path in filter(Path.is_file, sorted(folder.rglob("*"))):
            with path.open("rb") as file:
                hashes[str(path.relative_to(folder))] = hashlib.file_digest(
                    file, "sha256"
                ).hexdigest()
    (draft / INTEGRITY_FNAME).write_text(
        json.dumps({"algorithm": "sha256", "files": hashes}, indent=2)
    )
