"""A student that is its own teacher has a KL of zero, on the teacher's samples and on no others."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from megatron.training.callbacks import Callback

from megatron_ext.preflight.check import check
from tests.harness.corpora import write_corpus
from tests.harness.runs import DROPOUT, EXPERTS, TINY, attempt, train

SMALL = "--num-layers 2 --global-batch-size 4 --train-iters 6 --eval-iters 0 --num-workers 0"
TEACH = "--freeze-all-layers --logits-save-top-k 32 --logits-save-dtype fp32 --save-interval 2"
STORED = Path(__file__).parents[1] / "golden/teacher-digests-1"


class Divergence(Callback):
    def __init__(self):
        self.values = []

    def on_train_step_end(self, context):
        if "logits distillation loss" in context.loss_dict:
            self.values.append(abs(float(context.loss_dict["logits distillation loss"])))


def teach(folder, *flags):
    train(SMALL, TEACH, f"--logits-save-dir '{folder}'", *flags)


def learn(folder, *flags, seen=None):
    """Each step's KL. The seed gives both the same weights, and the student keeps them."""
    seen = seen or Divergence()
    train(SMALL, f"--logits-load-dir '{folder}' --lr 0", *flags, callbacks=[seen])
    return seen.values


def objections(*flags):
    return "\n".join(check(" ".join([TINY, SMALL, "--device cpu", *flags]).split()).errors)


@pytest.fixture(scope="module")
def data(corpus):
    return f"--data-path {corpus}"


@pytest.fixture(scope="module")
def teacher(data, tmp_path_factory):
    """With dropout in its flags, a validation between its steps, and a pattern for a name."""
    folder = tmp_path_factory.mktemp("teacher") / "outputs[1]"
    teach(folder, data, DROPOUT, "--eval-iters 1 --eval-interval 2")
    return folder


@pytest.fixture
def copy(teacher, tmp_path):
    return shutil.copytree(teacher, tmp_path / "copy")


@pytest.fixture
def conversations(tmp_path):
    rows = [
        {"prompt": f"{n} {n + 1}", "response": " ".join(["7"] * (n % 9 + 1))} for n in range(99)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"--sft --data-path {tmp_path}/rows.jsonl"


def test_a_folders_name_is_no_pattern(teacher, data):
    assert len(learn(teacher, data)) == 6


def test_a_teacher_has_no_dropout(copy, data):
    assert max(learn(copy, data)) < 1e-5


def test_a_teacher_has_no_jitter_and_says_so(data, tmp_path, capsys):
    experts = f"{data} {EXPERTS} --moe-layer-freq 1 --disable-bias-linear --train-iters 1"
    teach(tmp_path, experts, "--moe-input-jitter-eps 0.5")
    assert "--moe-input-jitter-eps 0.5: no effect" in capsys.readouterr().err
    assert max(learn(tmp_path, experts)) < 1e-5


def test_a_student_can_skip_steps_and_a_teacher_cannot(copy, data, tmp_path):
    flags = f"{data} {TEACH} --logits-save-dir {tmp_path}/new --skip-batches 2"
    assert "Skip them in the student alone" in objections(flags)
    found = learn(copy, data, "--skip-batches 2 --micro-batch-size 1")
    assert len(found) == 5 and max(found) < 1e-5


def test_other_data_of_the_same_name_is_refused_at_the_start(copy, corpus, data, tmp_path):
    other = f"--data-path {write_corpus(tmp_path / 'corpus', seed=1)}"
    student = f"--logits-load-dir {copy}"
    assert "corpus is not the data that it read" in objections(other, student)
    assert "had --dataloader-type single" in objections(data, student, "--dataloader-type cyclic")
    assert "Choose a new folder" in objections(other, TEACH, f"--logits-save-dir {copy}")
    assert not objections(other, TEACH, f"--logits-save-dir {tmp_path}/new")
    assert not objections(other, student, "--logits-load-ignore-hash")
    for suffix in (".bin", ".idx"):  # The same data is welcome from anywhere.
        shutil.copy(corpus + suffix, tmp_path)
    assert not objections(other, student)


def test_other_samples_are_refused_before_their_update(copy, tmp_path):
    other = f"--data-path {write_corpus(tmp_path / 'corpus', seed=1)}"
    (copy / "megatron_ext.json").write_text("{")
    assert "you can delete it" in objections(other, f"--logits-load-dir {copy}")
    (copy / "megatron_ext.json").unlink()
    seen = Divergence()
    refusal = attempt(lambda: learn(copy, other, seen=seen))
    assert "sample 0 differs, so step 1 was not made" in refusal and not seen.values
    assert min(learn(copy, other, "--logits-load-ignore-hash")) > 1e-3


def test_other_packing_is_refused(conversations, tmp_path):
    teach(tmp_path / "kd", conversations)
    student = f"{conversations} --logits-load-dir {tmp_path}/kd"
    assert "had --sft-packing True" in objections(student, "--no-sft-packing")
    assert max(learn(tmp_path / "kd", conversations)) < 1e-5


def test_a_student_that_ignores_errors_can_follow_its_teacher(copy, data, tmp_path):
    lenient = "--logits-load-ignore-errors"
    last = (copy / "dp0__16-24.tar").rename(tmp_path / "dp0__16-24.tar")
    assert "overtaken its teacher" in attempt(learn, copy, data, lenient)
    # The shard that comes late has one digest of another sample.
    content = last.read_bytes()
    place = content.index(b'"16": ') + 9
    last.write_bytes(content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :])

    class Late(Divergence):
        def on_train_step_end(self, context):
            shutil.copy(last, copy)

    refusal = attempt(lambda: learn(copy, data, lenient, seen=Late()))
    assert "sample 16 differs, so step 5 was not made" in refusal


