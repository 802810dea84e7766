"""A checkpoint that moves between kernels and machines. The proof is the next update's weights."""

import functools
import itertools
import json
import shutil

import pytest
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata

from tests.harness.matrix import MODELS, SHARDED, SP
from tests.harness.runs import (
    DEEPSEEK,
    GPT2,
    LLAMA,
    attempt,
    largest_difference,
    train,
    update_error,
    weight_difference,
)
from tests.harness.workloads import RETRO

RESHARDABLE = "--dist-ckpt-optim-fully-reshardable"
SMALL = "--num-layers 2 --global-batch-size 4 --eval-iters 0 --train-iters 3"
MODEL = f"{MODELS['moe']} --moe-layer-freq [0,1] --softmax-type learnable"
# Each place is a set of kernels, and whether its machine is a GPU node with TE's Adam.
PLACES = {
    "te": ("transformer_engine", True),
    "torch": ("torch", False),
    "local": ("local", False),
    "torch-beside-te": ("torch", True),
}


@pytest.fixture(scope="module")
def run(ranks, te_ranks, corpus):
    def at(place, *flags, processes=1):
        impl, on_gpu = PLACES[place]
        flags = *flags, f"--data-path {corpus} --transformer-impl {impl} --num-workers 0"
        return (te_ranks if on_gpu else ranks).run(processes, attempt, train, SMALL, *flags)[0]

    return at


@pytest.fixture(scope="module")
def unbroken(run, tmp_path_factory):
    """The folder of a run that has saved each of its steps."""

    @functools.cache
    def folder(place, flags, processes=1):
        saved = tmp_path_factory.mktemp(place)
        record = run(place, flags, f"--save {saved} --save-interval 1", processes=processes)
        assert not isinstance(record, str), record
        return saved

    return folder


def resumed_from(folder, into):
    return f"--load {folder} --ckpt-step 2 --save {into}"


def drift(folder, other):
    return weight_difference(folder / "iter_0000003", other / "iter_0000003")


@pytest.mark.parametrize("optimizer", ["", SHARDED, f"{SHARDED} {RESHARDABLE}"])
@pytest.mark.parametrize(("first", "second"), list(itertools.permutations(PLACES, 2)))
def test_a_resume_makes_the_same_update_or_is_refused(
    first, second, optimizer, run, unbroken, tmp_path
):
    flags = f"{MODEL} {optimizer}"
    saved = unbroken(first, flags)
    outcome = run(second, flags, resumed_from(saved, tmp_path))
    if optimizer == SHARDED and "te" in (first, second):
        assert "in the order of" in outcome and RESHARDABLE in outcome
        assert not list(tmp_path.glob("iter_*"))
    else:
        assert drift(tmp_path, saved) < 1e-5


@pytest.mark.parametrize(("first", "second"), [("te", "torch"), ("torch", "te")])
@pytest.mark.slow
def test_each_way_out_of_a_refusal_works(first, second, run, unbroken, tmp_path):
    flags = f"{MODEL} {SHARDED}"
    saved = unbroken(first, flags, 2)
    bridge, kept, fresh = (tmp_path / name for name in ("bridge", "kept", "fresh"))
    resave = f"--load {saved} --ckpt-step 1 --save {bridge} --save-interval 1 {RESHARDABLE}"
    run(first, flags, resave, processes=2)
    run(second, flags, resumed_from(bridge, kept), processes=2)
    assert drift(kept, saved) < 1e-5
    run(second, flags, resumed_from(saved, fresh), "--no-load-optim")
    # Adam's first step moves each weight by the rate, and a scrambled one would move by about 1.
    assert 1e-5 < drift(fresh, saved) < 3e-3


@pytest.mark.parametrize(
    ("first", "second", "more"),
    [
        ("te", "torch", "--bf16"),
        ("torch", "te", "--bf16"),
        ("torch", "te", "--optimizer sgd"),
        ("torch", "torch-beside-te", f"--bf16 {SHARDED}"),
    ],
)
def test_other_optimizers_and_precisions_move_too(first, second, more, run, unbroken, tmp_path):
    flags = f"{LLAMA} {more} --lr 1e-2"  # The update must be larger than bf16's rounding.
    saved = unbroken(first, flags)
    run(second, flags, resumed_from(saved, tmp_path / "kept"))
    run(second, flags, resumed_from(saved, tmp_path / "lost"), "--no-load-optim")
    assert update_error(tmp_path / "kept", saved) < (0.1 if "bf16" in more else 1e-3)
    assert update_error(tmp_path / "lost", saved) > 0.3


def test_a_run_that_goes_there_and_back_counts_its_steps(run, unbroken, tmp_path):
    saved = unbroken("te", f"{MODEL} ")
    run("torch", MODEL, f"--load {saved} --ckpt-step 1 --save {tmp_path}/a --save-interval 1")
    run("te", MODEL, resumed_from(tmp_path / "a", tmp_path / "b"))
    assert drift(tmp_path / "b", saved) < 1e-5


