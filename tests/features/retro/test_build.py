import json
import math
import shutil
from contextlib import suppress

import h5py
import numpy as np
import pytest
import torch
import transformers

from megatron_ext.features.retro.project import read_project
from megatron_ext.features.retro.store import blocks
from megatron_ext.features.retro.store.database import Database
from megatron_ext.features.retro.store.index import choose_index, new_index, open_index
from tests.features.retro.projects import EOD, build, build_words, documents_of
from tests.harness.corpora import write_documents

IVF = "--retro-block-size 150 --retro-index-str IVF8,SQ8 --retro-query-nprobe 2"


def stored_neighbors(folder):
    paths = sorted(folder.glob("query/*/*.hdf5"))
    return np.concatenate([h5py.File(path)["neighbors"][...] for path in paths])


def test_the_layout_is_that_of_0_15_3(project, ragged):
    config = json.loads((project / "config.json").read_text())
    assert config["retro_gpt_chunk_length"] == 4 and config["retro_neighbor_dirs"]["test"] is None
    (info,) = json.loads((project / "db/indexed_dataset_infos.json").read_text())
    expected = [
        [0, number, start, end, end - start]
        for number, document in enumerate(documents_of(ragged)[:270])
        for start in range(0, len(document) - 1, 4)
        for end in [min(start + 4, len(document) - 1)]
    ]
    with h5py.File(project / "db/merged/train.hdf5") as file:
        assert file["chunks"][...].tolist() == expected and file["chunks"].dtype == "uint32"
        assert file["doc_offsets"][-1].tolist() == [0, 269, len(expected)]
        assert file["n_written"][0] == info["n_chunks_train"] == len(expected)
    assert (
        project / "query" / config["retro_neighbor_dirs"]["train"] / "00000-00150.hdf5"
    ).exists()
    assert (project / "index/faiss-par-add/Flat/added_1.000_1.000.faissindex").exists()


def test_a_continuation_ends_with_its_document(project, ragged):
    database, documents = Database(read_project(project), EOD), documents_of(ragged)
    rows = np.arange(-1, len(database))
    expected = [(documents[d][start:] + [EOD] * 12)[:12] for _, d, start, *_ in database.rows]
    assert database.neighbors(rows, 3).tolist() == [[EOD] * 12, *expected]


