"""Small corpora, written by upstream's own builder."""

import numpy as np

VOCABULARY = 256
EOD = VOCABULARY - 1


def write_documents(prefix, documents, dtype=np.uint16):
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_document(document, [len(document)] if len(document) else [])
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


def write_corpus(prefix, documents=400, seed=0):
    """Documents of odd and even lengths that count upwards, so there is something to learn."""
    random = np.random.default_rng(seed)
    steps = (random.integers(1, 3, size=random.integers(2, 30)) for _ in range(documents))
    return write_documents(prefix, ([*(s.cumsum() + random.integers(150)), EOD] for s in steps))
