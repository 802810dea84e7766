import itertools
import re

import pytest
import torch

from megatron_ext.arguments.parsing import read_command
from megatron_ext.job.validation import validate
from tests.harness import deepseek
from tests.harness.corpora import EOD
from tests.harness.runs import LATENT, LLAMA, TINY, largest_difference, train

# With no learning rate, the recorded weights are those that the gradients were taken at.
ONE_STEP = f"""
    {LATENT} --rope-type rope --rotary-scaling-factor 1 --num-layers 2 --global-batch-size 2
    --train-iters 1 --lr 0 --clip-grad 1e9 --eval-iters 0 --log-interval 1
"""


def one_batch():
    torch.manual_seed(0)
    text = torch.randint(EOD, (2, 33))
    text[0, [6, 8, 9, 20]] = text[1, [14, 31]] = EOD
    return text


@pytest.mark.parametrize("packed", [False, True], ids=["plain", "packed"])
@pytest.mark.parametrize(
    ("spelling", "weight"),
    [
        ("--num-nextn-predict-layers 2", 0.3),
        ("--num-nextn-predict-layers 2 --share-mtp-embedding-and-output-weight", 0.3),
        ("--mtp-num-layers 2", 0.1),
    ],
)
def test_losses_and_gradients_follow_the_formula(spelling, weight, packed, capsys):
    text = one_batch()
    samples = [
        {
            "tokens": row[:-1],
            "labels": row[1:],
            "loss_mask": torch.ones(32),
            "position_ids": torch.arange(32),
        }
        for row in text
    ]
    flags = f"{ONE_STEP} {spelling} {'--reset-attention-mask' * packed}"
    record = train(flags, dataset_provider=lambda _: (samples, None, None))

    weights = {name[2:]: torch.tensor(w, requires_grad=True) for name, w in record.weights.items()}
    own_tables = [name for name in weights if "mtp_heads" in name or ".embedding" in name]
    assert len(own_tables) == (4 if spelling == "--num-nextn-predict-layers 2" else 0)
    documents = []
    for row in text:
        ends = (row[:-1] == EOD).nonzero().flatten().add(1).tolist() if packed else []
        for start, end in itertools.pairwise(sorted({0, *ends, 32})):
            tokens, labels = row[start:end], row[start + 1 : end + 1]
            documents.append(deepseek.token_losses(weights, tokens, labels, end in ends, 2, 2))
    main, *depths = (torch.cat(losses).mean() for losses in zip(*documents, strict=True))
    (main + weight / 2 * sum(depths)).backward()

    logged = [float(loss) for loss in re.findall(r"mtp_\d loss: (\S+)", capsys.readouterr().out)]
    assert [*record.losses, *logged] == pytest.approx(
        [each.item() for each in (main, *depths)], 1e-5
    )
    for name, tensor in weights.items():
        gradient = torch.tensor(record.gradients[f"0.{name}"])
        torch.testing.assert_close(gradient, tensor.grad, atol=1e-5, rtol=1e-4, msg=name)


@pytest.mark.parametrize(
    "extra", ["", "--mtp-detach-heads", "--mtp-use-repeated-layer", "--mtp-kl-loss-weight 0.5"]
)
@pytest.mark.slow
def test_shared_depths_match_upstreams(extra, corpus):
    flags = f"{LLAMA} --mtp-num-layers 2 {extra} --data-path {corpus}"
    assert largest_difference(train(flags), train(flags, "--transformer-impl local")) < 1e-4


@pytest.mark.parametrize(
    ("flags", "depths", "weight"),
    [
        ("--num-nextn-predict-layers 0", None, 0.1),
        ("--mtp-num-layers 1 --mtp-loss-scale 0.5", 1, 0.5),
        ("--num-nextn-predict-layers 1 --mtp-loss-scaling-factor 0.2", 1, 0.2),
        ("--num-nextn-predict-layers 2 --mtp-num-layers 2", 2, 0.3),
    ],
)
def test_the_two_spellings_mix(flags, depths, weight):
    model = validate(read_command(f"{TINY} {LLAMA} {flags}".split())).config.model.transformer
    assert (model.mtp_num_layers, model.mtp_loss_scaling_factor) == (depths, weight)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{LLAMA} --num-nextn-predict-layers 1 --mtp-num-layers 2", "disagree"),
        (f"{LLAMA} --mtp-loss-scale 0.3 --mtp-loss-scaling-factor 0.1", "disagree"),
        ("--mtp-num-layers 1", "--mtp-num-layers 1 needs --position-embedding-type rope"),
    ],
)
def test_mistakes(flags, message, refusal):
    assert message in refusal(f"train {TINY} --mock-data {flags}")
