import json
import shutil

import numpy as np
import pytest
import torch

from megatron_ext.cli import main
from megatron_ext.files.metrics_reader import read_metrics
from megatron_ext.inference.generation import Generator
from megatron_ext.inference.loading import open_checkpoint
from megatron_ext.inference.options import DecodingOptions
from megatron_ext.training import batches
from tests.features.retro.projects import EOD, MODEL, build, documents_of, write_stories
from tests.harness.checking import judged
from tests.harness.corpora import write_documents
from tests.harness.runs import largest_difference, train

RETRO = "--retro-add-retriever"


def run(project, *flags, **hooks):
    start = f"--retro-project-dir {project} --train-iters 3 --eval-iters 1"
    return train(start, *flags, base=MODEL, **hooks)


def samples_of(project, flags=RETRO):
    seen, read = [], batches.BatchReader._shared_in_tensor_group

    def noting(self, sample, training):
        seen.append(sample)
        return read(self, sample, training)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches.BatchReader, "_shared_in_tensor_group", noting)
        run(project, flags, "--micro-batch-size 1 --num-layers 1")
    return seen


@pytest.fixture(scope="module")
def trained(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    flags = "--retro-layers 1 3 --num-layers 3 --init-method-std 0.1 --position-embedding-type rope"
    run(project, RETRO, flags, f"--save {folder} --max-position-embeddings 32")
    return folder


@pytest.mark.slow
def test_the_baseline_has_the_same_samples(project):
    retro, baseline = samples_of(project), samples_of(project, "")
    assert [s["tokens"].tolist() for s in retro] == [s["tokens"].tolist() for s in baseline]
    assert retro[0]["neighbor_tokens"].shape == (1, 4, 2, 8)


@pytest.mark.slow
def test_retrieval_supplies_what_nothing_else_can(tmp_path, embedder):
    stories = write_stories(tmp_path / "stories", 4000)
    project = build(tmp_path / "project", stories, embedder, "--global-batch-size 32")
    flags = (
        "--micro-batch-size 32 --train-iters 300 --lr 5e-3 --lr-warmup-iters 20 --eval-iters 8 "
        "--retro-num-neighbors 1 --retro-encoder-layers 1 --init-method-std 0.1"
    )
    retro, baseline, shuffled = (
        run(project, flags, more).validation_losses[-1]
        for more in (RETRO, "", f"{RETRO} --retro-shuffle-neighbors")
    )
    assert retro < 0.7 * min(baseline, shuffled)


@pytest.mark.parametrize(
    "layout", ["--tensor-model-parallel-size 2", "--use-distributed-optimizer"]
)
def test_two_ranks_match_one(layout, project, trained, ranks):
    flags = f"--load {trained} --use-checkpoint-args --finetune --micro-batch-size 4 --num-layers 3"
    record = ranks.run(2, run, project, flags, layout)[0]
    assert largest_difference(record, run(project, flags)) < 1e-5


@pytest.mark.slow
def test_a_run_resumes(project, tmp_path):
    whole = run(project, RETRO, f"--save {tmp_path} --save-interval 2")
    rest = run(project, RETRO, f"--load {tmp_path} --ckpt-step 2")
    assert rest.losses == whole.losses[2:]


@pytest.mark.slow
def test_retro_is_fitted_to_a_gpt(project, tmp_path, refusal):
    run(project, f"--save {tmp_path}/gpt --init-method-std 0.3")
    fit = f"{RETRO} --retro-freeze-base --pretrained-checkpoint {tmp_path}/gpt --lr 1e-2"
    record = run(project, fit, f"--save {tmp_path}/retro")
    assert all("cross_att" in name for name in record.gradients)
    tokens = torch.arange(16)[None]
    with open_checkpoint(tmp_path / "gpt") as model:
        expected = model.logits(tokens)
    with open_checkpoint(tmp_path / "retro", "--retro-attention-gate", "0") as model:
        assert torch.equal(model.logits(tokens), expected)
    with open_checkpoint(tmp_path / "retro") as model:
        assert not torch.allclose(model.logits(tokens), expected, atol=1e-3)
    flags = f"{MODEL} --retro-project-dir {project}"
    assert "pass --finetune" in refusal(f"train {flags} {RETRO} --load {tmp_path}/gpt")
    assert "another model" in refusal(f"train {flags} --load {tmp_path}/retro --finetune")


def test_cached_decoding_retrieves_as_a_whole_pass_does(trained):
    prompts = [[1, 2], [3, 4, 5, 6], list(range(9))]
    with open_checkpoint(trained) as model:
        for beams in (1, 3):
            options = DecodingOptions(max_new_tokens=14, num_beams=beams, length_penalty=0)
            for prompt, (found,) in zip(prompts, Generator(model, options)(prompts), strict=True):
                whole = torch.tensor([prompt + found.tokens[:-1]])
                scores = model.logits(whole)[0, len(prompt) - 1 :, :32].log_softmax(dim=1)
                if beams == 1:
                    assert scores.argmax(dim=1).tolist() == found.tokens
                else:
                    total = scores.gather(1, torch.tensor(found.tokens)[:, None]).sum()
                    assert found.score == pytest.approx(float(total), abs=1e-3)
        greedy = Generator(model, DecodingOptions(max_new_tokens=9))(prompts[2:])
        twice = Generator(model, DecodingOptions(max_new_tokens=9, top_k=1, n_best=2))(prompts[2:])
        assert twice == [greedy[0] * 2]


def test_evaluate_shows_its_neighbors(trained, tmp_path, capsys):
    (tmp_path / "text").write_text("1 2 3 4 5 6 7")
    main(f"evaluate --load {trained} --text {tmp_path}/text --show-neighbors --json".split())
    output = capsys.readouterr()
    assert json.loads(output.out)["tokens"] == 6
    assert "chunk: '1 2 3 4'" in output.err and output.err.count("  neighbour: ") == 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--seed 7", "were found for 1234"),
        ("--seq-length 8", "were found for 16"),
        ("--split 98,2,0", "were found for 90,10,0"),
        ("--data-path other", "brings its own data"),
        ("--mid-level-dataset-surplus 3", "Retro does not support --mid-level"),
        ("--retro-num-neighbors 21", "stores only 20"),
        ("--retro-layers 3", "is beyond --num-layers 2"),
        ("--pipeline-model-parallel-size 2", "Retro does not support --pipeline-model"),
        ("--context-parallel-size 2", "Retro does not support --context-parallel"),
        ("--tensor-model-parallel-size 2 --sequence-parallel", "not support --sequence-parallel"),
    ],
)
def test_what_does_not_fit_is_refused(flags, expected, project):
    findings = judged(f"--retro-project-dir {project} {RETRO} {flags}", base=MODEL)
    assert expected in " ".join(findings.errors)


