"""The options of retro build. Each field is one flag, and its docstring is its help."""

from dataclasses import dataclass, field
from typing import Any, Literal

from megatron_ext.arguments.options import Options, option


def _also(name: str, default: Any = None, **facts: Any) -> Any:
    """A setting of the samples, under its training flag and under its older name."""
    return option(default, arg_names=[f"--{name}", f"--retro-gpt-{name}"], **facts)


@dataclass
class ProjectOptions(Options):
    """The project, and the training samples that get neighbours."""

    retro_project_dir: str | None = None
    """The folder to build in. The same command continues a build that was stopped."""

    retro_tasks: list[str] = field(default_factory=lambda: ["build"])
    """build, or some of its stages: db-build, index-train, index-add, query-neighbors."""

    retro_task_validate: float | None = option(None, above=0, at_most=1)
    """Compute this share of the existing blocks again and compare them, instead of building."""

    retro_block_size: int = option(10000, above=0)
    """The chunks in a file of embeddings or neighbours, and so the work that a kill can cost."""

    retro_doc_block_size: int = option(100000, above=0)
    """The documents in a file of the chunk database."""

    data_path: list[str] | None = _also("data-path")
    """Prefixes of tokenized corpora, each after its weight or all without. They are linked into
    the project's data folder."""

    split: str = _also("split", "98,2,0")
    """The shares of training, validation and test. Only the first can be retrieved."""

    seq_length: int = _also("seq-length", 512, above=0)
    """The tokens in a sample."""

    chunk_length: int = _also("chunk-length", 64, above=0)
    """The tokens in a chunk."""

    seed: int = _also("seed", 1234, above=0)
    """The seed of the samples' order, which training must share."""

    train_samples: int | None = _also("train-samples", above=0)
    """By default, one pass over the training data. A longer run repeats them."""

    global_batch_size: int = _also("global-batch-size", 8, above=0)
    """Training's default. With the next two, it sets the number of validation samples."""

    eval_interval: int = _also("eval-interval", 1000, above=0)
    """Training's default."""

    eval_iters: int = _also("eval-iters", 10, at_least=0)
    """Training's default."""

    data_cache_path: str | None = _also("data-cache-path")
    """Where training keeps its sample indices. By default, the project's cache folder."""

    tokenizer_type: str | None = _also("tokenizer-type")
    """By default, the tokenizer that preprocess recorded beside the corpus."""

    tokenizer_model: str | None = _also("tokenizer-model")
    """The tokenizer's file, folder or hub name."""

    vocab_file: str | None = _also("vocab-file")
    """The tokenizer's vocabulary."""

    merge_file: str | None = _also("merge-file")
    """The tokenizer's merges."""

    vocab_size: int | None = option(None, above=0)
    """The size of a NullTokenizer."""

    eod_token: str | None = _also("eod-token")
    """The token that ends a document and pads a neighbour, as its text or its id."""


@dataclass
class IndexOptions(Options):
    """How chunks are embedded, indexed and searched."""

    retro_embedder: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A Hugging Face encoder: a hub name or a folder. Its states are averaged and normalized."""

    retro_bert_batch_size: int = option(128, above=0)
    """The chunks that are embedded at once."""

    retro_bert_max_chunk_length: int = option(256, above=0)
    """The most tokens of the embedder's that a chunk is cut to."""

    retro_index_type: Literal["faiss-base", "faiss-par-add"] = "faiss-par-add"
    """The name of the index's folder. Both share the work among all ranks."""

    retro_index_str: str | None = None
    """A Faiss factory string. By default Flat up to 100,000 chunks, then IVF with SQ8, and from 5
    million OPQ with IVF-HNSW and PQ."""

    retro_index_ntrain: int | None = option(None, above=0)
    """The chunks that the index is trained on. By default, 40 for each of its lists."""

    retro_index_train_load_fraction: float = option(1.0, above=0, at_most=1)
    """The share of those that is loaded."""

    retro_index_add_load_fraction: float = option(1.0, above=0, at_most=1)
    """The share of the database that is indexed, from its start."""

    retro_index_delete_training_embeddings: bool = True
    """Keep the embeddings that the index was trained on."""

    retro_index_delete_added_codes: bool = True
    """Keep the blocks of codes that the index was filled from."""

    retro_query_ef_search: int = option(256, above=0)
    """The breadth of an HNSW search."""

    retro_query_nprobe: int | None = option(None, above=0)
    """The lists of an IVF index that are searched. By default a sixteenth, from 16 to 1024."""

    retro_query_num_neighbors_query: int = 200
    """The hits for each chunk, before those from the sample's own documents are dropped."""

    retro_query_num_neighbors_save: int = option(20, above=0)
    """The neighbours that are stored for each chunk."""
