"""Clamp fine-tuning, against transformers with the same clamps and autograd's gradients."""

import functools

import pytest
import torch
import torch.nn.functional as F
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback
from safetensors.torch import load_file

from megatron_ext.cli import main
from tests.convert.tiny_models import VOCABULARY
from tests.features.alignment import tiny
from tests.features.quantization.tools import (
    TOKENS,
    gap,
    import_of,
    in_transformers,
    our_logits,
    quantize,
    their_logits,
)
from tests.harness.checking import judged
from tests.harness.runs import EXPERTS, LLAMA, attempt, largest_difference, train
from tests.harness.tuning import tune

PROJECTIONS = {"qkv": "q k v", "out": "o", "fc1": "gate up", "fc2": "down"}
ON_INPUTS = {"qkv": 1.5, "out": 0.6, "fc1": 1.2, "fc2": 0.9}
ON_WEIGHTS = {"qkv": 0.3, "out": 0.25, "fc1": 0.35, "fc2": 0.2}
INPUTS = "--clamp-qkv-input 1.5 --clamp-out-input 0.6 --clamp-fc1-input 1.2 --clamp-fc2-input 0.9"
WEIGHTS = """
    --clamp-qkv-weight 0.3 --clamp-out-weight 0.25 --clamp-fc1-weight 0.35 --clamp-fc2-weight 0.2
"""
ON_TE = "--transformer-impl transformer_engine --num-experts 4 --bf16 --disable-bias-linear"


def clamped_in_transformers(folder, on_inputs=ON_INPUTS, on_weights=ON_WEIGHTS):
    def clamp(linear, kind):
        x, w = (bounds.get(kind, torch.inf) for bounds in (on_inputs, on_weights))
        linear.forward = lambda hidden: F.linear(hidden.clamp(-x, x), linear.weight.clamp(-w, w))

    model = in_transformers(folder)
    for kind, names in PROJECTIONS.items():
        for name, module in model.named_modules():
            if name.rpartition(".")[2].removesuffix("_proj") in names.split():
                clamp(module, kind)
    return model


def exported(checkpoint, folder):
    main(["export-hf", str(checkpoint), str(folder)])
    return folder


@pytest.fixture(scope="module")
def tuned(imported, corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clamped")
    tune(imported("llama")[1], f"--data-path {corpus} --save {folder}", INPUTS, WEIGHTS)
    return folder


def test_the_losses_and_updates_are_autograds(imported, corpus):
    source, base = imported("llama")
    batches = []

    def note(module, inputs, named, output):
        if "labels" in named:
            batches.append((inputs[0] if inputs else named["input_ids"], named["labels"]))

    class Noting(Callback):
        def on_train_start(self, context):
            context.model[0].register_forward_hook(note, with_kwargs=True)

    sgd = "--optimizer sgd --sgd-momentum 0 --weight-decay 0 --clip-grad 0 --lr 0.3"
    flags = f"--data-path {corpus} --global-batch-size 2 {sgd}"
    record = tune(base, flags, INPUTS, WEIGHTS, callbacks=[Noting()])

    model = clamped_in_transformers(source)
    padding = len(record.weights["0.output_layer.weight"]) - VOCABULARY  # It is trained too.
    head = model.lm_head.weight
    head.data = torch.cat([head.data, head.data.mean(dim=0).expand(padding, -1)])
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.3), []
    for tokens, labels in batches:
        loss = F.cross_entropy(model(tokens).logits.transpose(1, 2), labels)
        losses.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert len(losses) == 3 and record.losses == pytest.approx(losses, abs=1e-4)
    assert abs(tune(base, flags).losses[0] - losses[0]) > 0.01


def test_a_checkpoint_keeps_its_clamps_and_an_export_those_on_weights(tuned, tmp_path, capsys):
    folder = exported(tuned, tmp_path / "export")
    assert "This export lacks them" in capsys.readouterr().err
    weight = load_file(folder / "model.safetensors")["model.layers.1.mlp.down_proj.weight"]
    assert weight.abs().max() == pytest.approx(ON_WEIGHTS["fc2"])
    expected = clamped_in_transformers(folder, on_weights={})(TOKENS).logits
    assert (our_logits(tuned) - expected).abs().max() < 1e-4


def test_a_resumed_run_keeps_its_clamps_until_they_are_lifted(imported, corpus, tmp_path):
    run = f"--data-path {corpus} --save-interval 2"
    whole = tune(imported("llama")[1], run, f"--save {tmp_path}", INPUTS, WEIGHTS)
    run += f" --load {tmp_path} --ckpt-step 2"
    assert tune(imported("llama")[1], run).losses == whole.losses[2:]
    assert tune(imported("llama")[1], run, "--clamp-fc2-input inf").losses != whole.losses[2:]


