"""Reads and writes a `torch_dist` checkpoint, one weight at a time.

Upstream's loader and saver want a process group and the whole state at once. These go by the
index of `torch.distributed.checkpoint`, in which each chunk is one `torch.save`.
"""

import io
import itertools
import pickle
import re
import secrets
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject
from torch import Size, Tensor
from torch.distributed.checkpoint import FileSystemReader, metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from megatron_ext.checkpoints.folders import MANIFEST, TRACKER, Manifest
from megatron_ext.convert.keys import Place, key_template, place_of
from megatron_ext.errors import UsageError

_NOT_WEIGHTS = ("optimizer.", "chained_", "rng_state", "rerun_state")
_FILE_BYTES = 4 << 30


class Weights(Protocol):
    """What an export reads. Wrap one to change weights on their way out."""

    @property
    def shapes(self) -> Mapping[str, tuple[int, ...]]:
        """The shapes of all weights, by the keys that `keys.py` describes."""

    def __getitem__(self, key: str) -> Tensor:
        """The whole weight, in its stored dtype."""


class CheckpointReader:
    """The `Weights` in one step's folder, whichever layout wrote them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index = FileSystemReader(folder).read_metadata()
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._chunks: dict[str, list[tuple[Place, metadata.ChunkStorageMetadata]]] = {}
        for name, stored in self._index.state_dict_metadata.items():
            is_state = name.startswith(_NOT_WEIGHTS) or name.endswith("._extra_state")
            if isinstance(stored, metadata.TensorStorageMetadata) and not is_state:
                self._add(name, stored)

    def _add(self, name: str, stored: metadata.TensorStorageMetadata) -> None:
        """Note which chunks of a stored tensor hold a part of each layer's or expert's weight."""
        template = key_template(name)
        axes = template.count("{}")
        for chunk in stored.chunks:
            spans = zip(chunk.offsets[:axes], chunk.sizes[:axes], strict=True)
            for index in itertools.product(*(range(start, start + size) for start, size in spans)):
                key = template.format(*index)
                self.shapes[key] = tuple(stored.size[axes:])
                self._chunks.setdefault(key, []).append((Place(name, index), chunk))

    def __getitem__(self, key: str) -> Tensor:
        shape = self.shapes[key]
        whole = None
        for place, chunk in self._chunks[key]:
            # A chunk's leading axes are layers and experts. The others are the weight's own.
            axes = len(place.index)
            starts = zip(place.index, chunk.offsets[:axes], strict=True)
            index_in_chunk = tuple(index - start for index, start in starts)
            piece = self._load(place.name, chunk).reshape(chunk.sizes)[index_in_chunk]
            if piece.shape == shape:
                return piece
            if whole is None:
                whole = piece.new_empty(shape)
            spans = zip(chunk.offsets[axes:], piece.shape, strict=True)
            whole[tuple(slice(start, start + size) for start, size in spans)] = piece
        assert whole is not None
        return whole

    def _load(self, name: str, chunk: metadata.ChunkStorageMetadata) -> Tensor:
        stored = self._index.storage_data[metadata.MetadataIndex(name, chunk.offsets)]
        path = self._folder / stored.relative_path
        try:
            with path.open("rb") as file:
                file.seek(stored.offset)
                content = io.BytesIO(file.read(stored.length))
            return torch.load(content, map_location="cpu", weights_only=True).detach()
        except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise UsageError(
                f"cannot read {name} from {path}, which is damaged or gone."
            ) from error


class CheckpointWriter:
    """Writes a checkpoint without training state, which Megatron calls a release."""

    def __init__(self, root: Path, args: Namespace) -> None:
        self.folder = root / "release"
        self._args = args
        self.folder.mkdir()
        self._index = metadata.Metadata({}, planner_data={}, storage_data={})
        self._bytes = 0

    def add(self, key: str, tensor: Tensor) -> None:
        place = place_of(key, self._args)
        properties = metadata.TensorProperties(dtype=tensor.dtype)
        entry: Any = self._index.state_dict_metadata.setdefault(
            place.name,
            metadata.TensorStorageMetadata(properties, Size([*place.stack, *tensor.shape]), []),
        )
        # torch.save writes all of a view's storage.
        chunk = tensor[(None,) * len(place.index)].clone(memory_format=torch.contiguous_format)
        offsets = Size([*place.index, *[0] * tensor.dim()])
        entry.chunks.append(metadata.ChunkStorageMetadata(offsets, chunk.shape))
        self._append(metadata.MetadataIndex(place.name, offsets), chunk)

        # The loader insists on the FP8 state of any module that Transformer Engine could provide.
        module = re.sub(r"\.(weight|bias)\.\w+$", ".weight", place.name).rpartition(".")[0]
        self._add_object(f"{module}._extra_state", place, None)
        if module.endswith("self_attention.linear_proj"):
            attention = module.replace("linear_proj", "core_attention")
            self._add_object(f"{attention}._extra_state", place, None)

    def finish(self) -> None:
        """Write the index and the manifest. Any other file must be in the folder by now."""
        common = {
            "args": self._args,
            "checkpoint_version": 3.1,
            "iteration": 0,
            "content_metadata": {"singleton_local_shards": False},
        }
        self._add_object("common_state", Place(""), common)
        (self.folder / ".metadata").write_bytes(pickle.dumps(self._index))
        save_config(CheckpointingConfig("torch_dist", 1), str(self.folder))
        # The manifest's sizes tell a copy that was cut short from a whole one.
        sizes = {path.name: path.stat().st_size for path in sorted(self.folder.iterdir())}
        manifest = Manifest(run=secrets.token_hex(8), sizes=sizes, validation={})
        (self.folder / MANIFEST).write_bytes(manifest.to_bytes())
        self.folder.with_name(TRACKER).write_text("release")

    def _add_object(self, name: str, place: Place, value: Any) -> None:
        name = ShardedObject(name, None, place.stack or (1,), place.index or (0,)).unique_key
        if name not in self._index.state_dict_metadata:
            self._index.state_dict_metadata[name] = metadata.BytesStorageMetadata()
            self._append(metadata.MetadataIndex(name), [value])

    def _append(self, index: metadata.MetadataIndex, value: Any) -> None:
        name = f"__0_{self._bytes // _FILE_BYTES}.distcp"
        with (self.folder / name).open("ab") as file:
            start = file.tell()
            torch.save(value, file)
            length = file.tell() - start
        self._index.storage_data[index] = _StorageInfo(name, start, length)
        self._bytes += length
