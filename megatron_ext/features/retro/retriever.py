"""Neighbours for text that no build has seen."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from megatron_ext.data.checks import has_other_tokenizer
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.features.retro.project import Project
from megatron_ext.features.retro.store.database import Database
from megatron_ext.features.retro.store.embedder import Embedder
from megatron_ext.features.retro.store.index import open_index
from megatron_ext.features.retro.store.neighbors import project_problems


class Retriever:
    def __init__(
        self,
        project: Project,
        tokenizer: Tokenizer,
        neighbors: int,
        chunks: int,
        device: torch.device,
    ) -> None:
        if (built := project.retrieval) is None:
            raise UsageError(
                f"{project.folder} was embedded by Megatron's own BERT, so new text cannot be "
                "looked up in it. Make a project with retro build, and pass --retro-project-dir."
            )
        if problems := list(project_problems(project, None, False)):
            raise UsageError(*problems)
        self.database = Database(project, built.eod)
        if any(has_other_tokenizer(corpus, tokenizer) for corpus in self.database.corpora):
            raise UsageError(f"{project.folder} has another tokenizer than the model.")
        name = str(own) if (own := project.folder / built.embedder).is_dir() else built.embedder
        self.embedder = Embedder(name, tokenizer, device, built.max_embedded_length)
        self.index = open_index(project.folder / built.index_file, built.nprobe, built.ef_search)
        self.neighbors, self.chunks = neighbors, chunks
        self.witness: Callable[[np.ndarray, np.ndarray], None] | None = None
        """Is told each chunk and its neighbours."""

    def __call__(self, tokens: Tensor) -> Tensor:
        """For the whole chunks of `[batch, sequence]`: `[batch * chunks * neighbours, length]`."""
        length = self.database.project.chunk_length
        whole = tokens[:, : tokens.shape[1] // length * length]
        if not whole.numel():
            return tokens.new_empty(0, length * self.chunks)
        queries = whole.reshape(-1, length).cpu().numpy()
        rows = self.index.search(self.embedder(list(queries)), self.neighbors)[1]
        found = self.database.neighbors(rows, self.chunks)
        if self.witness:
            for query, neighbors in zip(queries, found, strict=True):
                self.witness(query, neighbors)
        return torch.from_numpy(found).flatten(0, 1).to(tokens.device)
