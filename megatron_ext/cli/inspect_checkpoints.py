"""What `megatron-ext inspect` shows of a folder of checkpoints."""

from contextlib import suppress
from pathlib import Path

from megatron_ext.arguments import checkpoint_folders as folders
from megatron_ext.data.inspection import printable


def holds_checkpoints(path: str) -> bool:
    return bool(folders.steps_in(path)) or Path(path, folders.TRACKER).exists()


def show_checkpoints(root: str) -> None:
    print(printable(root))
    for folder in [*Path(root).glob("release"), *folders.steps_in(root).values()]:
        size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        facts = [f"TORN: {reason}" if (reason := folders.flaw(folder)) else "whole"]
        with suppress(ValueError):
            if manifest := folders.read_manifest(folder):
                facts += [f"{name} {score:.4f}" for name, score in manifest.validation.items()]
            else:
                facts.append("as far as can be seen without a manifest" * (not reason))
        listed = ", ".join(filter(None, facts))
        print(printable(f"  {folder.name:12}  {size / 1e6:9,.1f} MB  {listed}"))
    if step := folders.step_to_load(root, None, []):
        print(f"  --load takes step {step}")
