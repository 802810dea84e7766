"""What decides a teacher's samples, kept beside its outputs so that `check` can compare it."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from megatron.training.config import PretrainConfigContainer
from megatron.training.distillation import utils

from megatron_ext.data.corpus import index_fingerprint
from megatron_ext.errors import UsageError
from megatron_ext.features.distillation.shards import Shards
from megatron_ext.files.atomic import write_atomically
from megatron_ext.files.versions import require_known_version

_NAME = "megatron_ext.json"
_VERSION = 1
_CONTENTS = "contents"


def write(folder: Path, args: Namespace, config: PretrainConfigContainer) -> None:
    contents = [_fingerprint(path) for path in _training_paths(config)]
    record = {"version": _VERSION, **_flags(args, config), _CONTENTS: contents}
    write_atomically(folder / _NAME, json.dumps(record).encode())


def changes(shards: Shards, args: Namespace, config: PretrainConfigContainer) -> list[str]:
    """How this run's samples differ. What an earlier release did not record is taken on trust."""
    found = _upstreams_changes(shards.header, config)
    theirs = _read(shards.folder / _NAME)
    for flag, value in _flags(args, config).items():
        if theirs.get(flag, value) != value:
            found.append(f"it had {flag} {theirs[flag]}, not {value}")
    for path, fingerprint in zip(_training_paths(config), theirs.get(_CONTENTS, []), strict=False):
        ours = _fingerprint(path)
        if ours and fingerprint and ours != fingerprint:
            found.append(f"{path} is not the data that it read")
    return found


def _upstreams_changes(header: dict[str, Any], config: PretrainConfigContainer) -> list[str]:
    """Its hash covers the seed, the number of samples, and the corpora's names and weights."""
    our_hash, ours = utils.compute_dataset_hash(config)
    if our_hash == header.get("hash"):
        return []
    theirs = header.get("identifiers", {})
    found = [
        f"{name} is {theirs.get(name)} there and {value} here"
        for name, value in ours.items()
        if str(theirs.get(name)) != str(value)
    ]
    return found or ["Megatron's hash of them differs"]


def _read(path: Path) -> dict[str, Any]:
    if not path.exists():  # Megatron's own teachers leave no such file.
        return {}
    try:
        record = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(
            f"cannot read {path}: {error}. Without that file, only each step's samples are "
            "compared, so you can delete it."
        ) from error
    require_known_version(record.get("version", 1), _VERSION, path)
    return record


def _flags(args: Namespace, config: PretrainConfigContainer) -> dict[str, Any]:
    """Those that decide the samples, but are not in upstream's hash."""
    dataset = config.data.dataset
    if not dataset:
        return {}
    flags = {
        "--seq-length": dataset.sequence_length,
        "--split": dataset.split,
        "--dataloader-type": config.data.dataloader.dataloader_type or "single",
        "--sft": args.sft,
    }
    if args.sft:
        flags["--sft-packing"] = getattr(args, "sft_packing", None)
        flags["--truncation-strategy"] = getattr(args, "truncation_strategy", None)
    return flags


def _training_paths(config: PretrainConfigContainer) -> list[str]:
    dataset = config.data.dataset
    if not dataset:
        return []
    blend = dataset.blend or (dataset.blend_per_split and dataset.blend_per_split[0])
    return blend[0] if blend else []


def _fingerprint(path: str) -> str:
    """Of a corpus, or of a file of conversations. It is empty for what is on no local disk."""
    corpus = [Path(f"{path}.idx"), Path(f"{path}.bin")]
    files = corpus if corpus[0].is_file() else [Path(path)]
    return "".join(index_fingerprint(file) for file in files if file.is_file())