def test_changed_data_and_missing_neighbors_are_found(project, tmp_path):
    copy = shutil.copytree(project, tmp_path / "copy")
    flags = f"--retro-project-dir {copy} {RETRO}"
    assert judged(flags, base=MODEL).errors == []
    min(copy.glob("query/train*/*")).unlink()
    assert "--retro-no-verify-neighbor-count" in judged(flags, base=MODEL).errors[0]
    padded = samples_of(copy, f"{RETRO} --retro-no-verify-neighbor-count")[0]
    assert (padded["neighbor_tokens"] == 31).all()
    np.memmap(copy / "data/ragged.bin", np.uint16)[0] ^= 1
    assert "has changed since" in judged(flags, base=MODEL).errors[0]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"retro_gpt_seed": 7}, "retro_gpt_seed was 1234 and is 7"),
        ({"retro_block_size": 100}, "retro_block_size was 150 and is 100"),
        ({"retro_gpt_seed": None}, "it lacks retro_gpt_seed"),
        ({"retro_neighbor_dirs": {"train": 1}}, "neighbor_dirs is"),
    ],
)
def test_an_edited_config_is_refused(edit, expected, project, tmp_path):
    path = shutil.copytree(project, tmp_path / "copy") / "config.json"
    edited = json.loads(path.read_text()) | edit
    path.write_text(json.dumps({key: value for key, value in edited.items() if value}))
    assert expected in judged(f"--retro-project-dir {path.parent} {RETRO}", base=MODEL).errors[0]


