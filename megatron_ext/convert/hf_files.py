"""A Hugging Face model's folder: finding it, and reading and writing its safetensors.

Tensors pass through one at a time, or one shard at a time, so a model need not fit in memory.
"""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from megatron_ext.convert.hf_config import load_json
from megatron_ext.errors import UsageError

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("F16", "BF16", "F32", "F64")


def fetch(model: str, revision: str | None, patterns: list[str]) -> Path:
    """The folder `model`, or one that has these files of the hub's model of that name."""
    if os.path.isdir(model):
        if revision:
            raise UsageError(f"a revision is for a model on the hub, and {model} is a folder.")
        return Path(model)
    if os.path.exists(model) or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise UsageError(f"{model} is not a folder. Give the one that holds config.json.")
    try:
        return Path(snapshot_download(model, revision=revision, allow_patterns=patterns))
    except Exception as error:  # The hub's client, and the HTTP library's below it.
        reason = " ".join(str(error).split())[:300]
        raise UsageError(f"{model} is no folder, and the hub did not give it: {reason}") from error


class SafetensorsReader:
    """The tensors in all of a model's shards, by name."""

    def __init__(self, folder: Path) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.quantized: set[str] = set()
        self.paths: dict[str, Path] = {}
        for path in _shards(folder):
            try:
                self._read_header(path)
            except (OSError, SafetensorError) as error:
                raise UsageError(f"cannot read {path}: {error}.") from error

    def _read_header(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it cannot be iterated.
                if name in self.paths:
                    raise UsageError(f"{name} is in both {self.paths[name]} and {path}.")
                header = file.get_slice(name)
                self.paths[name] = path
                self.shapes[name] = tuple(header.get_shape())
                if header.get_dtype() not in _FLOATS:
                    self.quantized.add(name)

    def __getitem__(self, name: str) -> Tensor:
        return self.stored(name)

    def stored(self, name: str) -> Tensor:
        # A file that stayed open would keep every page that was read in memory.
        with safe_open(self.paths[name], "pt") as file:
            return file.get_tensor(name)


def _shards(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if not (folder / _INDEX).exists():
        raise UsageError(
            f"{folder} has no {_SINGLE}. Pickled weights are not read, since they can run code: "
            "if you trust them, load the model in transformers and call save_pretrained()."
        )
    files = load_json(folder / _INDEX).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(f)).name != f for f in files.values()):
        raise UsageError(f"{folder / _INDEX} needs a weight_map that names files beside it.")
    return [folder / name for name in sorted(set(files.values()))]


def write_safetensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], limit: float) -> int:
    """Write shards of up to `limit` bytes, holding one at a time. Returns the bytes in all."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(shards)}.part", metadata={"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name] = tensor
        size += tensor.nbytes
        total += tensor.nbytes
    flush()

    # A shard's name holds the number of shards, which is known only now.
    is_sharded = len(shards) > 1
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        numbered = f"model-{number + 1:05}-of-{len(shards):05}.safetensors"
        path = (folder / f"{number}.part").rename(folder / (numbered if is_sharded else _SINGLE))
        path.chmod(folder.stat().st_mode & 0o666)  # safetensors writes for the owner alone.
        files |= dict.fromkeys(names, path.name)
    if is_sharded:
        write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": files})
    return total


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
