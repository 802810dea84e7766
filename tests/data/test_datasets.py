"""The samples that training is given."""

import pickle
import tempfile

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig

from megatron_ext.data.blends import shares
from megatron_ext.data.corpus import Corpus
from megatron_ext.data.datasets import guarded
from megatron_ext.errors import UsageError
from tests.data.samples import END, hugging_face, load, write_variant
from tests.harness.corpora import write_documents

LENGTH = 4
OURS = guarded(GPTDataset)


def config_of(prefixes, weights=None, split="100,0,0", tokenizer=None, **more):
    return GPTDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=prefixes and (prefixes, weights),
        split=split,
        tokenizer=tokenizer or load("--tokenizer-type NullTokenizer --vocab-size 5000"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        **more,
    )


def build(kind, config, samples):
    return BlendedMegatronDatasetBuilder(kind, [samples] * 3, lambda: True, config).build()


def tokens_of(dataset):
    return [dataset[index]["tokens"].tolist() for index in range(len(dataset))]


def test_a_dataset_reaches_a_loader_worker_that_is_not_forked(tmp_path):
    prefix = write_documents(tmp_path / "corpus", [range(30)])
    dataset = build(OURS, config_of([prefix]), 5)[0]
    copy = pickle.loads(pickle.dumps(dataset))
    assert type(copy) is OURS and tokens_of(copy) == tokens_of(dataset)


def test_a_corpus_regenerated_under_its_cache(tmp_path):
    def largest_seen(kind, documents):
        prefix = write_documents(tmp_path / "a", [[number] * 4 for number in range(documents)])
        return np.max(tokens_of(build(kind, config_of([prefix]), 50)[0]))

    assert largest_seen(OURS, 100) == largest_seen(GPTDataset, 100) == 99
    assert largest_seen(OURS, 1000) == 999
    assert largest_seen(GPTDataset, 1000) == 99, "upstream no longer serves a stale cache"


@pytest.mark.parametrize("option", ["fast_cache_load", "defer_npy_index_mmap"])
def test_a_cache_built_in_advance(option, tmp_path):
    prefixes = [write_documents(tmp_path / name, [[1, 2, 3], [4, 5]] * 9) for name in "ab"]

    def samples(kind, cache, **more):
        blends = [(prefixes, [1, 2]), None, None]
        config = config_of(
            None, split=None, blend_per_split=blends, path_to_cache=str(tmp_path / cache), **more
        )
        return tokens_of(build(kind, config, 20)[0])

    for builder, cache in [(GPTDataset, "theirs"), (OURS, "ours")]:
        assert samples(builder, cache) == samples(OURS, cache, **{option: True})
    write_documents(prefixes[0], [[1, 2, 3]] * 50)
    with pytest.raises(UsageError, match="has no index for"):
        samples(OURS, "ours", **{option: True})


@pytest.mark.parametrize("pad", ["!", END])
def test_text_with_the_pad_id_is_kept_and_padding_is_masked(pad, bpe, tmp_path):
    tokenizer = load(hugging_face(write_variant(bpe, tmp_path / "t", eos_token="?", pad_token=pad)))
    as_end = load(hugging_face(write_variant(bpe, tmp_path / "u", eos_token=pad, pad_token=pad)))
    ids = [7, tokenizer.pad, 8, tokenizer.pad, 9, 10, 11]
    prefix = write_documents(tmp_path / "a", [ids])
    for each in (tokenizer, as_end):
        config = config_of(
            [prefix], None, "0,100,0", each, drop_last_partial_validation_sequence=False
        )
        dataset = build(OURS, config, None)[1]
        whole, padded = sorted(
            (dataset[0], dataset[1]), key=lambda sample: int(sample["tokens"][0])
        )
        assert (whole["tokens"].tolist(), whole["labels"].tolist()) == (ids[:4], ids[1:5])
        assert whole["loss_mask"].tolist() == [1, 1, 1, 1]
        assert padded["loss_mask"].tolist() == [1, 1, 0, 0]


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Small corpora whose ids, divided by 100, say which one they are from."""
    folder = tmp_path_factory.mktemp("numbered")
    documents = ([[100 * n + i] * 3 for i in range(3)] for n in range(12))
    return [write_documents(folder / str(n), each) for n, each in enumerate(documents)]


@settings(max_examples=25)
@given(st.lists(st.floats(1e-4, 1), min_size=2, max_size=12), st.integers(1, 120))
@example([0.999, 0.001], 40)
@example([0.989] + [0.001] * 11, 40)
@pytest.mark.slow
def test_any_weights_sample_safely_and_in_upstreams_order(numbered, weights, samples):
    with tempfile.TemporaryDirectory() as cache:
        config = config_of(numbered[: len(weights)], weights, path_to_cache=cache)
        ours = tokens_of(build(OURS, config, samples)[0])
        try:
            theirs = tokens_of(build(GPTDataset, config, samples)[0])
        except IndexError:
            theirs = None
    assert len(ours) >= samples and theirs in (None, ours)
    drawn = np.bincount([tokens[0] // 100 for tokens in ours[:samples]], minlength=len(weights))
    assert (drawn <= samples * np.array(weights) / sum(weights) + 1).all()


def test_upstream_still_overdraws_an_uneven_blend(numbered):
    with pytest.raises(IndexError, match="oversamples"):
        build(GPTDataset, config_of(numbered, [0.989] + [0.001] * 11), 40)


@settings(max_examples=25)
@given(
    st.lists(st.integers(5, 30), min_size=12, max_size=40),
    st.lists(st.integers(1, 3), min_size=3, max_size=3),
)
def test_the_predicted_splits_are_the_ones_upstream_makes(lengths, parts):
    with tempfile.TemporaryDirectory() as folder:
        prefix = write_documents(f"{folder}/a", [[1] * length for length in lengths])
        config = config_of([prefix], split=",".join(map(str, parts)))
        predicted = [share.available for share in shares(config, {prefix: Corpus(prefix)}, [1] * 3)]
        made = [np.array(lengths)[each.indices].sum() for each in build(GPTDataset, config, 1)]
    assert predicted == made