def test_te_resumes_from_a_save_before_its_first_update(run, unbroken, tmp_path):
    flags = f"{LLAMA} {SHARDED} --fp16 --initial-loss-scale 1e30"
    saved = unbroken("te", flags)
    for place, more in [("te", ""), ("torch", "--no-load-optim")]:
        run(place, flags, more, resumed_from(saved, tmp_path / place))
        assert drift(tmp_path / place, saved) == 0


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"{LLAMA} --num-experts 2", "--no-moe-grouped-gemm"),
        (f"{LLAMA} {SP}", "--parallel-linear-impl overlap"),
        (
            f"{LLAMA} {SP} --num-experts 2",
            "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1",
        ),
    ],
    ids=["grouped", "overlap", "experts-split-otherwise"],
)
def test_a_flag_that_reorders_tes_parameters_is_refused(before, after, run, unbroken, tmp_path):
    flags = f"{before} {SHARDED}"
    resume = resumed_from(unbroken("te", flags, 2), tmp_path)
    # No format carries the state into a layout in which experts have an optimizer of their own.
    way_out = "--no-load-optim" if "--expert-model-parallel-size" in after else RESHARDABLE
    assert way_out in run("te", flags, after, resume, processes=2)


def test_an_order_that_the_flags_do_not_show_is_refused(run, unbroken, tmp_path):
    flags = f"{MODEL} {SHARDED}"
    saved = shutil.copytree(unbroken("torch", flags), tmp_path / "saved")
    theirs = json.loads((unbroken("te", flags) / "iter_0000002/megatron_ext.json").read_text())
    path = saved / "iter_0000002/megatron_ext.json"
    manifest = json.loads(path.read_text()) | {"parameter_order": theirs["parameter_order"]}
    path.write_text(json.dumps(manifest))
    assert "in another order" in run("torch", flags, resumed_from(saved, tmp_path / "next"))


def test_the_order_is_the_same_for_any_number_of_replicas(run, unbroken, tmp_path):
    flags = f"{MODEL} {SHARDED}"
    saved = unbroken("te", flags, 2)
    run("te", flags, resumed_from(saved, tmp_path))
    assert drift(tmp_path, saved) < 1e-5


LATENT_MODEL = f"{DEEPSEEK} --moe-layer-freq [0,1] --no-rope-fusion"


@pytest.mark.parametrize(
    "model",
    [MODEL, LATENT_MODEL, LATENT_MODEL.replace("--q-lora-rank 16", ""), GPT2],
    ids=["moe", "deepseek", "deepseek-lite", "gpt2"],
)
def test_we_store_all_that_plain_megatron_asks_for_on_te(model, unbroken):
    ours, theirs = (
        load_sharded_metadata(str(unbroken(place, model) / "iter_0000002")).keys()
        for place in ("torch", "te")
    )
    assert ours == theirs


@pytest.mark.parametrize(("first", "second"), [("te", "torch"), ("torch", "te"), ("local", "te")])
def test_weights_in_the_torch_format_move_and_its_optimizer_does_not(
    first, second, run, unbroken, tmp_path
):
    flags = f"{MODEL} --ckpt-format torch"
    start = f"--load {unbroken(first, flags)} --ckpt-step 2"
    there, here = (run(place, flags, start, "--finetune") for place in (first, second))
    assert largest_difference(here, there) < 1e-4
    way_out = f"{RESHARDABLE} --ckpt-format torch_dist --auto-detect-ckpt-format"
    assert way_out in run(second, flags, start)
    run(first, flags, start, f"--ckpt-step 1 --save {tmp_path}/a --save-interval 1", way_out)
    run(second, MODEL, resumed_from(tmp_path / "a", tmp_path / "b"))
    assert drift(tmp_path / "b", tmp_path / "a") < 1e-5


def test_retro_is_fitted_to_another_kernels_gpt_in_the_torch_format(te_ranks, tmp_path):
    flags = f"{LLAMA} --mock-data --ckpt-format torch --train-iters 2 --num-workers 0"
    te_ranks.run(1, train, flags, f"--lr 5e-2 --save {tmp_path}")
    start = f"--load {tmp_path} --finetune"
    (gpt,) = te_ranks.run(1, train, flags, start)
    assert train(flags, start, RETRO).losses[0] == pytest.approx(gpt.losses[0], abs=1e-5)


@pytest.mark.parametrize("persistent_steps", ["none", "an older one"])
def test_a_non_persistent_checkpoint_has_the_same_guards(persistent_steps, run, tmp_path):
    flags = f"{LLAMA} {SHARDED} --non-persistent-ckpt-type global --non-persistent-save-interval 2"
    whole = run("te", flags, f"--save {tmp_path} --save-interval 100")
    shutil.rmtree(tmp_path / "iter_0000003")
    for tracker in tmp_path.glob("latest*"):
        tracker.unlink()
    if persistent_steps != "none":  # Which, by itself, would load anywhere.
        run("te", LLAMA, SHARDED, RESHARDABLE, f"--train-iters 1 --save {tmp_path}")
    assert "non_persistent/iter_0000002 has its" in run("torch", flags, f"--load {tmp_path}")
    assert run("te", flags, f"--load {tmp_path}").losses == whole.losses[2:]
