"""The checkpoint that a run will load, found before anything is built."""

import os
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from megatron.core.dist_checkpointing import load_tensors_metadata
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata
from megatron.training import checkpointing
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.checkpoints.finding import find_step, what_else_it_is
from megatron_ext.checkpoints.folders import step_folder, step_of, tracked_step
from megatron_ext.checkpoints.frozen_base import find_base
from megatron_ext.checkpoints.stored_args import read_stored_args
from megatron_ext.errors import UsageError


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    weights_only: bool
    """The run starts at step 0, without the checkpoint's optimizer or schedule."""
    args: Namespace | None
    run_config: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    """Of each stored tensor. Known for the `torch_dist` format only."""
    base: Path | None = None
    """The frozen model's folder, if this one holds only what was trained on top of it."""
    has_state_by_position: bool = False
    """Whether it has optimizer state that is stored without the parameters' names."""
    resumed_step: Path | None = None
    """The step with a resumed run's manifest and callbacks' state. It is never non-persistent."""

    @property
    def is_resumed(self) -> bool:
        return not self.weights_only

    @property
    def kernels(self) -> dict[str, Any]:
        """The fields of the `Kernels` that saved it. There are none if all were Megatron's."""
        return self.our_settings.get("kernels", {})

    @property
    def our_settings(self) -> dict[str, Any]:
        """The fields that our `GPTConfig` adds. They can stand in either of two places."""
        model = self.run_config.get("model", {})
        return (model.get("extra_checkpoint_metadata") or {}).get("megatron_ext", model)

    @property
    def device(self) -> str:
        """Megatron's own checkpoints do not say, and are a GPU's."""
        return "cpu" if getattr(self.args, "device", None) == "cpu" else "cuda"

    @property
    def vocabulary_rows(self) -> int | None:
        shape = self.shapes.get("embedding.word_embeddings.weight")
        return shape[0] if shape else None


def find_checkpoint(command: Command, config: PretrainConfigContainer) -> Checkpoint | None:
    args = command.args
    has_first = not checkpointing.checkpoint_exists(args.load) and args.pretrained_checkpoint
    dest = "pretrained_checkpoint" if has_first else "load"
    root = getattr(args, dest)
    if has_first and command.future_checkpoint:
        return command.future_checkpoint
    try:
        tracked = find_step(root, config.checkpoint.ckpt_step, []) if root else None
        folder = _later_non_persistent_step(root, tracked, config) or tracked
        if folder is None:
            _require_no_checkpoint(command, dest)
            return None
        weights_only = args.finetune or dest != "load" or folder.name == "release"
        run_config = folder / "run_config.yaml"
        has_index = (folder / "metadata.json").exists()
        _, stored = read_stored_args(args, dest)
        base = find_base(stored, args.base_checkpoint)
        tensors = load_tensors_metadata(str(base or folder)) if has_index else {}
        return Checkpoint(
            folder,
            weights_only=weights_only,
            resumed_step=None if weights_only else tracked,
            args=stored,
            base=base,
            run_config=yaml.safe_load(run_config.read_text()) if run_config.exists() else {},
            has_state_by_position=_has_state_by_position(folder, stored),
            shapes={key: tuple(tensor.global_shape) for key, tensor in tensors.items()},
        )
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # Each of its formats fails in ways of its own.
        raise UsageError(f"{command.spell(dest)}: cannot read the checkpoint: {error}") from error


def _later_non_persistent_step(
    root: str | None, tracked: Path | None, config: PretrainConfigContainer
) -> Path | None:
    """Megatron prefers it, so it is the one to hold against the flags."""
    policy = config.checkpoint
    place = policy.non_persistent_global_ckpt_dir or (root and Path(root, "non_persistent"))
    if policy.non_persistent_ckpt_type != "global" or not place:
        return None
    if (step := tracked_step(place)) is None:
        return None
    folder = step_folder(place, step)
    # The names are padded with zeros, so they sort as their steps do.
    is_later = tracked is None or tracked.name == "release" or folder.name >= tracked.name
    return folder if is_later else None


def _has_state_by_position(folder: Path, stored: Namespace | None) -> bool:
    if (folder / "metadata.json").exists():
        return any("optimizer.distributed." in key for key in load_sharded_metadata(str(folder)))
    return any(folder.glob("mp_rank_*")) and not getattr(stored, "no_save_optim", False)


def _require_no_checkpoint(command: Command, dest: str) -> None:
    """Only a run that may be on its first start is allowed to find nothing."""
    args = command.args
    root = getattr(args, dest)
    hint = what_else_it_is(root) if root else ""
    insist = "finetune pretrained_checkpoint ckpt_step exit_on_missing_checkpoint skip_train"
    will_resume = root and args.save and os.path.realpath(root) == os.path.realpath(args.save)
    is_folder = root and os.path.isdir(root)
    holds_other_files = root and os.path.exists(root) and (not is_folder or os.listdir(root))
    is_one_step = root and step_of(Path(root)) is not None and is_folder
    is_wrong = is_one_step or (holds_other_files and not will_resume)
    if root and (is_wrong or any(getattr(args, each) for each in insist.split())):
        raise UsageError(
            f"{command.spell(dest)}: no checkpoint there, so the run would start from random "
            f"weights.{hint}"
        )
    if args.finetune:
        raise UsageError("--finetune needs --load or --pretrained-checkpoint.")
    if root and not will_resume:
        command.notices.append(
            f"{command.spell(dest)} holds no checkpoint, so the run starts from random weights."
        )
