"""Every change between two starts goes on as the docs say, or is refused with a way out."""

import io
import math
import random
from contextlib import redirect_stderr

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from megatron.training.callbacks import Callback

from megatron_ext.toolkit.ramps import rest_of_ramp
from tests.harness.checking import judged
from tests.harness.corpora import write_corpus
from tests.harness.matrix import SHARDED, TP
from tests.harness.runs import DROPOUT, TINY, attempt, train, weight_difference

OVERRIDE, KEEP = "--override-opt-param-scheduler", "--use-checkpoint-opt-param-scheduler"
SMALL = "--num-layers 1 --global-batch-size 4 --eval-iters 0"
FIRST = {
    "lr": 1e-2,
    "min-lr": 1e-3,
    "lr-decay-style": "cosine",
    "lr-warmup-iters": 1,
    "train-iters": 6,
    "global-batch-size": 4,
    "weight-decay": 0.5,
    "adam-beta2": 0.95,
}
OTHER = {
    "lr": [3e-3, 2e-2],
    "min-lr": [0.0, 2e-3],
    "lr-decay-style": ["linear", "constant"],
    "lr-warmup-iters": [0, 4],
    "train-iters": [5, 8],
    "global-batch-size": [8],
    "weight-decay": [0.0, 2.0],
    "adam-beta2": [0.5],
}


def spelt(settings):
    return " ".join(f"--{name} {value}" for name, value in settings.items())


def rate_at(samples, settings):
    warm_up, length = (
        settings[name] * settings["global-batch-size"]
        for name in ("lr-warmup-iters", "train-iters")
    )
    if warm_up and samples <= warm_up:
        return settings["lr"] * samples / warm_up
    done = min(1, (samples - warm_up) / (length - warm_up))
    shares = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings["min-lr"] + shares[settings["lr-decay-style"]] * (
        settings["lr"] - settings["min-lr"]
    )


class Trace(Callback):
    """Each step's samples, and one weight with its gradient. Rank 0 has it in any layout."""

    def __init__(self):
        self.steps = []

    def on_train_start(self, context):
        (self.weight,) = (p for n, p in context.model[0].named_parameters() if "position_emb" in n)
        context.model[0].register_forward_pre_hook(self.note, with_kwargs=True)

    def note(self, model, positional, named):
        self.steps[-1]["samples"] += named["input_ids"].tolist()

    def on_train_step_start(self, context):
        self.steps.append({"samples": [], "before": self.weight.detach().double().numpy()})

    def on_train_step_end(self, context):
        self.steps[-1]["gradient"] = self.weight.main_grad.double().numpy()
        self.steps[-1]["after"] = self.weight.detach().double().numpy()


def traced(*flags):
    trace = Trace()
    with redirect_stderr(notes := io.StringIO()):
        result = attempt(lambda: train(SMALL, "--clip-grad 0", *flags, callbacks=[trace]))
    return (result if isinstance(result, str) else trace.steps), notes.getvalue()


def adam_step(state, step, rate, settings):
    beta2, gradient = settings["adam-beta2"], step["gradient"]
    state["count"] += 1
    state["mean"] = 0.9 * state["mean"] + 0.1 * gradient
    state["square"] = beta2 * state["square"] + (1 - beta2) * gradient**2
    mean = state["mean"] / (1 - 0.9 ** state["count"])
    root = np.sqrt(state["square"] / (1 - beta2 ** state["count"]))
    return step["before"] * (1 - rate * settings["weight-decay"]) - rate * mean / (root + 1e-8)


@pytest.fixture(scope="module")
def starts(ranks, corpus, tmp_path_factory):
    """By optimizer: a run's folder and its steps. It is long enough to show the samples' order."""
    found = {}
    for optimizer in ("", SHARDED):
        folder = tmp_path_factory.mktemp("start")
        flags = f"--data-path {corpus} {spelt(FIRST)} {optimizer} --make-vocab-size-divisible-by 8"
        steps, _ = ranks.run(1, traced, flags, f"--save {folder} --save-interval 3")[0]
        found[optimizer] = flags, folder, steps
    longer, _ = ranks.run(1, traced, f"--data-path {corpus} --train-iters 14")[0]
    return found, [sample for step in longer for sample in step["samples"]]


