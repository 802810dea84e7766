"""The moving average and the distillation loss, against their formulas in fp64."""

import numpy as np
import pytest
import torch
import transformers
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from megatron_ext.convert.torch_dist import CheckpointReader
from megatron_ext.inference.loading import open_checkpoint
from tests.harness.runs import largest_difference
from tests.harness.tuning import TUNING, tune

EMA = (
    "--train-iters 6 --ema-decay 0.75 --ema-start-step 1 --ema-update-interval 2 --save-interval 1"
)


def weights(step):
    reader = CheckpointReader(step)
    return {name: reader[name].double().numpy() for name in reader.shapes}


def averages(run, step):
    return weights(run / f"iter_{step:07d}/callbacks/EMA")


@pytest.mark.parametrize(
    "layout",
    [
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
        "--tensor-model-parallel-size 2",
    ],
)
def test_the_average_and_its_resume(layout, imported, corpus, ranks, tmp_path):
    base, flags = imported("llama")[1], f"--data-path {corpus} {EMA} {layout}"
    ranks.run(2, tune, base, flags, f"--save {tmp_path}/a")
    first, third, fifth = (weights(tmp_path / f"a/iter_000000{step}") for step in (1, 3, 5))
    found = averages(tmp_path / "a", 6)
    assert found.keys() == first.keys()
    for name, average in found.items():
        expected = 0.75 * (0.75 * first[name] + 0.25 * third[name]) + 0.25 * fifth[name]
        assert np.abs(average - expected).max() < 1e-6
    ranks.run(2, tune, base, flags, f"--load {tmp_path}/a --ckpt-step 4 --save {tmp_path}/b")
    assert all(np.array_equal(found[name], v) for name, v in averages(tmp_path / "b", 6).items())


@pytest.mark.parametrize("more", ["", "--lora-rank 2"])
@pytest.mark.slow
def test_the_average_is_used_when_asked_for(more, imported, corpus, tmp_path, refusal):
    base, tokens = imported("gpt2")[1], torch.arange(20)[None]
    once = "--ema-decay 0.5 --ema-start-step 2 --ema-update-interval 9 --save-interval 2"
    tune(base, f"--data-path {corpus} {once} {more} --save {tmp_path}/run")
    with open_checkpoint(tmp_path / "run/iter_0000002") as model:
        expected = model.logits(tokens)
    with open_checkpoint(tmp_path / "run", "--use-ema") as model:
        assert torch.equal(model.logits(tokens), expected)
    main(f"export-hf {tmp_path}/run {tmp_path}/out --use-ema --verify".split())
    assert "has no average" in refusal(f"generate --load {base} --prompt a --use-ema")


@pytest.mark.slow
def test_a_run_that_starts_from_an_average(imported, corpus, tmp_path, refusal):
    data = f"--data-path {corpus}"
    tune(imported("gpt2")[1], data, f"--ema-decay 0.5 --save {tmp_path}/a")
    flags = f"{data} --use-ema --save {tmp_path}/b --save-interval 2"
    whole = tune(tmp_path / "a", flags)
    again = tune(tmp_path / "a", flags, f"--load {tmp_path}/b --ckpt-step 2 --save {tmp_path}/c")
    assert again.losses == whole.losses[2:]
    assert "cannot be the frozen model" in refusal(
        f"train {TUNING} {data} --pretrained-checkpoint {tmp_path}/a --use-ema --lora-rank 2"
    )


def test_a_seed_is_where_the_average_starts(imported, corpus, tmp_path):
    base = imported("gpt2")[1]
    flags = f"--ema-decay 0.5 --ema-start-step 2 --ema-seed-checkpoint {base} --save {tmp_path}"
    tune(base, f"--data-path {corpus}", flags)
    name = "decoder.layers.1.mlp.linear_fc1.weight"
    expected = (weights(base / "release")[name] + weights(tmp_path / "iter_0000003")[name]) / 2
    assert np.allclose(averages(tmp_path, 3)[name], expected, atol=1e-6)


def test_a_teacher_leaves_its_model_alone(imported, corpus, tmp_path, refusal):
    base = imported("gpt2")[1]
    dump = f"--freeze-all-layers --logits-save-dir {tmp_path} --logits-save-top-k 4 --save {base}"
    assert "would overwrite" in refusal(
        f"train {TUNING} --data-path {corpus} --pretrained-checkpoint {base} {dump}"
    )
    for _ in range(2):  # Its own progress is no model.
        tune(base, f"--data-path {corpus}", dump, f"--save {tmp_path}/progress")


def test_the_distillation_loss_and_its_gradient(imported, corpus, tmp_path, ranks, refusal):
    (teacher, teachers), (student, students) = imported("llama"), imported("gpt2")
    data = f"--data-path {corpus} --micro-batch-size 4 --padded-vocab-size 259"
    dump = f"--logits-save-dir {tmp_path} --logits-save-top-k 8 --logits-save-dtype fp32"
    with pytest.raises(SystemExit):
        tune(teachers, data, dump, "--freeze-all-layers --exit-interval 2")
    distill = f"{data} --logits-load-dir {tmp_path} --logits-load-kd-loss-alpha 0.7"
    assert "covers only 8 of 12" in refusal(
        f"train {TUNING} --load {students} --finetune {distill}"
    )
    tune(teachers, data, dump, "--freeze-all-layers")

    shorter = f"train {TUNING} --load {students} --finetune {distill} --seq-length 16"
    assert "had --seq-length 32, not 16" in refusal(shorter)

    class Witness(Callback):
        def __init__(self):
            self.inputs, self.losses = [], []

        def on_train_start(self, context):
            unwrap_model(context.model[0]).register_forward_pre_hook(
                lambda _, __, inputs: self.inputs.append(inputs), with_kwargs=True
            )

        def on_train_step_end(self, context):
            self.losses.append(float(context.loss_dict["total loss"]))

    record = tune(students, distill, callbacks=[seen := Witness()])
    tokens, labels = seen.inputs[0]["input_ids"], seen.inputs[0]["labels"]
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(f).double() for f in (teacher, student)
    ]
    wanted, given = (model(tokens).logits.softmax(dim=2) for model in models)
    top, places = wanted.detach().topk(8)
    p, q = (torch.cat([x, 1 - x.sum(2, keepdim=True)], 2) for x in (top, given.gather(2, places)))
    loss = (
        0.7 * (p * (p / q).log()).sum(2).mean()
        - 0.3 * given.gather(2, labels[..., None]).log().mean()
    )
    assert seen.losses[0] == pytest.approx(loss.item(), abs=1e-4)
    gradients = torch.autograd.grad(loss, list(models[1].parameters()))
    assert record.gradient_norms[0] == pytest.approx(
        torch.nn.utils.get_total_norm(gradients).item(), rel=1e-3
    )

    record = tune(students, distill, "--padded-vocab-size 260")
    split = ranks.run(
        2, tune, students, distill, "--tensor-model-parallel-size 2 --padded-vocab-size 260"
    )[0]
    assert largest_difference(split, record) < 1e-3
    assert "seed is 1234 there" in refusal(
        f"train {TUNING} --load {students} --finetune {distill} --seed 1"
    )
