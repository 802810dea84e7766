"""LoRA on experts and latent attention, and the embedding and head beside it."""

import json

import peft
import pytest
import torch
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from megatron_ext.inference.loading import open_checkpoint
from tests.features.lora.test_lora import LORA, TOKENS, Witness, load
from tests.harness.checking import judged
from tests.harness.matrix import PP, SHARDED, SP, TP
from tests.harness.runs import LATENT, largest_difference, train, weight_difference
from tests.harness.tuning import TUNING, tune

TABLES = "--lora-modules-to-save embedding head"
EVERYTHING = f"{LORA} --lora-targets q k v o fc1 fc2 experts shared_experts {TABLES}"
DEEPSEEK = "deepseek-v2-groups"
EP = "--expert-model-parallel-size 2"
MLP = ["gate_proj", "up_proj", "down_proj"]
LATENTS = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]


def logits_after_a_step(logits, parameters):
    """They depend on every gradient, however the parameters are named and laid out."""
    trained = [each for each in parameters if each.requires_grad]
    loss = torch.nn.functional.cross_entropy(logits().flatten(0, 1), TOKENS.roll(1).flatten())
    for parameter, gradient in zip(trained, torch.autograd.grad(loss, trained), strict=True):
        parameter.data -= 0.1 * gradient
    return logits().detach()


class Stepper(Witness):
    def on_train_start(self, context):
        super().on_train_start(context)
        self.stepped = logits_after_a_step(self.logits_with_gradients, self.gpt.parameters())


class NamesSource(Callback):
    def __init__(self, source):
        self.source = str(source)

    def on_train_start(self, context):
        from megatron.training import get_args

        get_args().hf_source = self.source


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (DEEPSEEK, {"target_modules": LATENTS + MLP, "modules_to_save": ["lm_head"]}),
        (
            "llama3-tied",
            {"modules_to_save": ["embed_tokens", "lm_head"], "ensure_weight_tying": True},
        ),
    ],
)
@pytest.mark.slow
def test_pefts_logits_and_gradients(case, settings, imported, corpus, tmp_path):
    source, base = imported(case)
    config = peft.LoraConfig(r=2, lora_alpha=3, init_lora_weights=False, **settings)
    theirs = peft.get_peft_model(load(source), config)
    for name, parameter in theirs.named_parameters():
        if "modules_to_save" in name:
            parameter.data += 0.1 * torch.randn_like(parameter)
    theirs.save_pretrained(tmp_path)
    flags = f"--data-path {corpus} --lora-load {tmp_path} --train-iters 1"
    tune(base, flags, callbacks=[ours := Stepper()])

    before = theirs(TOKENS).logits
    after = logits_after_a_step(lambda: theirs(TOKENS).logits, theirs.parameters())
    assert (before - ours.first_logits).abs().max() < 1e-4
    assert (after - ours.stepped).abs().max() < 1e-4 < 0.1 < (after - before).abs().max()


@pytest.mark.parametrize(
    ("case", "flags"),
    [
        ("deepseek-v2-lite", EVERYTHING),
        ("mixtral", f"{LORA} --lora-targets experts --lora-dropout 0.1"),
        ("gpt2", f"{LORA} {TABLES}"),
    ],
    ids=["deepseek", "mixtral", "gpt2"],
)
@pytest.mark.slow
def test_every_way_out_gives_our_logits(case, flags, imported, corpus, tmp_path, capsys):
    source, base = imported(case)
    data = f"--data-path {corpus} --train-iters 2"
    ours = Witness()
    tune(base, data, flags, f"--save {tmp_path}/run", callbacks=[ours, NamesSource(source)])
    assert sum(ours.moved.values()) == ours.optimized
    assert (ours.first_logits - load(source)(TOKENS).logits).abs().max() < 1e-4
    assert any("embedding" in name for name in ours.moved) == (TABLES in flags)

    main(f"export-hf {tmp_path}/run {tmp_path}/merged --verify".split())
    main(f"export-hf {tmp_path}/run {tmp_path}/adapter --adapter".split())
    assert ("lora_dropout is written as 0" in capsys.readouterr().err) == ("dropout" in flags)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    for model in (load(tmp_path / "merged"), adapted):
        assert (model(TOKENS).logits - ours.last_logits).abs().max() < 1e-4
    tune(base, data, f"--lora-load {tmp_path}/adapter", callbacks=[back := Witness()])
    assert (back.first_logits - ours.last_logits).abs().max() < 1e-5