def test_a_config_with_only_the_keys_of_0_15_3_trains_the_same(project, tmp_path):
    path = shutil.copytree(project, tmp_path / "copy") / "config.json"
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({key: stored[key] for key in stored if key.startswith("retro_")}))
    assert run(path.parent, RETRO, "--vocab-size 32").losses == run(project, RETRO).losses


def test_a_typed_blend_must_be_the_projects(tmp_path, ragged, embedder):
    other = write_documents(tmp_path / "other", [[3] * 20 + [EOD]] * 20)
    project = build(tmp_path / "project", f"3 {ragged} 1 {other}", embedder, "--train-samples 8")
    flags = f"--retro-project-dir {project} --data-path"
    assert judged(f"{flags} 0.75 {ragged} 0.25 {other}", base=MODEL).errors == []
    assert "own data" in judged(f"{flags} 1 {ragged} 1 {other}", base=MODEL).errors[0]


def test_a_run_that_repeats_the_samples_says_so(project):
    for flags, repeats in (("", False), ("--train-iters 1000", True)):
        notices = judged(f"--retro-project-dir {project} {flags}", base=MODEL).notices
        assert ("repeats them" in " ".join(notices)) == repeats


def test_the_cyclic_loader_has_its_own_length(project):
    assert len(run(project, RETRO, "--retro-cyclic-train-iters 5").losses) == 5


def test_a_neighbor_of_three_chunks_goes_on_in_its_document(project, ragged):
    padded = [document + [EOD] * 12 for document in documents_of(ragged)]
    passages = {tuple(each[start : start + 12]) for each in padded for start in range(0, 32, 4)}
    for sample in samples_of(project, f"{RETRO} --retro-num-retrieved-chunks 3"):
        assert sample["neighbor_tokens"].shape == (1, 4, 2, 12)
        assert {
            tuple(each) for each in sample["neighbor_tokens"].flatten(0, 2).tolist()
        } <= passages


@pytest.mark.parametrize(("flag", "matters"), [("", True), ("--retro-no-encoder-rotary", False)])
def test_only_the_encoders_rotary_sees_the_order_within_a_neighbor(flag, matters, project):
    from megatron.training.callbacks import Callback

    differences = []

    @torch.no_grad()
    def again_in_reverse(model, inputs, options, losses):
        backwards = options | {"neighbor_tokens": options["neighbor_tokens"].flip(-1)}
        differences.append(float((model.forward(*inputs, **backwards) - losses).abs().max()))

    class Comparison(Callback):
        def on_train_start(self, context):
            context.model[0].register_forward_hook(again_in_reverse, with_kwargs=True)

    flags = "--position-embedding-type rope --init-method-std 0.2 --train-iters 1 --eval-iters 0"
    run(project, RETRO, flags, flag, callbacks=[Comparison()])
    assert (max(differences) > 1e-4) == matters


@pytest.mark.slow
def test_each_corpus_of_a_project_has_its_loss(tmp_path, ragged, embedder):
    other = write_documents(tmp_path / "other", [[3] * 20 + [EOD]] * 20)
    project = build(tmp_path / "project", f"1 {ragged} 1 {other}", embedder, "--train-samples 8")
    run(project, RETRO, f"--log-interval 1 --metrics-file {tmp_path}/m")
    first = read_metrics(tmp_path / "m")[0]
    low, high = sorted(value for name, value in first.items() if name.startswith("loss/"))
    assert low < first["loss"] < high
