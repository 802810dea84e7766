"""Neighbours for text that no build has seen."""

import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from megatron_ext.data.corpus import has_other_tokenizer
from megatron_ext.data.tokenizers.base import Tokenizer
from megatron_ext.errors import UsageError
from megatron_ext.features.retro.decoding import decode_with
from megatron_ext.features.retro.options import RetroOptions
from megatron_ext.features.retro.project import Project, read_project
from megatron_ext.features.retro.store.database import Database
from megatron_ext.features.retro.store.embedder import Embedder
from megatron_ext.features.retro.store.index import open_index
from megatron_ext.features.retro.store.neighbors import project_problems
from megatron_ext.inference.model import LanguageModel


def attach_retriever(model: LanguageModel, options: RetroOptions) -> None:
    if not options.retro_project_dir:
        raise UsageError("this Retro model was trained on mock data. Pass --retro-project-dir.")
    project = read_project(options.retro_project_dir)
    if project.chunk_length != options.retro_chunk_length:
        raise UsageError(
            f"{project.folder} has chunks of {project.chunk_length} tokens, and the model was "
            f"trained on chunks of {options.retro_chunk_length}."
        )
    retriever = Retriever(
        project,
        model.tokenizer,
        options.retro_num_neighbors,
        options.retro_num_retrieved_chunks,
        model.device,
    )
    retriever.shows_neighbors = options.show_neighbors and dist.get_rank() == 0
    decode_with(model, retriever)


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
        self.tokenizer = tokenizer
        self.shows_neighbors = False

    def __call__(self, tokens: Tensor) -> Tensor:
        """For the whole chunks of `[batch, sequence]`: `[batch * chunks * neighbours, length]`."""
        length = self.database.project.chunk_length
        whole = tokens[:, : tokens.shape[1] // length * length]
        if not whole.numel():
            return tokens.new_empty(0, length * self.chunks)
        queries = whole.reshape(-1, length).cpu().numpy()
        rows = self.index.search(self.embedder(list(queries)), self.neighbors)[1]
        found = self.database.neighbors(rows, self.chunks)
        if self.shows_neighbors:
            for query, neighbors in zip(queries, found, strict=True):
                self._show("chunk", query)
                for neighbor in neighbors:
                    self._show("  neighbour", neighbor)
        return torch.from_numpy(found).flatten(0, 1).to(tokens.device)

    def _show(self, label: str, tokens: np.ndarray) -> None:
        text = self.tokenizer.detokenize(tokens[tokens != self.tokenizer.eod].tolist())
        print(f"{label}: {text!r}", file=sys.stderr)