@pytest.mark.parametrize("seed", range(20))
def test_a_drawn_change_gives_the_rate_samples_and_moments_that_the_docs_say(seed, starts, ranks):
    chance = random.Random(seed)
    changes = {name: chance.choice(OTHER[name]) for name in chance.sample(list(OTHER), seed % 4)}
    decision = ["", OVERRIDE, KEEP, "--no-load-optim", OVERRIDE][seed % 5]
    optimizer = chance.choice(["", "", SHARDED])
    elsewhere = [(1, ""), (1, "--transformer-impl local"), (1, "--no-load-rng")]
    size, layout = chance.choice(elsewhere + ([] if optimizer else [(2, TP), (2, "")]))
    (flags, folder, first_steps), order = starts[0][optimizer], starts[1]
    flags += f" {spelt(changes)} {decision} {layout} --load {folder} --ckpt-step 3"
    steps, notes = ranks.run(size, traced, flags)[0]

    is_refused = not decision and bool(changes.keys() - {"adam-beta2"})
    errors = judged(f"{SMALL} {flags} --world-size {size} --device cpu", base=TINY).errors
    assert bool(errors) == is_refused
    if is_refused:
        assert OVERRIDE in steps and OVERRIDE in errors[0]
        return

    now = FIRST | changes
    schedule = FIRST | {"adam-beta2": now["adam-beta2"]} if decision == KEEP else now
    state = {"count": 0, "mean": 0, "square": 0}
    position = consumed = 12
    if decision == "--no-load-optim":
        position = 0
        assert "starts again, warm-up included" in notes
    else:
        for number, step in enumerate(first_steps[:3]):
            adam_step(state, step, rate_at(4 * number, FIRST), FIRST)
        assert all(f"--{name} was" in notes for name in changes.keys() & {"lr", "adam-beta2"})
    assert len(steps) == now["train-iters"] - 3
    np.testing.assert_array_equal(steps[0]["before"], first_steps[2]["after"])
    for step in steps:
        batch = order[consumed : consumed + now["global-batch-size"]]
        is_shared_out = size == 2 and not layout
        own = [sample for n, sample in enumerate(batch) if not is_shared_out or n % 4 < 2]
        assert step["samples"] == own
        expected = adam_step(state, step, rate_at(position, schedule), schedule)
        np.testing.assert_allclose(step["after"], expected, atol=2e-6)
        position, consumed = position + len(batch), consumed + len(batch)
    assert "not in the order" not in notes


@pytest.fixture
def flags(corpus):
    return f"{SMALL} --data-path {corpus}"


class Rates(Callback):
    def on_train_end(self, context):
        self.rates = sorted({group["lr"] for group in context.optimizer.param_groups})


@pytest.mark.parametrize(
    ("more", "rates"),
    [
        ("--bf16", [5e-4]),
        ("--ckpt-format torch", [5e-4]),
        ("--decoupled-lr 7e-3", [5e-4, 7e-3]),
        ("--use-mup --mup-base-hidden-size 16", [2.5e-4, 5e-4]),
    ],
)
@pytest.mark.slow
def test_a_new_rate_leaves_each_group_its_own(more, rates, flags, tmp_path):
    flags += f" {more} --save {tmp_path} --auto-resume"
    train(flags, "--train-iters 1")
    train(flags, f"--train-iters 2 --lr 5e-4 {OVERRIDE}", callbacks=[seen := Rates()])
    assert seen.rates == pytest.approx(rates)


