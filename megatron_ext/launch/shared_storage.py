"""Folders that rank 0 writes and the other ranks read, which only works on shared storage."""

import secrets
import time
from pathlib import Path

from megatron_ext.launch.rendezvous import Rendezvous

# Network file systems can take a while to show another node's new file.
PATIENCE_SECONDS = 20


def unshared_checkpoint(rendezvous: Rendezvous, found: str | None) -> list[str]:
    """Ranks that load and ranks that start afresh would wait for each other."""
    first, *others = (name or "no checkpoint" for name in rendezvous.gather("checkpoint", found))
    return [
        f"rank {rank} finds {name}, and rank 0 finds {first}. --load must be on shared storage."
        for rank, name in enumerate(others, start=1)
        if name != first
    ][:1]


def unshared_folders(rendezvous: Rendezvous, folders: dict[str, str]) -> list[str]:
    if rendezvous.world_size == 1:
        return []
    name = f".megatron_ext_probe_{secrets.token_hex(8)}"
    written = [folder for folder in folders if rendezvous.rank == 0 and _touch(Path(folder, name))]
    try:
        name, probed = rendezvous.gather("probes", [name, written])[0]
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            unseen = [folder for folder in probed if not _shows(folder, name)]
            if not unseen or time.monotonic() >= deadline:
                break
            time.sleep(0.5)
        rendezvous.gather("probed", None)
    finally:
        for folder in written:
            Path(folder, name).unlink(missing_ok=True)
    return [
        f"this node does not see what rank 0 writes in {folder}. Point "
        f"{folders.get(folder, 'it')} at storage that all nodes share."
        for folder in unseen
    ]


def _touch(path: Path) -> bool:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    except OSError:  # A cache that is read-only is one that has been built already.
        return False
    return True


def _shows(folder: str, name: str) -> bool:
    # Listing the folder makes NFS look again, where asking for the file would use its cache.
    return Path(folder).is_dir() and any(path.name == name for path in Path(folder).iterdir())