def test_no_neighbor_is_from_the_samples_own_document(tmp_path, embedder):
    """Each document is one token, many times over, and is split into sentences."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    from tests.features.retro.test_training import samples_of

    builder = IndexedDatasetBuilder(f"{tmp_path}/own.bin", dtype=np.uint16)
    for token in range(20):
        builder.add_document([token] * 39 + [EOD], [20, 20])
    builder.finalize(f"{tmp_path}/own.idx")
    samples = samples_of(build(tmp_path / "project", tmp_path / "own", embedder))
    for sample in samples:
        retrieved = set(sample["neighbor_tokens"].flatten().tolist()) - {EOD}
        assert retrieved and not retrieved & {*sample["tokens"][0].tolist(), 18, 19}


@pytest.mark.slow
def test_a_stopped_build_resumes_to_the_same_neighbors(tmp_path, ragged, embedder, monkeypatch):
    expected = stored_neighbors(build(tmp_path / "whole", ragged, embedder, IVF))
    write, written = blocks.write_arrays, []

    def dying(path, arrays):
        written.append(path)
        if len(written) % 7 == 0:
            raise KeyboardInterrupt
        write(path, arrays)

    monkeypatch.setattr(blocks, "write_arrays", dying)
    while not (tmp_path / "stopped/config.json").exists():
        with suppress(SystemExit):
            build(tmp_path / "stopped", ragged, embedder, IVF)
    assert len(written) - len(set(written)) == len(written) // 7 >= 3
    assert np.array_equal(stored_neighbors(tmp_path / "stopped"), expected)


def test_ranks_share_a_build(tmp_path, project, ragged, embedder, ranks):
    ranks.run(2, build, tmp_path, ragged, embedder, "--retro-block-size 150")
    assert np.array_equal(stored_neighbors(tmp_path), stored_neighbors(project))


@pytest.mark.slow
def test_an_older_script_builds_stage_by_stage(
    tmp_path, project, ragged, embedder, capsys, refusal
):
    from megatron_ext.cli import main

    (tmp_path / "data/wiki").mkdir(parents=True)
    for suffix in (".bin", ".idx"):
        shutil.copy(ragged + suffix, tmp_path / f"data/wiki/text{suffix}")
    (tmp_path / "tokenizer").symlink_to(embedder)
    script = f"""
        retro build --num-layers 24 --seq-length 512 --data-path [null] --fp16 --retro-project-dir
        {tmp_path} --retro-bert-vocab-file bert.txt --retro-gpt-data-path 1.0 wiki/text
        --retro-gpt-tokenizer-type HuggingFaceTokenizer --retro-gpt-tokenizer-model tokenizer
        --retro-gpt-seq-length 16 --retro-gpt-chunk-length 4 --retro-embedder {embedder}
        --retro-gpt-eod-token 31 --retro-index-str OPQ4_16,IVF4_HNSW8,PQ4x4 --retro-index-ntrain 300
        --no-retro-index-delete-added-codes --retro-tasks
    """
    assert "index-train has not finished" in refusal(f"{script} db-build index-add")
    main(f"{script} index-train,index-add,query-neighbors".split())
    assert "dropped: --num-layers" in capsys.readouterr().err
    assert read_project(tmp_path).seq_length == 16 and any(tmp_path.glob("index/*/*/add_codes/*"))
    main(f"{script} build --retro-task-validate 1".split())
    assert "4 blocks came out the same" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--chunk-length 8", "--chunk-length was 4 and is 8"),
        ("--split 50,50", "the training share was"),
        ("--chunk-length 5", "not a multiple"),
        ("--retro-index-str Nonsense", "Faiss cannot build it"),
        ("--retro-index-str IVF9999,Flat", "cannot be trained on only"),
        ("--retro-embedder /nowhere", "cannot load the embedder"),
        ("--vocab-size 8", "--vocab-size|ids|id "),
        ("--split 0,1", "no training data"),
        ("--retro-index-str IDMap,Flat", "Leave IDMap out"),
    ],
)
def test_mistakes(flags, expected, project, ragged, embedder, refusal):
    message = refusal(build_words(project, ragged, embedder, flags))
    assert any(words in message for words in expected.split("|"))


def test_a_corpus_cannot_be_given_twice(tmp_path, ragged, embedder, refusal):
    assert "its own text" in refusal(build_words(tmp_path, f"{ragged} {ragged}", embedder))


def test_a_tokenizers_file_needs_its_type(tmp_path, ragged, refusal):
    words = f"retro build --retro-project-dir {tmp_path} --data-path {ragged} --tokenizer-model m"
    assert "--tokenizer-model needs --tokenizer-type" in refusal(words)


def test_a_build_is_not_continued_with_another_tokenizer(tmp_path, ragged, embedder, refusal):
    other = shutil.copytree(embedder, tmp_path / "other") / "tokenizer.json"
    other.write_text(other.read_text().replace('"7"', '"seven"'))
    flags = "--retro-tasks db-build --eod-token 31 --tokenizer-type HuggingFaceTokenizer"
    build(tmp_path / "project", ragged, embedder, f"{flags} --tokenizer-model {embedder}")
    flags += f" --tokenizer-model {other.parent}"
    assert "the tokenizer was" in refusal(
        build_words(tmp_path / "project", ragged, embedder, flags)
    )


def test_an_embedder_must_pad(tmp_path, ragged, embedder, refusal):
    config = shutil.copytree(embedder, tmp_path / "other") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": None}))
    assert "padding token" in refusal(build_words(tmp_path / "project", ragged, config.parent))


def test_building_again_does_only_what_is_missing(tmp_path, project, ragged, embedder, capsys):
    copy = shutil.copytree(project, tmp_path / "copy", symlinks=True)
    (copy / "db/merged/train.hdf5").unlink()
    next(copy.glob("index/*/Flat/exact*")).unlink()
    build(copy, ragged, embedder, "--retro-block-size 150 --eval-iters 1 --retro-query-nprobe 4")
    before, after = (read_project(folder).neighbor_dirs for folder in (project, copy))
    assert before["train"] == after["train"] and before["valid"] != after["valid"]
    assert len(Database(read_project(copy), EOD)) == len(Database(read_project(project), EOD))
    assert "--retro-query-nprobe 4 has no effect on the index Flat" in capsys.readouterr().err


def test_ef_search_reaches_a_graph_behind_a_transform(tmp_path):
    import faiss

    faiss.write_index(new_index("L2norm,HNSW8", 8), str(tmp_path / "index"))
    index = open_index(tmp_path / "index", ef_search=77)
    assert faiss.downcast_index(index.index).hnsw.efSearch == 77


def test_a_second_corpus_of_the_same_name_is_kept_apart(tmp_path, ragged, embedder):
    other = write_documents(tmp_path / "ragged", [[3] * 20 + [EOD]] * 20)
    project = read_project(build(tmp_path / "project", f"{ragged} {other}", embedder))
    assert set(Database(project, EOD).rows[:, 0]) == {0, 1}


@pytest.mark.parametrize("chunks", [1, 10**5 + 1, 10**7, 10**10])
def test_faiss_can_build_the_chosen_index(chunks):
    assert new_index(choose_index(chunks, 384), 384).d == 384


@pytest.fixture(scope="module")
def adjusted(tmp_path_factory, ragged, embedder):
    """A project built with other sizes and shares, and the sizes of the embedder's batches."""
    flags = """
        --retro-doc-block-size 120 --retro-bert-batch-size 50 --retro-bert-max-chunk-length 2
        --retro-index-type faiss-base --retro-index-str IVF2,Flat --retro-index-ntrain 400
        --retro-index-train-load-fraction 0.25 --retro-index-add-load-fraction 0.5
        --no-retro-index-delete-training-embeddings --retro-query-num-neighbors-query 5
        --retro-query-num-neighbors-save 5
    """
    batch_sizes = []

    def note_batch(module, inputs, output):
        if isinstance(module, transformers.BertModel):
            batch_sizes.append(len(output.last_hidden_state))

    with torch.nn.modules.module.register_module_forward_hook(note_batch):
        folder = build(tmp_path_factory.mktemp("adjusted"), ragged, embedder, flags)
    return folder, batch_sizes


