"""Whole layers and FP8, on a pretended GPU. The graphs are traced, and run without Inductor."""

import io
from contextlib import contextmanager, redirect_stderr
from functools import partial
from unittest import mock

import pytest
import torch

from megatron_ext.features.gpu_kernels import fp8, layers
from tests.gpu_check import kernels
from tests.harness.checking import judged
from tests.harness.matrix import CP, PP, SHARDED, SP, TP
from tests.harness.runs import DROPOUT, LLAMA, TINY, attempt, train

OURS = f"{LLAMA} --transformer-impl torch --bf16 --num-layers 2"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 1000"


@contextmanager
def counting_compiled_calls():
    """Yields the calls of a compiled layer, those of its proof included."""
    calls, run = [], layers._Compiled.run

    def counted(*arguments):
        calls.append(None)
        return run(*arguments)

    with (
        torch.compiler.set_stance(force_backend="aot_eager"),
        mock.patch.object(layers._Compiled, "run", counted),
    ):
        yield calls


def compiled_error(flags, fp8_flags=""):
    with counting_compiled_calls() as calls:
        return *kernels.gradient_error(flags, True, fp8_flags), len(calls)


@pytest.mark.parametrize(
    ("size", "flags", "calls"),
    [
        (2, f"{kernels.WHOLE_LAYERS['whole layers']} {CP}", 1 + 4),
        (2, f"{kernels.WHOLE_LAYERS['whole layers, with biases']} {PP}", 1 + 2),
        (1, kernels.WHOLE_LAYERS["whole layers, recomputed"], 1 + 8),
        (1, kernels.WHOLE_LAYERS["whole layers, with experts"], 1 + 2),
    ],
    ids=["documents, CP", "biases, PP", "recomputed", "experts"],
)
def test_compiled_layers_get_the_plain_gradients(size, flags, calls, te_ranks, corpus):
    flags = f"{flags} --seq-length 128 --data-path {corpus}"
    for error, failures, made in te_ranks.run(size, compiled_error, flags):
        assert 0 < error < kernels.TOLERANCE and not failures and made == calls


def compiled_run(*flags, has_hook=False):
    from megatron.training.callbacks import Callback

    seen = []

    class Listener(Callback):
        def on_train_start(self, context):
            *_, linear = (part for name, part in context.model[0].named_modules() if "fc1" in name)
            if has_hook:
                linear.register_forward_hook(lambda *_: seen.append(None))

    with counting_compiled_calls() as calls:
        base = TINY.replace("--no-compile", "")
        record = train(OURS, "--eval-iters 0", *flags, base=base, callbacks=[Listener()])
    return record.losses, len(calls), len(seen)


def test_compiled_layers_wait_for_their_weights_and_drop_alike_when_recomputed(te_ranks, corpus):
    flags = f"{DROPOUT} --attention-dropout 0 --lr 1e-2 --data-path {corpus}"
    again = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    losses, calls, _ = te_ranks.run(2, compiled_run, flags, SHARDED)[0]
    assert calls == 2 + 5 * 2 * 2
    assert te_ranks.run(2, compiled_run, flags, OVERLAPPED, again)[0][0] == losses


def run_with_a_hook(flags):
    return compiled_run(flags, "--train-iters 1", has_hook=True)


def test_a_layer_that_gains_a_hook_is_called_part_by_part(te_ranks, corpus):
    _, calls, hooked = te_ranks.run(1, run_with_a_hook, f"--data-path {corpus}")[0]
    assert (calls, hooked) == (1 + 4, 4)


def run_that_decodes(flags):
    from megatron.core.utils import unwrap_model
    from megatron.training.callbacks import Callback

    from megatron_ext.inference.decoding.cache import stepping

    class Decoder(Callback):
        def on_train_start(self, context):
            with stepping(unwrap_model(context.model[0])):
                pass

    with counting_compiled_calls() as calls:
        base = TINY.replace("--no-compile", "")
        train(OURS, "--eval-iters 0 --train-iters 1", flags, base=base, callbacks=[Decoder()])
    return len(calls)


def test_layers_are_still_compiled_after_decoding(te_ranks, corpus):
    assert te_ranks.run(1, run_that_decodes, f"--data-path {corpus}") == [1 + 8]


def compiled_hybrid(flags):
    with redirect_stderr(notes := io.StringIO()):
        _, calls, _ = compiled_run(flags, "--hybrid-layer-pattern *- --train-iters 1")
    return calls, notes.getvalue()


def test_a_hybrid_models_half_layers_are_left_alone(te_ranks, corpus):
    calls, notes = te_ranks.run(1, compiled_hybrid, f"--data-path {corpus}")[0]
    assert calls == 0 and "failed its check" not in notes


def rounded(tensor, dtype):
    scale = tensor.abs().max().double() / torch.finfo(dtype).max
    return (tensor / scale).to(dtype).double() * scale


