"""From the path that a user gives to one step's folder. Every command takes the same paths."""

import re
from pathlib import Path

from megatron.training.checkpointing import checkpoint_exists, get_load_checkpoint_path
from megatron.training.config import CheckpointConfig

from megatron_ext.checkpoints import folders
from megatron_ext.errors import UsageError


def run_and_step(path: str, asked: int | None) -> tuple[str, int | None]:
    """`path` is a run's folder, or one step's inside it. `asked` is --ckpt-step."""
    folder = Path(path).absolute()
    number = re.fullmatch(r"iter_(\d+)", folder.name)  # With or without its leading zeros.
    step = int(number[1]) if number else None
    is_a_step = step is not None or folder.name == "release"
    if not is_a_step or "://" in path or checkpoint_exists(path):
        return path, asked
    if not checkpoint_exists(str(folder.parent)):
        return path, asked
    if asked not in (None, step):
        raise UsageError(f"{path} names its step already. Leave --ckpt-step out.")
    # Megatron can be asked for any step but these two.
    if not step and folders.tracked_step(folder.parent) != step:
        word = "release" if step is None else "0"
        raise UsageError(f"to load {path}, write {word} into {folder.parent / folders.TRACKER}.")
    return str(folder.parent), step or None


def find_step(path: str, asked: int | None, notices: list[str]) -> Path | None:
    """The whole step that `path` stands for. `None` if there is no checkpoint there."""
    root, asked = run_and_step(path, asked)
    if not checkpoint_exists(root):
        return None
    choice = CheckpointConfig(ckpt_step=folders.step_to_load(root, asked, notices))
    folder = Path(get_load_checkpoint_path(root, choice))
    if "://" in root:
        return folder
    if not folder.is_dir():
        raise folders.absent(folder)
    # A numbered step has just been checked. An import's folder is known only by its manifest.
    is_import = folder.name == "release" and (folder / folders.MANIFEST).exists()
    if is_import and (reason := folders.corruption_reason(folder)):
        raise UsageError(f"{folder} is torn: {reason}.")
    return folder


def require_step(path: str, asked: int | None, notices: list[str], flag: str = "") -> Path:
    if folder := find_step(path, asked, notices):
        return folder
    raise UsageError(f"{flag} {path}: no checkpoint there.{what_else_it_is(path)}".lstrip())


def what_else_it_is(path: str) -> str:
    """A sentence to add, if a folder without a checkpoint is easily taken for one."""
    folder = Path(path)
    if (folder / "config.json").exists() and any(folder.glob("*.safetensors")):
        return " That is a Hugging Face model: see megatron-ext import-hf."
    if folders.step_of(folder) is not None and folder.is_dir():
        return f" That is one step, and its parent folder needs a {folders.TRACKER}."
    return ""