@pytest.mark.slow
def test_an_adapter_names_no_source_that_is_not_its_base(imported, corpus, tmp_path, capsys):
    source, base = imported("llama")
    data = f"--data-path {corpus} --train-iters 1"
    tune(base, data, f"--save {tmp_path}/tuned")
    tune(tmp_path / "tuned", data, LORA, f"--save {tmp_path}/run", callbacks=[NamesSource(source)])
    main(f"export-hf {tmp_path}/run {tmp_path}/out --adapter".split())
    assert f"was trained further from {source}" in capsys.readouterr().err
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] is None


@pytest.fixture(scope="module")
def alone(imported, corpus, tmp_path_factory):
    """The flags of a run with every kind of adapter, its record on one rank, and its folder."""
    folder = tmp_path_factory.mktemp("alone")
    # Balancing depends on which tokens share a rank.
    flags = f"""
        --pretrained-checkpoint {imported(DEEPSEEK)[1]} --data-path {corpus} {EVERYTHING} {SHARDED}
        --moe-aux-loss-coeff 0 --lr 1e-3 --adam-eps 1e-4
    """
    return flags, tuned(flags, f"--save {folder} --save-interval 2"), folder


def tuned(*flags):
    return train(*flags, base=TUNING)


@pytest.mark.parametrize("layout", [SP, f"{SP} {EP} --expert-tensor-parallel-size 1", PP])
def test_two_ranks_match_one(layout, alone, ranks, tmp_path):
    flags, reference, folder = alone
    record = ranks.run(2, tuned, flags, layout, f"--save {tmp_path}")[1]
    assert largest_difference(record, reference) < 1e-4
    assert weight_difference(tmp_path / "iter_0000003", folder / "iter_0000003") < 1e-5


@pytest.mark.slow
def test_grouped_linears_match_and_resume(alone, te_ranks, tmp_path):
    flags, reference, folder = alone
    flags += " --moe-grouped-gemm --no-rope-fusion"
    assert largest_difference(te_ranks.run(2, tuned, flags, SP)[0], reference) < 1e-4
    te_ranks.run(1, tuned, flags, f"--load {folder} --ckpt-step 2 --save {tmp_path}")
    assert weight_difference(tmp_path / "iter_0000003", folder / "iter_0000003") < 1e-5


@pytest.mark.parametrize("layout", [TP, PP])
def test_tied_tables_load_on_two_ranks(layout, imported, corpus, ranks, tmp_path):
    source, base = imported("llama3-tied")
    config = peft.LoraConfig(modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    theirs = peft.get_peft_model(load(source), config)
    theirs.get_input_embeddings().weight.data *= 2
    theirs.save_pretrained(tmp_path)
    flags = f"--data-path {corpus} --lora-load {tmp_path}"
    assert largest_difference(ranks.run(2, tune, base, flags, layout)[1], tune(base, flags)) < 1e-4


@pytest.mark.slow
def test_a_run_resumes_and_is_merged_to_generate(alone, refusal):
    flags, reference, folder = alone
    ours = Witness()
    rest = train(flags, f"--load {folder} --ckpt-step 2", base=TUNING, callbacks=[ours])
    assert rest.losses == reference.losses[2:]
    with open_checkpoint(folder) as model:
        assert not any("lora" in name for name, _ in unwrap_model(model.gpt).named_parameters())
        assert (model.logits(TOKENS)[..., :259] - ours.last_logits).abs().max() < 1e-4
    other = f"train {TUNING} {flags} --load {folder} --lora-modules-to-save head"
    assert "lora_modules_to_save" in refusal(other)


def test_targets_that_the_model_lacks():
    start = f"--pretrained-checkpoint x {LORA}"
    errors = judged(f"{start} --lora-targets experts shared_experts --lora-modules-to-save head")
    for expected in ("has no experts", "has no shared experts", "only be trained together"):
        assert any(expected in each for each in errors.errors)
    latent = judged(f"{start} {LATENT} --lora-targets q v")
    assert any("Name both k and v" in each for each in latent.errors)
    assert any("get no adapters" in each for each in judged(f"{start} --num-experts 4").notices)