def test_batch_sizes_that_upstream_cannot_pair_are_refused(copy, data):
    student = f"{data} --logits-load-dir {copy}"
    other = "--micro-batch-size 3 --global-batch-size 6 --train-iters 4"
    assert "--global-batch-size 6 must divide the teacher's 4" in objections(student, other)


def drop_first_step(shard):
    """As a teacher that skipped it would have written the shard."""
    draft = shard.with_suffix(".draft")
    with tarfile.open(shard) as whole, tarfile.open(draft, "w") as rest:
        header, _, *others = whole.getmembers()
        for member in [header, *others]:
            rest.addfile(member, whole.extractfile(member))
    draft.replace(shard)


@pytest.mark.slow
def test_a_gap_is_found_at_the_start_and_can_be_filled(copy, data):
    student, shard = f"{data} --logits-load-dir {copy}", copy / "dp0__8-16.tar"
    drop_first_step(shard)
    assert "for samples 8 to 12" in objections(student)
    shard.write_bytes(shard.read_bytes()[: tarfile.RECORDSIZE])
    assert "dp0__8-16.tar is cut short" in objections(student)
    shard.unlink()
    assert "8 to 16. Run the frozen teacher again, with --override-ckpt-iteration 2" in objections(
        student
    )
    teach(copy, data, "--override-ckpt-iteration 2")
    assert max(learn(copy, data)) < 1e-5


@pytest.mark.slow
def test_a_resumed_student_needs_only_the_shards_to_come(copy, data, tmp_path):
    saving = f"{data} --save {tmp_path}/student --auto-resume"
    with pytest.raises(SystemExit):
        learn(copy, saving, "--exit-interval 2")
    (copy / "dp0__0-8.tar").unlink()
    assert len(learn(copy, saving)) == 4


@pytest.mark.slow
def test_a_loaded_teacher_can_redo_any_shard(data, tmp_path):
    train(SMALL, data, f"--train-iters 1 --save {tmp_path}/base")
    folder, flags = tmp_path / "kd", f"{data} --pretrained-checkpoint {tmp_path}/base"
    teach(folder, flags)
    for name, step in [("dp0__0-8.tar", 0), ("dp0__16-24.tar", 4)]:
        (folder / name).unlink()
        way_out = f"--override-ckpt-iteration {step}"
        assert way_out in objections(flags, f"--logits-load-dir {folder}")
        teach(folder, flags, way_out)
    assert max(learn(folder, flags)) < 1e-5


