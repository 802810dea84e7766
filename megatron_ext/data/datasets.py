"""Upstream's GPT datasets, less three faults: masked text, blends that run out, unfit caches."""

import functools
import hashlib
import json
from pathlib import Path
from typing import Any

from megatron.core.datasets import blended_dataset
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, MockGPTDataset
from megatron.core.datasets.megatron_dataset import _PAD_TOKEN_ID

from megatron_ext.data.corpus import index_fingerprint
from megatron_ext.data.index_cache import HOW_TO_BUILD, verified
from megatron_ext.errors import UsageError


class _Guarded(GPTDataset):
    num_samples: int | None
    unique_description: str
    unique_description_hash: str
    original_type: type

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.config.tokenizer.reads_text and not self.config.allow_ambiguous_pad_tokens:
            # No token is this, so only real padding is masked, and never text with the pad's id.
            self._pad_token_id = _PAD_TOKEN_ID

    def __reduce__(self) -> Any:
        """Loader workers that are not forked get a pickle, and no module has this class's name."""
        return _blank_guarded, (self.original_type,), self.__getstate__()

    def __len__(self) -> int:
        """A blend rounds each corpus's share up, and so can draw a few samples more than it built.

        Those few start another pass. Every blend that upstream can build keeps its order.
        """
        config = self.config
        blend = config.blend or config.blend_per_split[self.index_split.value]
        if not self.num_samples or len(blend[0]) == 1:
            return self._built_samples
        return max(self._built_samples, self.num_samples + len(blend[0]))

    def __getitem__(self, index: int | None) -> Any:
        if index:  # `None` asks for a sample of padding.
            index %= self._built_samples
        return super().__getitem__(index)

    @functools.cached_property
    def _built_samples(self) -> int:
        return super().__len__()  # With deferred indices, each call adds up all the documents.

    def _build_document_sample_shuffle_indices(self) -> Any:
        """Upstream keys its cache on the path alone, and serves it after the corpus has changed."""
        config = self.config
        index = Path(f"{self.dataset_path}.idx")
        only_loads = config.fast_cache_load or config.defer_npy_index_mmap
        # A cache that upstream's own tools built in advance has upstream's key.
        if index.exists() and not (only_loads and self._is_cached()):
            self.unique_identifiers["index_fingerprint"] = index_fingerprint(index)
            self.unique_description = json.dumps(
                self.unique_identifiers, indent=4, default=lambda part: part.unique_identifiers
            )
            digest = hashlib.md5(self.unique_description.encode(), usedforsecurity=False)
            self.unique_description_hash = digest.hexdigest()
            if only_loads and not self._is_cached():
                raise UsageError(
                    f"{config.path_to_cache} has no index for {self.dataset_path} as it is now. "
                    + HOW_TO_BUILD
                )
        with verified(self._stem(), "document_index sample_index shuffle_index", only_loads):
            return super()._build_document_sample_shuffle_indices()

    def _stem(self) -> Path:
        kind = type(self).__name__
        folder = self.config.path_to_cache or f"{self.dataset_path}/cache/{kind}_indices"
        return Path(folder, f"{self.unique_description_hash}-{kind}-{self.index_split.name}")

    def _is_cached(self) -> bool:
        return Path(f"{self._stem()}-shuffle_index.npy").exists()


class BlendedDataset(blended_dataset.BlendedDataset):  # The name is part of its files' names.
    def _build_indices(self) -> Any:
        config = self.config
        if not config.path_to_cache:
            return super()._build_indices()
        name = f"{self.unique_description_hash}-BlendedDataset-{self.split.name}"
        only_loads = config.fast_cache_load or config.defer_npy_index_mmap
        arrays = "dataset_index dataset_sample_index"
        with verified(Path(config.path_to_cache, name), arrays, only_loads):
            return super()._build_indices()


class GuardedBuilder(BlendedMegatronDatasetBuilder):
    def build_generic_dataset(self, kind: Any, *args: Any) -> Any:
        ours = BlendedDataset if kind is blended_dataset.BlendedDataset else guarded(kind)
        return super().build_generic_dataset(ours, *args)


@functools.cache
def guarded(dataset_type: type) -> type:
    if not issubclass(dataset_type, GPTDataset) or issubclass(dataset_type, MockGPTDataset):
        return dataset_type
    bases = (_Guarded,) if dataset_type is GPTDataset else (_Guarded, dataset_type)
    # Under the same name, which is part of the names of the cache's files.
    return type(dataset_type.__name__, bases, {"original_type": dataset_type})


def _blank_guarded(dataset_type: type) -> Any:
    return object.__new__(guarded(dataset_type))
