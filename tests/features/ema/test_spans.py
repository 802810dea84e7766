"""A flat span of a parameter as boxes, and the averages that are saved so."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.training.callbacks import Callback

from megatron_ext.features.ema.spans import boxes
from tests.harness.runs import EXPERTS, LLAMA, stored_weights, train

EMA = "--ema-decay 0.5 --use-distributed-optimizer --train-iters 3 --eval-iters 0"


@given(st.lists(st.integers(1, 5), max_size=3), st.data())
def test_the_boxes_are_the_span_in_order(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    numbers, found = np.arange(math.prod(shape)).reshape(shape), []
    for corner, size in boxes(shape, start, stop):
        found += numbers[tuple(map(slice, corner, np.add(corner, size)))].flatten().tolist()
    assert found == list(range(start, stop))
    assert len([*boxes(shape, start, stop)]) <= max(1, 2 * len(shape) - 1)


def saved_elements(flags):
    """How many numbers this rank hands to a save of the average, and how many its model has."""
    from unittest import mock

    from megatron_ext.features.ema.average import Averager

    counts, state_dict = {}, Averager.state_dict

    def counting(self):
        state = state_dict(self)
        parts = [part.data for entry in state["averages"].values() for part in entry]
        held = {
            part.untyped_storage().data_ptr(): part.untyped_storage().nbytes() for part in parts
        }
        counts["saved"] = sum(held.values()) // 4
        return state

    class Witness(Callback):
        def on_train_start(self, context):
            counts["all"] = sum(each.numel() for each in context.model[0].parameters())

    with mock.patch.object(Averager, "state_dict", counting):
        train(flags, callbacks=[Witness()])
    return counts


def test_each_rank_saves_only_its_share(ranks, corpus, tmp_path):
    first, second = ranks.run(
        2, saved_elements, f"{LLAMA} {EMA} --data-path {corpus} --save {tmp_path}"
    )
    assert first["saved"] + second["saved"] == first["all"]
    assert max(first["saved"], second["saved"]) < 0.51 * first["all"]


@pytest.mark.parametrize(
    ("model", "processes", "layout"),
    [
        (LLAMA, 3, "--global-batch-size 12"),
        (LLAMA, 4, "--tensor-model-parallel-size 2 --sequence-parallel"),
        ("", 4, "--pipeline-model-parallel-size 2"),
        (f"{LLAMA} {EXPERTS}", 4, "--expert-model-parallel-size 2"),
        (LLAMA, 4, "--num-distributed-optimizer-instances 2"),
    ],
    ids=["dp3", "tp2-dp2", "tied-pp2-dp2", "ep2-dp2", "two-instances"],
)
def test_the_shards_add_up_and_load_in_another_layout(
    model, processes, layout, ranks, corpus, tmp_path
):
    flags = f"{model} {EMA} --data-path {corpus} --make-vocab-size-divisible-by 8 --save-interval 1"
    ranks.run(processes, train, flags, layout, f"--save {tmp_path}/a --ema-start-step 1")
    first, second, third = (stored_weights(tmp_path / f"a/iter_000000{n}") for n in (1, 2, 3))
    averages = stored_weights(tmp_path / "a/iter_0000003/callbacks/EMA")
    assert averages.keys() == {name for name in first if "expert_bias" not in name}
    for name, average in averages.items():
        expected = 0.25 * first[name] + 0.25 * second[name] + 0.5 * third[name]
        assert np.abs(average - expected).max() < 1e-6, name

    # With no update, a run that starts from the average saves it as its weights, in bf16.
    start = f"--pretrained-checkpoint {tmp_path}/a --use-ema --ema-seed-checkpoint {tmp_path}/a"
    once = f"--lr 0 --train-iters 1 --bf16 --ema-start-step 9 --save {tmp_path}/b"
    ranks.run(2, train, flags, start, once)
    weights = stored_weights(tmp_path / "b/iter_0000001")
    seeded = stored_weights(tmp_path / "b/iter_0000001/callbacks/EMA")
    for name, average in averages.items():
        assert np.array_equal(seeded[name], average), name
        assert np.allclose(weights[name], average, rtol=2**-8, atol=0), name
