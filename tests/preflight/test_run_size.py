"""What `check` says of a run's size, and in which order."""

import pytest
from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from tests.harness.checking import judged
from tests.harness.runs import TINY, train


@pytest.mark.parametrize(
    "flags",
    [
        "--global-batch-size 4 --train-samples 11",
        "--step-batch-size-schedule '0:2 100:4 9K:4' --train-iters 4",
        "--rampup-batch-size 2 2 5 --global-batch-size 6 --train-samples 15",
    ],
)
def test_the_size_is_what_a_run_consumes(flags):
    base = TINY.replace("--global-batch-size 8 --train-iters 5", "--mock-data --num-layers 1")
    seen = {}

    class Counter(Callback):
        def on_train_end(self, context):
            state = context.train_state
            seen.update(steps=state.iteration, total_tokens=state.consumed_train_samples * 32)
            seen.update(accumulation_steps=get_num_microbatches())

    train(flags, "--eval-iters 0 --num-workers 0", base=base, callbacks=[Counter()])
    size = judged(f"{flags} --skip-files", base=base).size
    assert len(seen) == 3 and {name: getattr(size, name) for name in seen} == seen


def test_findings_come_first_then_the_size_and_the_values_only_on_request(capsys):
    words = "check --config tiny --world-size 4 --tensor-model-parallel-size 2 --save-interval 5"
    main([*words.split(), "--skip-files"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("note:") and lines[-6].startswith("ok:")
    assert lines[-4:] == [
        "data-parallel size  2",
        "accumulation steps  2 (micro-batches of 4)",
        "tokens per step     1,024 (16 samples of 64)",
        "total tokens        20,480 (20 steps)",
    ]
    main([*words.split(), "--skip-files", "--verbose"])
    text = capsys.readouterr().out
    assert text.startswith("note:") and "recipe tiny:" in text.partition("total tokens")[2]


def test_a_length_that_is_in_unopened_files_is_not_made_up():
    size = judged("--config tiny --data-path x --train-epochs 2", base="--skip-files").size
    assert size.tokens_per_step == 1024 and size.total_tokens is None
