"""What a user sees of a run, and the hooks of `megatron_ext.pretrain`."""

import functools
import os
import re

import pytest
import torch
from megatron.training import get_args, print_rank_0
from megatron.training.callbacks import Callback
from megatron.training.losses import language_model_loss
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron_ext import remove_original_params
from tests.harness.runs import LLAMA, TINY, train, train_compiled


def test_the_output_is_a_summary_and_upstreams_iteration_lines(corpus, tmp_path, capsys):
    record = train(f"--data-path {corpus} --log-interval 1 --tensorboard-dir {tmp_path}")
    output = capsys.readouterr().out
    before, _ = output.split(" iteration        1/", 1)
    assert len(before.splitlines()) <= 40
    parameters = sum(weight.size for weight in record.weights.values())
    for expected in ("CPU", "torch, uncompiled", f"{parameters:,} parameters", corpus, "--lr 1e-3"):
        assert expected in before
    lines = re.findall(r"lm loss: (\S+) \|.* tokens per second: \d+ \| time left: \S+ \|", output)
    assert [float(loss) for loss in lines] == pytest.approx(record.losses, rel=1e-6)
    logged = EventAccumulator(str(tmp_path)).Reload().Scalars("lm loss")
    assert [event.value for event in logged] == pytest.approx(record.losses)


def test_verbose_shows_upstreams_dump(corpus, capsys):
    train(f"--data-path {corpus} --train-iters 1 --verbose")
    assert re.search(r"num_layers \.+ 4", capsys.readouterr().out)


@pytest.mark.slow
def test_a_caller_brings_arguments_data_a_forward_step_and_callbacks(capsys):
    def add_arguments(parser):
        parser.add_argument("--period", type=int, required=True)
        return parser

    def datasets(counts):
        tokens = torch.arange(33) % get_args().period
        return [tokens.expand(count, -1) for count in counts]

    def forward_step(iterator, model):
        tokens = next(iterator).cuda()
        positions = torch.arange(32).expand(len(tokens), -1)
        losses = model(tokens[:, :-1], positions, None, labels=tokens[:, 1:])
        return losses, functools.partial(language_model_loss, torch.ones_like(losses))

    class Talker(Callback):
        def on_setup_start(self, context):
            print("mine")
            print_rank_0("mine too")

    record = train(
        "--period 3 --train-iters 20 --lr 1e-2",
        extra_args_provider=add_arguments,
        dataset_provider=datasets,
        forward_step=forward_step,
        callbacks=[Talker()],
    )
    assert record.losses[-1] < record.losses[0] / 4
    assert "mine\nmine too\n" in capsys.readouterr().out


def test_a_run_leaves_the_process_as_it_found_it(corpus):
    import megatron.training.training as loop

    environment, cuda = dict(os.environ), torch.Tensor.cuda
    train(f"--data-path {corpus} --train-iters 1")
    assert loop.torch is torch and torch.Tensor.cuda is cuda
    assert not torch.distributed.is_initialized()
    assert {name for name in os.environ if name not in environment} <= {"TORCHINDUCTOR_CACHE_DIR"}


@pytest.mark.slow
def test_without_a_compiler_it_runs_and_says_so(corpus, monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert len(train_compiled(LLAMA, f"--data-path {corpus} --hidden-size 48").losses) == 5
    assert "found no C++ compiler, so the kernels run uncompiled" in capsys.readouterr().err


def test_device_cpu_runs_a_gpu_command_and_lists_what_it_swapped(corpus, capsys):
    gpu = "--transformer-impl transformer_engine --distributed-backend nccl --fp8-format hybrid"
    assert len(train(f"--data-path {corpus} --bf16 {gpu} --device cpu").losses) == 5
    swapped = next(line for line in capsys.readouterr().err.splitlines() if "swapped" in line)
    for change in ("transformer_engine -> torch", "nccl -> gloo", "--fp8-format hybrid off"):
        assert change in swapped


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path nope", "no data at nope: nope.bin and nope.idx not found"),
        ("", "no data: give --data-path"),
        ("--mock-data --num-layer 2", "unknown flag --num-layer 2. Did you mean --num-layers?"),
        (
            "--mock-data --hidden-size 64 --num-attention-heads 5",
            "--hidden-size 64 is not a multiple of --num-attention-heads 5",
        ),
        ("--data-args-path nope.txt", "nope.txt"),
        ("--mock-data --lr-warmup-iters 9", "(--lr-warmup-iters 9) must be shorter"),
        ("--mock-data --lr-decay-style WSD", "needs --lr-wsd-decay-iters"),
        ("--mock-data --init-model-with-meta-device", "leaves the weights unset"),
        ("--mock-data --kv-channels 7 --position-embedding-type rope", "must be even"),
        ("--mock-data --device cuda", "torch finds no GPU"),
        ("--mock-data --distributed-backend nccl", "--distributed-backend nccl needs a GPU"),
        ("--mock-data --transformer-impl transformer_engine", "pass --device cpu"),
        ("--mock-data --fp8-format hybrid", "needs a GPU, and torch finds none"),
    ],
)
def test_a_mistake_gets_one_short_error(flags, message, refusal):
    error = refusal(f"train {TINY} {flags}")
    assert message in error
    assert len(error.splitlines()) == 1


def test_a_multi_node_job_without_a_gpu_is_refused(refusal, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert "spans several nodes" in refusal(f"train {TINY} --mock-data")


def test_without_validation_data_the_run_ends_well(corpus, capsys):
    record = train(f"--data-path {corpus} --split 90,0,10 --eval-interval 2")
    assert len(record.losses) == 5 and record.validation_losses == []
    output = capsys.readouterr()
    assert "no validation data" in output.err and "on test set" in output.out


def test_a_diverged_run_says_so(corpus):
    with pytest.raises(SystemExit, match="1") as stop:
        train(f"--data-path {corpus} --lr 1e30 --clip-grad 0")
    assert "diverged in step 2" in str(stop.value.__cause__)


def test_a_providers_defaults_and_removals_hold(corpus, capsys):
    def provider(parser):
        remove_original_params(parser, ["spec", "--optimizer"])
        parser.set_defaults(transformer_impl="local")
        return parser

    train(f"--data-path {corpus} --train-iters 1", extra_args_provider=provider)
    assert "local, uncompiled" in capsys.readouterr().out
