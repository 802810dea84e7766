"""LoRA against PEFT, and against one process."""

import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from megatron_ext.convert.torch_dist import CheckpointReader
from megatron_ext.features.lora.adapters import Adapter, LoRASettings, Site
from megatron_ext.inference.loading import open_checkpoint
from tests.harness.runs import largest_difference, train
from tests.harness.tuning import TUNING, tune

TOKENS = torch.randint(250, (2, 24), generator=torch.Generator().manual_seed(0))
LORA = "--lora-rank 4 --lora-alpha 6"


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


class Witness(Callback):
    def on_train_start(self, context):
        self.gpt = unwrap_model(context.model[0])
        self.before = {name: p.clone() for name, p in self.gpt.named_parameters()}
        self.first_logits = self.logits()
        self.optimized = sum(p.numel() for p in context.optimizer.get_parameters())

    def on_train_end(self, context):
        parameters = dict(self.gpt.named_parameters())
        self.moved = {n: p.numel() for n, p in parameters.items() if not p.equal(self.before[n])}
        self.last_logits = self.logits()

    @torch.no_grad()
    def logits(self):
        return self.logits_with_gradients()

    def logits_with_gradients(self):
        return self.gpt.eval()(TOKENS, torch.arange(24).expand(2, -1), None)[..., :259]


@pytest.mark.parametrize(
    ("case", "targets"),
    [("llama", "q k v o fc1 fc2"), ("llama", "k"), ("gpt2", "q v fc2"), ("gpt2", "v o fc1")],
)
@pytest.mark.slow
def test_peft_and_the_merge_give_our_logits(case, targets, imported, corpus, tmp_path):
    source, base = imported(case)
    flags = f"--data-path {corpus} {LORA} --lora-targets {targets} --save {tmp_path}/run"
    tune(base, flags, callbacks=[ours := Witness()])
    assert (
        all(".lora_" in name for name in ours.moved) and sum(ours.moved.values()) == ours.optimized
    )
    assert not torch.allclose(ours.first_logits, ours.last_logits, atol=1e-2)
    assert all("lora_" in name for name in CheckpointReader(tmp_path / "run/iter_0000003").shapes)

    main(f"export-hf {tmp_path}/run {tmp_path}/merged --verify".split())
    main(f"export-hf {tmp_path}/run {tmp_path}/adapter --adapter".split())
    adapted = peft.PeftModel.from_pretrained(load(source), tmp_path / "adapter")
    for model in (load(tmp_path / "merged"), adapted):
        assert (model(TOKENS).logits - ours.last_logits).abs().max() < 1e-4
    tune(
        base, f"--data-path {corpus} --lora-load {tmp_path}/adapter", callbacks=[back := Witness()]
    )
    assert (back.first_logits - ours.last_logits).abs().max() < 1e-5


@pytest.mark.parametrize("case", ["llama", "gpt2"])
@pytest.mark.slow
def test_an_adapter_of_pefts_loads(case, imported, corpus, tmp_path):
    source, base = imported(case)
    config = peft.LoraConfig(
        r=2, target_modules="all-linear", init_lora_weights=False, use_rslora=True
    )
    theirs = peft.get_peft_model(load(source), config)
    theirs.save_pretrained(tmp_path)
    tune(base, f"--data-path {corpus} --lora-load {tmp_path}", callbacks=[ours := Witness()])
    assert (theirs(TOKENS).logits - ours.first_logits).abs().max() < 1e-4


@pytest.mark.parametrize(
    "layout",
    [
        "--tensor-model-parallel-size 2",
        "--tensor-model-parallel-size 2 --sequence-parallel",
        "--pipeline-model-parallel-size 2",
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
        "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1",
    ],
)
def test_two_ranks_match_one(layout, imported, corpus, ranks, tmp_path):
    base, flags = imported("llama")[1], f"--data-path {corpus} {LORA}"
    record = ranks.run(2, tune, base, flags, layout, f"--save {tmp_path}")[1]
    assert largest_difference(record, tune(base, flags, callbacks=[alone := Witness()])) < 1e-4
    with open_checkpoint(tmp_path) as model:
        assert (model.logits(TOKENS) - alone.last_logits).abs().max() < 1e-2