def stored_chunks(folder):
    with h5py.File(folder / "db/merged/train.hdf5") as file:
        return file["chunks"][...].tolist()


def test_the_work_is_cut_to_the_given_sizes(adjusted, project):
    folder, batch_sizes = adjusted
    names = sorted(path.stem for path in folder.glob("db/individual/**/*.hdf5"))
    assert names == ["0000-0120", "0120-0240", "0240-0300"]
    assert stored_chunks(folder) == stored_chunks(project)
    assert max(batch_sizes) == 50


def test_the_index_holds_a_share_of_the_chunks_cut_to_length(adjusted, ragged, embedder):
    import faiss

    folder, _ = adjusted
    path = folder / "index/faiss-base/IVF2,Flat/added_0.250_0.500.faissindex"
    index = faiss.read_index(str(path))
    chunks = stored_chunks(folder)
    assert index.ntotal == math.ceil(len(chunks) / 2)

    documents = documents_of(ragged)
    bert = transformers.BertModel.from_pretrained(embedder)
    for (_, document, start, end, _), found in zip(
        chunks, index.reconstruct_n(0, 20), strict=False
    ):
        first_two = documents[document][start:end][:2]
        mean = bert(torch.tensor([first_two])).last_hidden_state[0].mean(dim=0)
        assert found == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)


def test_a_share_of_the_sample_trains_the_index_and_is_kept_on_request(
    adjusted, tmp_path, ragged, embedder
):
    kept = adjusted[0].glob("index/train_emb/**/*.hdf5")
    assert sum(len(h5py.File(path)["data"]) for path in kept) == 100
    build(tmp_path, ragged, embedder, f"{IVF} --retro-tasks db-build index-train")
    assert any(tmp_path.glob("index/*/*/empty*")) and not (tmp_path / "index/train_emb").exists()


def test_a_search_without_spare_hits_leaves_gaps(adjusted, project):
    """A hit from the sample's own document is dropped, and only a spare one can take its place."""
    is_found = stored_neighbors(adjusted[0]) >= 0
    assert is_found.shape[1] == 5 and 0.2 < is_found[:, -1].mean() < 0.9
    assert (stored_neighbors(project) >= 0).all()


def test_a_narrow_search_has_the_recall_that_faiss_gives_it(tmp_path, ragged, embedder, capsys):
    import faiss

    flags = "--retro-index-str HNSW4 --retro-query-ef-search 2 --train-samples 8 --eval-iters 1"
    folder = build(tmp_path, ragged, embedder, flags) / "index/faiss-par-add/HNSW4"
    index = faiss.read_index(str(folder / "added_1.000_1.000.faissindex"))
    with h5py.File(folder / "exact_1.000_1.000.hdf5") as file:
        probes, nearest = file["probes"][...], file["nearest"][...]

    def recall(breadth):
        index.hnsw.efSearch = breadth
        hits = index.search(probes, 10)[1]
        return np.mean([np.isin(*pair) for pair in zip(nearest, hits, strict=True)])

    assert recall(2) < recall(16) - 0.05
    assert f"{recall(2):.3f}" in capsys.readouterr().out