def test_a_new_rate_on_transformer_engine(te_ranks, flags, tmp_path):
    flags += f" {SHARDED} --clip-grad 0"
    steps, _ = te_ranks.run(1, traced, flags, f"--save {tmp_path} --save-interval 3")[0]
    again = f"--load {tmp_path} --ckpt-step 3 --lr 5e-4 {OVERRIDE}"
    (halved, *_), _ = te_ranks.run(1, traced, flags, again)[0]
    update = steps[3]["after"] - steps[3]["before"]
    np.testing.assert_allclose(halved["after"] - halved["before"], update / 2, atol=2e-7)


@pytest.mark.slow
def test_a_script_that_always_overrides_resumes_exactly_after_a_skipped_step(flags, tmp_path):
    flags += f" --lr-decay-style linear --skip-batches 2 {OVERRIDE}"
    train(flags, f"--save {tmp_path}/a --save-interval 3")
    train(flags, f"--load {tmp_path}/a --ckpt-step 3 --save {tmp_path}/b")
    assert weight_difference(tmp_path / "a/iter_0000005", tmp_path / "b/iter_0000005") == 0


@pytest.mark.slow
def test_a_kept_schedule_is_what_the_next_checkpoint_says(flags, tmp_path):
    flags += f" --save {tmp_path} --auto-resume"
    train(flags, "--train-iters 1")
    train(flags, f"--train-iters 2 --lr 5e-4 {KEEP}")
    assert "--lr was 0.001" in attempt(train, flags, "--train-iters 2 --lr 5e-4")


@pytest.mark.parametrize(
    ("first", "then", "size"),
    [
        ("", "--bf16", 1),
        ("--bf16", "", 1),
        ("", "--decoupled-lr 1e-2", 1),
        ("", SHARDED, 1),
        ("", "--optimizer sgd", 1),
        ("--no-save-optim", "", 1),
        (SHARDED, f"{SHARDED} {TP}", 2),
        ("--num-experts 2", "--num-experts 2 --expert-model-parallel-size 2", 2),
    ],
)
def test_a_state_that_does_not_fit_is_refused_and_the_way_out_works(
    first, then, size, flags, ranks, tmp_path
):
    flags += " --train-iters 2 --disable-bias-linear --make-vocab-size-divisible-by 8"
    ranks.run(1, train, flags, first, f"--save {tmp_path} --save-interval 1")
    flags += f" {then} --load {tmp_path} --ckpt-step 1"
    errors = judged(f"{flags} --world-size {size} --device cpu", base=TINY).errors
    assert "--no-load-optim" in errors[-1]
    assert len(ranks.run(size, train, flags, "--no-load-optim")[-1].losses) == 1


@pytest.mark.slow
def test_notes_say_what_is_reset_or_overruled(flags, tmp_path, capsys):
    train(flags, DROPOUT, f"--train-iters 2 --save {tmp_path} --save-interval 1")
    flags += f" {DROPOUT} --train-iters 2 --no-load-rng"
    train(flags, f"--load {tmp_path} --ckpt-step 1")
    assert "random state is not loaded" in capsys.readouterr().err
    train(flags, f"--save {tmp_path} --auto-resume")
    assert "--no-load-rng is for the first start only" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_is_shuffled_anew_says_so(tmp_path, capsys):
    corpus = write_corpus(tmp_path / "few", documents=60)
    flags = f"{SMALL} --data-path {corpus} --save {tmp_path}/run --auto-resume {OVERRIDE}"
    train(flags, "--train-iters 2")
    train(flags, "--train-iters 3")
    assert "not in the order" not in capsys.readouterr().err
    train(flags, "--train-iters 14")
    assert "not in the order" in capsys.readouterr().err


class Sizes(Callback):
    def __init__(self):
        self.consumed = []

    def on_log(self, context):
        self.consumed.append(context.train_state.consumed_train_samples)


def consumed_in(*flags):
    base = TINY.replace("--train-iters 5", "").replace("--global-batch-size 8", "")
    train("--num-layers 1 --log-interval 1", *flags, base=base, callbacks=[sizes := Sizes()])
    return sizes.consumed


