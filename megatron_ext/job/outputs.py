"""The folders that a run writes to, tried before it has anything to lose."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path

from megatron.training.checkpointing import checkpoint_exists
from megatron.training.config import PretrainConfigContainer

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.resolved import HEADING, as_yaml
from megatron_ext.data.blends import prefixes_of
from megatron_ext.errors import RunFailure
from megatron_ext.files.atomic import unwritable, write_atomically


def unwritable_folders(command: Command, *dests: str) -> Iterator[str]:
    for dest in dests:
        folder = getattr(command.args, dest)
        if folder and (reason := unwritable(folder)):
            yield f"{command.spell(dest)}: {reason}."


def check_outputs(command: Command) -> Iterator[str]:
    args = command.args
    yield from unwritable_folders(command, "save", "tensorboard_dir")
    if args.metrics_file and os.path.isdir(args.metrics_file):
        yield f"{command.spell('metrics_file')} is a folder."
    elif args.metrics_file and (reason := unwritable(os.path.dirname(args.metrics_file) or ".")):
        yield f"{command.spell('metrics_file')}: {reason}."
    has_weights = args.save and not args.freeze_all_layers
    if has_weights and not unwritable(args.save) and checkpoint_exists(args.save):
        same_folder = args.load and os.path.realpath(args.load) == os.path.realpath(args.save)
        if args.finetune or not same_folder:
            command.notices.append(
                f"{command.spell('save')} already holds a run, whose place this one will take. "
                f"To continue it, pass --load {args.save} and no --finetune."
            )


def save_resolved_config(command: Command) -> None:
    """Write `config.yaml` beside the checkpoints. One that differs is kept, under a number."""
    folder = command.args.save or command.args.tensorboard_dir
    if not folder or "://" in folder:
        return
    path, content = Path(folder, "config.yaml"), as_yaml(command).encode()
    if path.exists() and not path.read_bytes().startswith(HEADING.encode()):
        path = path.with_name("resolved_config.yaml")  # That one is the user's own.
    if path.exists() and path.read_bytes() != content:
        names = (path.with_suffix(f".{number}.yaml") for number in itertools.count(1))
        path.rename(next(name for name in names if not name.exists()))
    if not path.exists():
        try:
            write_atomically(path, content)
        except OSError as error:
            raise RunFailure(f"cannot write {path}: {error.strerror}.") from error


def shared_folders(command: Command, config: PretrainConfigContainer) -> dict[str, str]:
    """Each folder that rank 0 writes and the others read, and the flag that would move it."""
    dataset, save = config.data.dataset, command.args.save
    caches: list[str] = []
    if dataset and not dataset.fast_cache_load:  # A script's config need not describe its data.
        caches = [dataset.path_to_cache] if dataset.path_to_cache else prefixes_of(dataset)[:1]
    folders = dict.fromkeys(caches, "--data-cache-path")
    return {
        path: flag
        for path, flag in (folders | {save: "--save"}).items()
        if path and "://" not in path
    }