@pytest.mark.parametrize("wgrad_in_fp8", [True, False])
def test_an_fp8_linear_rounds_each_factor_and_nothing_else(wgrad_in_fp8):
    torch.manual_seed(0)
    rows, weight = torch.randn(21, 32, requires_grad=True), torch.randn(48, 32, requires_grad=True)
    grad = torch.randn(21, 48) * 1e-6
    output = fp8.Recipe(torch.float8_e5m2, wgrad_in_fp8).multiply(rows, weight)
    output.backward(grad)

    x, w = (rounded(each.detach(), torch.float8_e4m3fn) for each in (rows, weight))
    g = rounded(grad, torch.float8_e5m2)
    expected = x @ w.T, g @ w, g.T @ x if wgrad_in_fp8 else grad.T @ rows.detach()
    for ours, theirs in zip((output, rows.grad, weight.grad), expected, strict=True):
        assert (ours - theirs).norm() < 1e-5 * theirs.norm()


@pytest.mark.parametrize("layout", [TP, SP])
def test_fp8_under_tensor_parallelism(layout, te_ranks, corpus):
    flags = f"{LLAMA} {layout} --kv-channels 32 --seq-length 128 --data-path {corpus}"
    for error, failures in te_ranks.run(
        2, kernels.gradient_error, flags, False, "--fp8-format e4m3"
    ):
        assert kernels.TOLERANCE < error < kernels.FP8_TOLERANCE and not failures


def test_fp8_in_compiled_layers_but_the_first(te_ranks, corpus):
    flags = f"{LLAMA} --seq-length 128 --data-path {corpus}"
    fp8_flags = "--fp8-format hybrid --first-last-layers-bf16 --num-layers-at-end-in-bf16 0"
    error, failures, calls = te_ranks.run(1, compiled_error, flags, fp8_flags)[0]
    assert kernels.TOLERANCE < error < kernels.FP8_TOLERANCE and not failures
    assert calls == 2 + 4  # A proof for each kind of layer.


def notes_of(flags):
    with redirect_stderr(notes := io.StringIO()):
        train(flags)
    return notes.getvalue()


def test_fp8_says_when_no_linear_fits(te_ranks, corpus):
    flags = f"{OURS} --hidden-size 40 --fp8-format hybrid --train-iters 1 --data-path {corpus}"
    assert "nothing runs in FP8" in te_ranks.run(1, notes_of, flags)[0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--bf16 --fp8-recipe delayed", "use --fp8-recipe tensorwise"),
        ("--bf16 --fp8-margin 2", "does not support --fp8-margin 2"),
        ("--bf16 --no-gpu-kernels", "does not support --no-gpu-kernels"),
        ("--bf16 --fp8-param-gather", "needs --transformer-impl transformer_engine"),
        ("--bf16 --hybrid-layer-pattern *-", "does not support --hybrid-layer-pattern"),
        ("", "needs --bf16 or --fp16"),
    ],
)
def test_fp8_refuses_what_it_cannot_express(flags, expected):
    assert expected in " ".join(
        judged(f"--transformer-impl torch --fp8-format hybrid {flags}").errors
    )


def fp8_where_it_cannot_run(flags):
    from megatron.training.models.gpt import GPTModelBuilder

    from megatron_ext.features import gpu_kernels
    from megatron_ext.launch import machine

    with mock.patch.object(gpu_kernels.torch.cuda, "get_device_capability", lambda: (8, 0)):
        on_an_a100 = attempt(train, OURS, flags)
    with mock.patch.object(machine, "HAVE_TE", False):
        own_model = attempt(partial(train, model_builder=GPTModelBuilder), "--bf16", flags)
    with mock.patch.object(fp8, "_product", side_effect=RuntimeError("no kernel")):
        return on_an_a100, own_model, notes_of(f"{OURS} {flags}")


def test_fp8_is_never_dropped_without_a_word(te_ranks, corpus):
    flags = f"--fp8-format hybrid --train-iters 1 --eval-iters 0 --data-path {corpus}"
    on_an_a100, own_model, failed = te_ranks.run(1, fp8_where_it_cannot_run, flags)[0]
    assert "--fp8-format hybrid needs a GPU of compute capability 8.9" in on_an_a100
    assert "needs Transformer Engine in a model of your own" in own_model
    assert "all ranks train in half precision, WITHOUT FP8" in failed


def test_fp8_names_the_recipe_that_it_takes():
    flags = "--transformer-impl torch --bf16 --fp8-format hybrid"
    assert "uses --fp8-recipe tensorwise" in " ".join(judged(flags).notices)
    typed = judged(f"{flags} --fp8-recipe tensorwise --no-fp8-wgrad")
    assert not typed.errors and "fp8" not in " ".join(typed.notices).lower()
