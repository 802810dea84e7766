"""Corpora held against the tokenizer, the vocabulary and the splits, before a model is built."""

import math
from collections.abc import Iterator, Mapping, Sequence

from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

from megatron_ext.data.blends import SPLITS, Share, blend_by_split
from megatron_ext.data.corpus import Corpus, has_other_tokenizer
from megatron_ext.data.tokenizers.base import Tokenizer

# Read to look for stray ids, over all corpora together. More data than this is sampled.
SCAN_BYTES = 2**28


def other_tokenizer(corpus: Corpus, tokenizer: Tokenizer) -> Iterator[str]:
    made = corpus.metadata
    if made and has_other_tokenizer(corpus, tokenizer):
        files = " and ".join(made.tokenizer_files.values())
        yield (
            f"{corpus.prefix} was made with another tokenizer: {made.tokenizer_type} from {files}. "
            "Use that one, or preprocess again. --allow-tokenizer-mismatch trains regardless."
        )


def stray_ids(corpus: Corpus, vocabulary: int, corpora: int) -> Iterator[str]:
    smallest, largest = corpus.id_range(SCAN_BYTES // corpora)
    if smallest < 0:
        yield f"{corpus.bin} holds the id {smallest}. It is damaged: copy or preprocess it again."
    elif largest >= vocabulary:
        yield (
            f"{corpus.prefix} holds ids up to {largest}, and the vocabulary has {vocabulary}. Use "
            "the tokenizer that made it, or a larger --vocab-size or --extra-vocab-size."
        )


def missing_document_ends(
    corpus: Corpus, tokenizer: Tokenizer, dataset: GPTDatasetConfig
) -> Iterator[str]:
    """Notices for the flags that find documents by their last token."""
    made = corpus.metadata
    needs_ends = dataset.reset_attention_mask or dataset.reset_position_ids or dataset.eod_mask_loss
    if made is None or not needs_ends:
        return
    if not made.ends_documents_with_eod:
        yield f"{corpus.prefix} was made without --append-eod, so no document's end shows."
    elif made.eod != tokenizer.eod:
        yield (
            f"{corpus.prefix} ends documents with id {made.eod}, and this run looks for "
            f"{tokenizer.eod}. Pass --eod-token {made.eod}."
        )


def weights_without_a_length(
    dataset: GPTDatasetConfig, samples: Sequence[int | None]
) -> Iterator[str]:
    """Weights divide a number of samples, and a split that is read in full has none."""
    for split, blend, wanted in zip(SPLITS, blend_by_split(dataset), samples, strict=True):
        if wanted is not None or not blend or blend[1] is None:
            continue
        kept_apart = split == "validation" and dataset.multiple_validation_sets
        if dataset.blend or (len(blend[0]) > 1 and not kept_apart):
            yield (
                f"the {split} split is read in full, so its blend can have no weights. Give each "
                "split its own list: --train-data-path, --valid-data-path."
            )


def unfillable_splits(
    dataset: GPTDatasetConfig, corpora: Mapping[str, Corpus], shares: list[Share]
) -> Iterator[str]:
    for share in shares:
        if share.available > 0:
            continue
        sequences = len(corpora[share.prefix].lengths)
        if not dataset.blend or corpora[share.prefix].tokens == 0:
            yield f"{share.prefix} holds no tokens."
            continue
        percent = min(33, math.ceil(150 / sequences))  # A document and a half.
        ratio = f"{100 - percent},{percent},0" if sequences > 1 else "100,0,0"
        yield (
            f"--split {dataset.split} leaves the {share.split} split of {share.prefix} empty: it "
            f"has {sequences:,} document{'s' if sequences > 1 else ''}. Try --split {ratio}."
        )

    for split, blend in zip(SPLITS, blend_by_split(dataset), strict=True):
        own = [share for share in shares if share.split == split]
        is_unweighted = blend and len(blend[0]) > 1 and blend[1] is None
        if not is_unweighted or dataset.multiple_validation_sets or not own:
            continue
        length = dataset.sequence_length
        for share in own:
            if 0 < share.available <= length:
                yield (
                    f"the {split} split of {share.prefix} has {share.available:,} tokens, too few "
                    "for one sample. Give it a weight, or leave it out."
                )
        have = sum(max(0, share.available - 1) // length for share in own)
        need = round(sum(share.tokens for share in own) / length)
        if have < need and not (split == "validation" and dataset.full_validation):
            yield (
                f"the {split} split needs {need:,} samples, and a blend without weights stops "
                f"after one pass, at {have:,}. Put a weight before each prefix."
            )
