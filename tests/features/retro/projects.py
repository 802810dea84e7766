"""A corpus whose answers only retrieval can supply, and a tiny embedder for it."""

import shlex

import numpy as np
import torch

from megatron_ext.cli import main
from tests.harness.corpora import write_documents
from tests.harness.ranks import dist_url

VOCABULARY, EOD, CHUNK, LENGTH = 32, 31, 4, 16
MODEL = """
    --num-layers 2 --hidden-size 64 --num-attention-heads 4 --micro-batch-size 8 --lr 1e-3
    --hidden-dropout 0 --attention-dropout 0 --retro-encoder-hidden-dropout 0 --no-compile
    --retro-encoder-attention-dropout 0 --num-workers 0
"""


def write_stories(prefix, stories, seed=0):
    """Random stories, each told three times. With its last token, each is one sample."""
    random = np.random.default_rng(seed)
    told = np.tile(random.integers(EOD, size=(stories, LENGTH - 1)), (3, 1))
    return write_documents(prefix, ([*story, EOD] for story in random.permutation(told)))


def documents_of(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(prefix)
    return [document.tolist() for document in dataset[:]]


def save_embedder(folder):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="31")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="31")
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.BertConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, initializer_range=0.5, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def build_words(folder, corpus, embedder, flags=""):
    return shlex.split(
        f"retro build --retro-project-dir {folder} --data-path {corpus} --split 90,10,0 "
        f"--tokenizer-type NullTokenizer --vocab-size {VOCABULARY} --retro-embedder {embedder} "
        f"--seq-length {LENGTH} --chunk-length {CHUNK} --dist-url {dist_url()} {flags}"
    )


def build(folder, *arguments):
    main(build_words(folder, *arguments))
    return folder