@pytest.mark.slow
def test_a_run_resumes_and_follows_its_base(imported, corpus, tmp_path, refusal):
    base = shutil.copytree(imported("gpt2")[1], tmp_path / "base")
    flags = f"--data-path {corpus} {LORA} --lora-dropout 0.2"
    whole = tune(base, flags, f"--save {tmp_path}/run --save-interval 2")
    base.rename(tmp_path / "moved")
    resume = f"{flags} --load {tmp_path}/run --ckpt-step 2"
    assert "--base-checkpoint says where" in refusal(
        f"train {TUNING} {resume} --base-checkpoint {tmp_path}/moved/.."
    )
    resume += f" --base-checkpoint {tmp_path}/moved"
    assert train(resume, base=TUNING).losses == whole.losses[2:]
    assert "is 4 there and 2 here" in refusal(f"train {TUNING} {resume} --lora-rank 2")
    other = f"--base-checkpoint {imported('llama')[1]}"
    assert "is not the model" in refusal(f"generate --load {tmp_path}/run --prompt a {other}")


def test_a_linear_that_contains_its_norm(imported, corpus):
    class Fused(ColumnParallelLinear):
        """With the attributes of Transformer Engine's LayerNormLinear."""

        def forward(self, hidden):
            gain, bias = self.layer_norm_weight, self.layer_norm_bias
            return super().forward(F.layer_norm(hidden, gain.shape, gain, bias))

    class Examiner(Callback):
        def on_train_start(self, context):
            config = unwrap_model(context.model[0]).config
            linear = Fused(8, 6, config=config, init_method=torch.nn.init.normal_)
            linear.layer_norm_weight, linear.layer_norm_bias = torch.randn(2, 8)
            settings = LoRASettings(2, 4, 0, ["q", "v"], 0)
            site = Site(
                linear, linear.weight, dict.fromkeys("qkv", 1), "column", linear.tp_group, 0
            )
            adapter = Adapter(site, settings)
            adapter.attach(linear)
            torch.nn.init.normal_(adapter.v_b)
            unmerged = linear(hidden := torch.randn(5, 1, 8))[0]
            adapter.merge_into(linear.weight)
            assert torch.allclose(linear(hidden)[0], unmerged, atol=1e-5)

    tune(imported("gpt2")[1], f"--data-path {corpus} --train-iters 1", callbacks=[Examiner()])


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--load {base} --finetune --save {base}", "holds the frozen model"),
        ("--load {base} --finetune --lora-targets mlp", "choose from q, k, v"),
        ("--load {base} --finetune --lora-load {base}", "needs adapter_config.json"),
    ],
)
def test_mistakes(flags, expected, imported, corpus, refusal):
    flags = flags.format(base=imported("gpt2")[1])
    assert expected in refusal(f"train {TUNING} --data-path {corpus} {LORA} {flags}")


def test_an_adapter_turns_lora_on_for_plan_and_check(imported, tmp_path):
    from megatron_ext.preflight.planning.plan import plan
    from tests.harness.checking import judged

    source, base = imported("llama")
    theirs = peft.get_peft_model(load(source), peft.LoraConfig(r=3, target_modules=["q_proj"]))
    theirs.save_pretrained(tmp_path)
    planned, _ = plan(f"{TUNING} --pretrained-checkpoint {base} --lora-load {tmp_path}".split())
    assert planned["trained_parameters"] == theirs.get_nb_trainable_parameters()[0]
    unread = judged("--pretrained-checkpoint x --lora-load elsewhere --use-megatron-fsdp")
    assert "--lora-rank does not support --use-megatron-fsdp." in unread.errors
    assert any("rank of 8 stands in" in notice for notice in unread.notices)