@pytest.fixture
def blend(corpus):
    """Unlike one corpus, it has no more samples than were asked for."""
    return f"--data-path 1 {corpus} 1 {corpus}"


@pytest.mark.slow
def test_a_finished_blend_has_nothing_left_to_do(blend, tmp_path):
    flags = f"{blend} --global-batch-size 4 --train-iters 2 --save {tmp_path} --auto-resume"
    assert consumed_in(flags) == [4, 8]
    assert consumed_in(flags) == []


@pytest.mark.parametrize(
    ("ramp", "expected"),
    [
        ("--global-batch-size 8 --rampup-batch-size 4 4 8 --train-samples 18", [4, 8, 16, 18]),
        ("--global-batch-size 8 --rampup-batch-size 4 4 8 --train-samples 17", [4, 8, 16]),
        ("--step-batch-size-schedule 0:8 --train-samples 20", [8, 16, 20]),
    ],
)
@pytest.mark.slow
def test_a_ramp_ends_on_its_last_sample(ramp, expected, blend, tmp_path):
    flags = f"{blend} {ramp} --save {tmp_path}"
    assert consumed_in(flags, "--save-interval 2") == expected
    assert (tmp_path / f"iter_{len(expected):07d}").is_dir()
    assert consumed_in(flags, f"--load {tmp_path}") == []
    assert consumed_in(flags, f"--load {tmp_path} --ckpt-step 2") == expected[2:]


@given(
    st.lists(st.tuples(st.integers(1, 30), st.integers(1, 6)), min_size=1, max_size=4),
    st.integers(0, 40),
    st.integers(1, 120),
    st.integers(1, 3),
)
def test_the_rest_of_a_ramp_is_that_of_a_walk(pieces, consumed, total, unit):
    schedule = [(sum(n for n, _ in pieces[:i]), size * unit) for i, (_, size) in enumerate(pieces)]
    steps, end = 0, consumed
    while total - end >= unit:
        batch = [size for start, size in schedule if start <= end][-1]
        steps, end = steps + 1, end + min(batch, (total - end) // unit * unit)
    rest = rest_of_ramp(schedule, consumed, total, unit)
    assert (rest.steps, rest.end) == (steps, end)


@pytest.mark.slow
def test_train_samples_are_all_consumed_after_the_batch_has_grown(blend, tmp_path):
    flags = f"{blend} --train-samples 24 --eval-interval 1 --save {tmp_path}"
    consumed_in(flags, "--global-batch-size 2 --save-interval 4")
    again = f"--global-batch-size 8 --load {tmp_path} --ckpt-step 4"
    assert consumed_in(flags, again) == [16, 24]


@pytest.mark.slow
def test_train_iters_have_samples_after_the_batch_has_shrunk(blend, tmp_path, capsys):
    flags = f"{blend} --train-iters 4 --eval-interval 1 --save {tmp_path}"
    consumed_in(flags, "--global-batch-size 8 --save-interval 2")
    again = f"--global-batch-size 2 --load {tmp_path} --ckpt-step 2 {OVERRIDE}"
    assert consumed_in(flags, again) == [18, 20]
    assert "The rest repeat the first ones" in capsys.readouterr().err


def test_a_run_whose_first_steps_overflow_validates_and_saves(corpus, ranks, tmp_path):
    flags = (
        f"--data-path {corpus} --num-layers 1 --fp16 --initial-loss-scale 2097152 --hysteresis 1"
    )
    flags += f" {SHARDED} --eval-interval 1 --train-iters 8 --save-interval 1"
    plain = ranks.run(2, train, flags)[0]
    overlap = f"--overlap-grad-reduce --overlap-param-gather --save {tmp_path}"
    overlapped = ranks.run(2, train, flags, overlap)[0]
    assert 0 < len(plain.gradient_norms) < 7 and (tmp_path / "iter_0000001").is_dir()
    assert overlapped.validation_losses == plain.validation_losses