def test_shards_that_are_in_the_way_are_named(copy, data):
    student = f"{data} --logits-load-dir {copy}"
    extra = Path(shutil.copy(copy / "dp0__8-16.tar", copy / "dp0__12-20.tar"))
    assert "dp0__12-20.tar overlap. Delete one" in objections(student)
    extra = extra.rename(copy / "a.tar")
    extra.write_text("no archive")
    assert f"cannot read {extra}" in objections(student)
    extra.unlink()
    assert not objections(student)


@pytest.mark.slow
def test_a_retro_teacher_has_no_dropout_in_its_encoder(tmp_path):
    retro = "--mock-data --retro-add-retriever --retro-chunk-length 8 --num-layers 6"
    teach(tmp_path, retro)
    quiet = "--retro-encoder-hidden-dropout 0 --retro-encoder-attention-dropout 0"
    assert max(learn(tmp_path, retro, quiet)) < 1e-5


def test_an_unwritable_folder_is_refused(data, tmp_path):
    (tmp_path / "file").touch()
    flags = f"{data} {TEACH} --logits-save-dir {tmp_path}/file/kd --save {tmp_path}/progress"
    assert "/file/kd: cannot write in" in objections(flags)


def test_stored_digests_and_fingerprints_keep_their_meaning(data, tmp_path):
    stored = shutil.copytree(STORED, tmp_path / "stored")
    other = f"--data-path {write_corpus(tmp_path / 'corpus', seed=1)} --train-iters 1"
    assert len(learn(stored, data, "--train-iters 1")) == 1
    assert "is not the data that it read" in objections(other, f"--logits-load-dir {stored}")
    (stored / "megatron_ext.json").unlink()
    assert "sample 0 differs" in attempt(learn, stored, other)


def test_a_digest_sees_each_token_and_its_place():
    from megatron_ext.features.distillation.digests import digests_of

    rows = torch.cartesian_prod(*[torch.arange(-1, 19)] * 3)
    assert len(digests_of(rows, torch.arange(3)).unique()) >= len(rows) - 1


@pytest.mark.parametrize(
    "layout", ["", "--pipeline-model-parallel-size 2", "--context-parallel-size 2"]
)
def test_samples_are_the_same_in_any_layout(layout, ranks, copy, data, tmp_path):
    """Either run may have the layout. A pipeline has other weights, so its KL is not zero."""
    assert len(ranks.run(2, learn, copy, data, layout)[1]) == 6
    ranks.run(2, teach, tmp_path / "kd", data, layout)
    assert len(learn(tmp_path / "kd", data, "--micro-batch-size 1")) == 6
    (tmp_path / "kd/megatron_ext.json").unlink()
    other = f"--data-path {write_corpus(tmp_path / 'corpus', seed=1)}"
    assert "sample 0 differs" in attempt(learn, tmp_path / "kd", other)


def test_on_transformer_engine(te_ranks, data, tmp_path):
    te_ranks.run(2, teach, tmp_path / "kd", data, DROPOUT)
    assert max(te_ranks.run(2, learn, tmp_path / "kd", data)[0]) < 1e-5


def test_packed_samples_on_transformer_engine(te_ranks, conversations, tmp_path):
    folder, flags = tmp_path / "kd", f"{conversations} --bf16"
    assert "needs --micro-batch-size 1" in te_ranks.run(1, attempt, teach, folder, flags)[0]
    te_ranks.run(1, teach, folder, flags, "--micro-batch-size 1")
    assert max(te_ranks.run(1, learn, folder, flags, "--micro-batch-size 1")[0]) < 1e-4
    assert max(te_ranks.run(1, learn, folder, flags, "--transformer-impl torch")[0]) < 1e-2