def test_the_bounds_become_the_static_scales(tuned, text, tmp_path, capsys):
    report = quantize(tuned, tmp_path / "out", f"--scheme w8a8 --text {text} --max-tokens 64")
    assert max(report["errors"].values()) < 0.02  # The clamp itself is no error.
    assert "WARNING" not in capsys.readouterr().err
    tensors = load_file(tmp_path / "out/model.safetensors")
    for kind, names in PROJECTIONS.items():
        ends = tuple(f".{name}_proj.input_scale" for name in names.split())
        scales = [float(tensors[name]) for name in tensors if name.endswith(ends)]
        assert scales == pytest.approx([ON_INPUTS[kind] / 127.5] * 2 * len(ends))
    theirs, unrounded = their_logits(tmp_path / "out"), our_logits(tuned)
    assert gap(our_logits(import_of(tmp_path / "out")), theirs) < 1e-4
    assert (theirs - unrounded).norm() < 0.03 * unrounded.norm()

    quantize(tuned, tmp_path / "dynamic", "--scheme w8a8 --activation-scales token")
    assert "only if it gets a static scale" in capsys.readouterr().err


def test_an_experts_bound_is_on_its_input_without_the_routers_weight(imported, corpus, tmp_path):
    _, base = imported("mixtral")
    tune(base, f"--data-path {corpus} --save {tmp_path}/run --train-iters 1 --clamp-fc2-input 0.4")
    model = in_transformers(exported(tmp_path / "run", tmp_path / "export"))

    def forward(experts, hidden, chosen, weights):
        gate, up = torch.einsum("th,tkfh->tkf", hidden, experts.gate_up_proj[chosen]).chunk(2, -1)
        inner = (F.silu(gate) * up).clamp(-0.4, 0.4)
        return torch.einsum("tkf,tkhf,tk->th", inner, experts.down_proj[chosen], weights)

    for layer in model.model.layers:
        layer.mlp.experts.forward = functools.partial(forward, layer.mlp.experts)
    assert (our_logits(tmp_path / "run") - model(TOKENS).logits).abs().max() < 1e-4


def test_adapters_see_the_clamped_input_as_their_merge_does(imported, corpus, tmp_path):
    run = f"--data-path {corpus} --lora-rank 4 --lr 0.05 --split 90,10,0 --eval-iters 1"
    tune(imported("llama")[1], run, f"--save {tmp_path}/run", INPUTS)
    merged = clamped_in_transformers(exported(tmp_path / "run", tmp_path / "export"), on_weights={})
    assert (our_logits(tmp_path / "run") - merged(TOKENS).logits).abs().max() < 1e-4


def test_a_critic_has_the_policys_clamps(imported, tmp_path):
    gaps = []

    class Comparing(Callback):
        def on_train_start(self, context):
            policy = unwrap_model(context.model[0])
            hidden = torch.randn(6, 1, 32, generator=torch.Generator().manual_seed(0))
            with torch.no_grad():
                ours, critics = (each.decoder(hidden, None) for each in (policy, policy.critic))
            gaps.append(float((ours - critics).abs().max()))

    prompts = tiny.write_rows(tmp_path / "prompts.jsonl", tiny.PROMPTS)
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.PAIRS)
    base = f"--pretrained-checkpoint {imported('llama')[1]} --train-iters 1"
    ppo = f"--task ppo {base} --data-path {prompts} {tiny.ONLINE['ppo']} {INPUTS} {WEIGHTS}"
    tiny.align(ppo, callbacks=[Comparing()])
    assert gaps == [0]
    tiny.align(f"--task reward {base} --data-path {pairs} --save {tmp_path}/reward")
    assert "--clamp-fc1-input" in attempt(tiny.align, ppo, f"--critic-model {tmp_path}/reward")


@pytest.mark.parametrize("model", [LLAMA, f"{LLAMA} {EXPERTS}"], ids=["dense", "experts"])
def test_no_layout_or_kernel_changes_the_run(corpus, tmp_path, ranks, te_ranks, model):
    data = f"{model} --data-path {corpus} --train-iters 3 --num-workers 0 --lr 1e-2"
    train(data, f"--train-iters 1 --save {tmp_path}")
    run = f"{data} --pretrained-checkpoint {tmp_path} {INPUTS} {WEIGHTS}"
    expected = train(run)
    split = "--tensor-model-parallel-size 2 --sequence-parallel"
    overlapped = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    grouped = "--moe-grouped-gemm" if "experts" in model else "--recompute-activations"
    for pool, size, flags in [(ranks, 2, split), (ranks, 2, overlapped), (te_ranks, 2, split)]:
        assert largest_difference(pool.run(size, train, run, flags)[0], expected) < 2e-4, flags
    assert largest_difference(te_ranks.run(1, train, run, grouped)[0], expected) < 2e-4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--clamp-fc1-weight 1 --lora-rank 2 --pretrained-checkpoint a", "with adapters"),
        ("--clamp-qkv-weight 1 --use-megatron-fsdp", "--use-megatron-fsdp"),
        (f"{ON_TE} --use-grouped-gemm-for-shared-expert --clamp-fc2-weight 1", "a clamp"),
        (f"{ON_TE} --moe-megakernel-backend mok --clamp-fc2-input 1", "a clamp"),
        (f"{ON_TE} --moe-use-grouped-tensor --clamp-fc2-input 1", "with experts"),
        ("--clamp-fc2-input 0", "above 0"),
    ],
)
def test_what_a_clamp_cannot_reach_is_refused(flags, words):
    assert words in " ".join(judged(flags).errors)
