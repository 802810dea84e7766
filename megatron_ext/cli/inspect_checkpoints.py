"""What `megatron-ext inspect` shows of a folder of checkpoints."""

from contextlib import suppress
from pathlib import Path

from megatron_ext.checkpoints import folders
from megatron_ext.preprocess.inspection import printable


def holds_checkpoints(path: str) -> bool:
    return bool(_checkpoints_in(path)) or Path(path, folders.TRACKER).exists()


def _checkpoints_in(root: str) -> list[Path]:
    if (path := Path(root).absolute()) in folders.steps_in(path.parent).values():
        return [path]
    steps = list(folders.steps_in(root).values())
    has_run = steps or Path(root, folders.TRACKER).exists()
    return [*Path(root).glob("release"), *steps] if has_run else []


def show_checkpoints(root: str) -> None:
    print(printable(root))
    for folder in _checkpoints_in(root):
        try:
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        except FileNotFoundError:  # A running job has just deleted it.
            continue
        facts = [f"TORN: {reason}" if (reason := folders.corruption_reason(folder)) else "whole"]
        with suppress(ValueError):
            if manifest := folders.read_manifest(folder):
                facts += [f"{name} {score:.4f}" for name, score in manifest.validation.items()]
            else:
                facts.append("as far as can be seen without a manifest" * (not reason))
        listed = ", ".join(filter(None, facts))
        print(printable(f"  {folder.name:12}  {size / 1e6:9,.1f} MB  {listed}"))
    if step := folders.step_to_load(root, None, []):
        print(f"  --load takes step {step}")
