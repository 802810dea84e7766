"""Rewards, rollouts and records in whole runs, and the other commands on these tasks."""

import json
import math
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from megatron.training.callbacks import Callback

from megatron_ext.cli import main
from megatron_ext.data.corpus import Corpus
from megatron_ext.preflight.planning.plan import plan
from megatron_ext.preflight.rehearse import rehearse
from tests.convert.tiny_models import save_model, save_tokenizer, tensors_in
from tests.features.alignment import plugins
from tests.features.alignment.tiny import (
    BASE,
    PAIRS,
    PLUGINS,
    align,
    causal,
    classifier,
    distance,
    exported,
    flags_of,
    metrics,
    write_rows,
)
from tests.harness.checking import judged
from tests.harness.runs import attempt, stored_weights, train

pytestmark = pytest.mark.slow


def answers_in(folder):
    return [json.loads(line) for line in max(folder.iterdir()).read_text().splitlines()]


def sampling(files, task="grpo"):
    return f"--task {task} --pretrained-checkpoint {files}/base --rollout-max-new-tokens 6"


@pytest.mark.parametrize("prompt", ["Why?", [{"role": "user", "content": "Why?"}]])
def test_a_reward_model_scores_alike_here_and_in_transformers(prompt, files, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": prompt}] * 5)
    align(
        f"{sampling(files)} --valid-data-path {rows} --skip-train --rl-prompts-per-eval 3",
        f"--reward-model {files}/judge {files}/judge.hf --reward-function {PLUGINS}:never",
        f"--reward-weights 2 -0.5 9 --sample-answers-dir {tmp_path}/out --rollout-batch-size 2",
    )
    found = answers_in(tmp_path / "out")
    assert len(found) == 3 and len({each["completion"] for each in found}) == 3
    for each in found:
        ours, theirs, absent = each["rewards"].values()
        assert ours == pytest.approx(theirs, abs=1e-5) and ours != 0 and absent is None
        assert each["reward"] == pytest.approx(1.5 * ours, abs=1e-5) and each["prompt"] == prompt


def test_a_classifier_with_labels_needs_one_named(files, tmp_path):
    config = transformers.BertConfig(
        vocab_size=259, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, pad_token_id=257
    )
    config.id2label = {0: "SAD", 1: "GLAD"}
    judge = transformers.BertForSequenceClassification(config).eval()
    judge.save_pretrained(tmp_path / "bert")
    tokenizer = save_tokenizer(tmp_path / "bert")
    flags = f"{sampling(files)} --valid-data-path {files}/prompts.jsonl --skip-train"
    flags += f" --reward-model {tmp_path}/bert --sample-answers-dir {tmp_path}/out"
    assert "names the one to reward: SAD, GLAD" in attempt(align, flags)
    align(flags, "--reward-label glad")
    for each in answers_in(tmp_path / "out"):
        ids = [*tokenizer.encode(each["prompt"] + each["completion"]), tokenizer.eos_token_id]
        assert each["reward"] == pytest.approx(judge(torch.tensor([ids])).logits[0, 1].item(), 1e-3)


@pytest.mark.parametrize(("bad", "message"), [("raise", "TypeError"), ("nan", "gave nan")])
def test_a_function_that_fails_names_the_row(bad, message, files, tmp_path):
    rows = [{"prompt": "a", "bonus": bonus} for bonus in (1, 2, bad, 3)]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    with pytest.raises(SystemExit, match="1") as stop:
        align(
            sampling(files), f"--data-path {path} --reward-function {plugins.__file__}:from_column"
        )
    assert f"{path}, line 3" in str(stop.value.__cause__) and message in str(stop.value.__cause__)


@pytest.mark.parametrize(("std", "ddof"), [("population", 0), ("none", None)])
def test_grpos_gradient_with_an_entropy_term(std, ddof, files, tmp_path):
    """With sampled answers, and against autograd in fp64."""
    from megatron_ext.features.alignment.online.loop import RolloutLoop

    batches = []
    begin = RolloutLoop._begin
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RolloutLoop, "_begin", lambda *xs: (batches.append(xs[2]), begin(*xs)))
        align(
            flags_of("grpo", files),
            "--train-iters 1 --grpo-iterations 1 --global-batch-size 8 --grpo-kl-beta 0",
            f"--grpo-entropy-term-weight 0.3 --grpo-reward-std {std} --rl-default-top-k 5",
            f"--rl-default-temperature 1.3 --save {tmp_path}/run",
        )
    model = causal(files / "source").double()
    rewards = np.reshape([each.reward for each in batches[0]], (2, 4))
    advantages = rewards - rewards.mean(1, keepdims=True)
    if ddof is not None:
        advantages /= rewards.std(1, ddof=ddof, keepdims=True) + 1e-4
    total = 0
    for rollout, advantage in zip(batches[0], advantages.flatten(), strict=True):
        logits = model(torch.tensor([rollout.prompt + rollout.answer[:-1]])).logits[0] / 1.3
        sampled = torch.distributions.Categorical(logits=logits[len(rollout.prompt) - 1 :])
        answer = torch.tensor(rollout.answer)
        assert (sampled.logits.topk(5).indices == answer[:, None]).any(dim=1).all()
        total -= (advantage * sampled.log_prob(answer) + 0.3 * sampled.entropy()).sum()
    (total / sum(len(each.answer) for each in batches[0])).backward()
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert distance(exported(tmp_path / "run"), model) < 1e-5


def test_ppo_mixes_in_pretraining(files, corpus, tmp_path):
    """One window is all that this corpus has, so every answer brings that one."""
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    window = Corpus(str(corpus)).read(0, 17).astype(np.int64) % 250
    builder = IndexedDatasetBuilder(f"{tmp_path}/one.bin")
    builder.add_document(window, [17])
    builder.finalize(f"{tmp_path}/one.idx")
    flags = f"{flags_of('ppo', files)} --train-iters 1 --seq-length 16 --ppo-reward-clip 0.5"
    flags += " --no-ppo-whiten-advantages --rl-default-temperature 0.5"
    align(flags, f"--save {tmp_path}/plain")
    align(
        flags, f"--ppo-pretrain-data {tmp_path}/one --ppo-pretrain-weight 3 --save {tmp_path}/mix"
    )
    model, ids = exported(tmp_path / "plain"), torch.tensor(window)[None]
    start = causal(files / "source")
    loss = start(ids, labels=ids).loss
    loss.backward()
    for weight, before in zip(model.parameters(), start.parameters(), strict=True):
        weight.data -= 0.05 * 3 * before.grad
    assert distance(exported(tmp_path / "mix"), model) < 1e-5
    assert metrics(tmp_path / "mix")[0]["pretraining loss"] == pytest.approx(loss.item(), abs=1e-4)


def test_the_critic_has_its_own_schedule(files, tmp_path, capsys):
    class Steps(Callback):
        rates = ()

        def on_train_step_start(self, context):
            self.weights = {
                n: (p, p.detach().clone()) for n, p in context.model[0].named_parameters()
            }

        def on_train_step_end(self, context):
            def rate(part):
                ((now, was),) = (pair for name, pair in self.weights.items() if part in name)
                return float((was - now.detach()).norm() / now.main_grad.norm())

            self.rates += ((rate("critic.score"), rate("module.decoder.final")),)

    own = "--critic-lr 0.2 --critic-min-lr 0.1 --critic-lr-warmup-iters 2"
    flags = f"{own} --critic-lr-decay-style linear --train-iters 6 --split 3,1,0 --eval-interval 2"
    flags += f" --save {tmp_path} --save-interval 2 --keep-best-checkpoints 1"
    align(flags_of("ppo", files), flags, callbacks=[steps := Steps()])
    expected = [(rate, 0.05) for rate in (0, 0.1, 0.2, 0.175, 0.15, 0.125)]
    np.testing.assert_allclose(steps.rates, expected, atol=1e-4)

    best = max(metrics(tmp_path, "validation"), key=lambda record: record["reward"])["step"]
    assert {int(each.name[5:]) for each in tmp_path.glob("iter_*")} == {best, 6}
    watched = ["lm loss", "reward", "kl", "entropy", "clipped share", "answer length", "value loss"]
    lines = [line for line in capsys.readouterr().out.splitlines() if "consumed samples" in line]
    assert [[line.count(f"| {name}: ") for name in watched] for line in lines] == [[1] * 7] * 6
    main(["plot", str(tmp_path), "--output", f"{tmp_path}/a.svg"])
    assert all(f"<!-- {name} -->" in (tmp_path / "a.svg").read_text() for name in watched[1:])


def test_from_the_hub_through_a_reward_model_to_ppo(files, tmp_path, refusal):
    common = f"--hf-model {files}/source --lora-rank 2"
    data = f"--train-data-path {files}/pairs.jsonl --valid-data-path {files}/pairs.jsonl"
    rewarding = f"{data} --save {tmp_path}/rm --export-hf {tmp_path}/rm.hf"
    record = align(f"--task reward {common} {rewarding} --train-iters 9")
    assert record.losses[-1] < record.losses[0]
    judge = classifier(tmp_path / "rm.hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "rm.hf")
    texts = [row["prompt"] + row[key] + "<eos>" for row in PAIRS for key in ("chosen", "rejected")]
    scores = judge(**tokenizer(texts, padding=True, return_tensors="pt")).logits.view(-1, 2)
    margin = float((scores[:, 0] - scores[:, 1]).mean())
    assert metrics(tmp_path / "rm", "validation")[-1]["margin"] == pytest.approx(margin, abs=1e-4)
    assert "predicts no tokens" in refusal(f"generate --load {tmp_path}/rm --prompt a")
    assert "exported whole" in refusal(f"export-hf {tmp_path}/rm {tmp_path}/x --adapter")

    align(
        f"--task ppo {common} --data-path {files}/prompts.jsonl --rollout-max-new-tokens 6",
        f"--reward-model {tmp_path}/rm --critic-model {tmp_path}/rm --critic-lr 1e-9",
        f"--ppo-prompts-per-step 4 --save {tmp_path}/ppo --export-hf {tmp_path}/ppo.hf",
    )
    critic = stored_weights(tmp_path / "ppo/iter_0000002")
    merged = judge.model.layers[1].mlp.down_proj.weight.detach().numpy()
    assert abs(critic["critic.decoder.layers.mlp.linear_fc2.weight"][1] - merged).max() < 1e-6
    assert distance(causal(tmp_path / "ppo.hf"), causal(files / "source")) > 1e-5
    main(f"generate --load {tmp_path}/ppo --prompt a --max-new-tokens 1".split())


@pytest.mark.parametrize("case", ["gpt2", "llama"])
def test_a_classifier_goes_in_and_out_bit_for_bit(case, tmp_path, capsys):
    kind = transformers.AutoModelForSequenceClassification
    source = save_model(case, tmp_path / "lm")
    kind.from_pretrained(source, num_labels=1, pad_token_id=3).save_pretrained(tmp_path / "in")
    main(f"import-hf {tmp_path}/in {tmp_path}/rm --verify".split())
    assert "verified" in capsys.readouterr().out
    assert exported(tmp_path / "rm", classifier).config.pad_token_id == 3
    assert tensors_in(tmp_path / "rm.hf") == tensors_in(tmp_path / "in")


def test_dpo_with_experts_starts_at_ln_2_and_knows_its_pairs(imported, files, tmp_path):
    flags = f"{flags_of('dpo', files)} --pretrained-checkpoint {imported('mixtral')[1]}"
    flags += f" --global-batch-size 2 --save {tmp_path}/run --auto-resume"
    assert align(flags, "--train-iters 1").losses == [pytest.approx(math.log(2))]
    assert "only the 2 pairs that its run was to draw" in attempt(align, flags)
    others = write_rows(tmp_path / "rows.jsonl", PAIRS[:3])
    assert "other pairs than these" in attempt(align, flags, f"--data-path {others}")
    way_out = f"--load {tmp_path}/run --finetune --save {tmp_path}/next"
    assert align(flags, way_out).losses[0] == pytest.approx(math.log(2))


def test_each_stage_reads_text_as_the_one_before_was_taught(files, tmp_path):
    (template := tmp_path / "t.jinja").write_text(
        "{% for m in messages %}[{{ m.content }}<|end|>{% endfor %}"
        "{{ '[' * add_generation_prompt }}"
    )
    templated = BASE.replace("--plain-text", "")
    align(flags_of("reward", files), f"--save {tmp_path}/rm")
    train(flags_of("dpo", files), f"--chat-template {template} --save {tmp_path}/a", base=templated)
    prompts = []
    own = f"--pretrained-checkpoint {tmp_path}/a --reward-model {tmp_path}/rm --split 1,1,0"
    sampler = f"--rollout-sampler {PLUGINS}:by_seed --sample-answers-dir {tmp_path}/out"
    with mock.patch.object(plugins, "by_seed", recording(plugins.by_seed, prompts)):
        train(flags_of("grpo", files), own, sampler, "--train-iters 1", base=templated)
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "source")
    assert prompts[-1] == tokenizer.encode("[Ten<|end|>[")
    judge = exported(tmp_path / "rm", classifier)
    for each in answers_in(tmp_path / "out"):
        ids = torch.tensor([tokenizer.encode(f"{each['prompt']}{each['completion']}<eos>")])
        assert each["rewards"][f"{tmp_path}/rm"] == pytest.approx(judge(ids).logits.item(), 1e-3)


def recording(make_sampler, seen):
    def make(*arguments):
        sample = make_sampler(*arguments)
        return lambda prompts, seeds: (seen.extend(prompts), sample(prompts, seeds))[1]

    return make


def test_validation_and_test_are_each_one_whole_pass(files, tmp_path):
    """The test split is three batches, of which only the last has the other pairs."""
    rows = write_rows(tmp_path / "test.jsonl", [PAIRS[0]] * 8 + PAIRS[1:])
    data = f"--valid-data-path {files}/pairs.jsonl --test-data-path {rows} --skip-train"
    align(f"--task reward --load {files}/judge {data} --metrics-file {tmp_path}/metrics.jsonl")
    judge = classifier(files / "judge.hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "source")

    def score(row, key):
        return judge(torch.tensor([tokenizer.encode(f"{row['prompt']}{row[key]}<eos>")])).logits

    gaps = [(score(row, "chosen") - score(row, "rejected")).item() for row in PAIRS]
    assert metrics(tmp_path, "validation")[0]["margin"] == pytest.approx(np.mean(gaps), abs=1e-5)
    assert metrics(tmp_path, "test")[0]["margin"] == pytest.approx(
        np.average(gaps, weights=[8, 1, 1, 1]), abs=1e-5
    )


def test_ppo_goes_on_under_other_flags(files, tmp_path, capsys):
    flags = f"{flags_of('ppo', files)} --save-interval 1"
    align(flags, f"--save {tmp_path}/a")
    colder = f"--load {tmp_path}/a --ckpt-step 1 --rl-default-temperature 0.5 --save {tmp_path}/b"
    align(flags, colder)
    assert "--rl-default-temperature was 1.0, and is 0.5" in capsys.readouterr().err
    resumed = metrics(tmp_path / "b")[0]
    assert resumed["clipped share"] == 0 and resumed["kl"] != 0  # The first batch had no KL.
    assert [each["kl coefficient"] for each in metrics(tmp_path / "a")] == pytest.approx([0.05] * 2)

    align(flags, f"--pretrained-checkpoint {tmp_path}/a --critic-lr 1e-12 --save {tmp_path}/c")
    before, after = (stored_weights(tmp_path / run / "iter_0000002") for run in "ac")
    assert abs(after["critic.score.weight"] - before["critic.score.weight"]).max() < 1e-9
    assert before["critic.score.weight"].any()


def test_each_prompt_comes_once_in_an_epoch_whatever_a_resume_changes(files, tmp_path):
    """Only one row has the column that the function needs."""
    rows = [{"prompt": letter} for letter in "abcdefg"] + [{"prompt": "h", "bonus": 1}]
    flags = f"{sampling(files, 'ppo')} --data-path {write_rows(tmp_path / 'rows.jsonl', rows)}"
    flags += f" --reward-function {PLUGINS}:with_bonus --rollout-sampler {PLUGINS}:by_seed"
    flags += f" --ppo-prompts-per-step 2 --global-batch-size 2 --save {tmp_path}/a --auto-resume"
    prompts = []
    with mock.patch.object(plugins, "by_seed", recording(plugins.by_seed, prompts)):
        with pytest.raises(SystemExit, match="0"):
            align(flags, "--ppo-epochs 1 --train-iters 6 --exit-interval 2")
        align(flags, "--ppo-epochs 2 --train-iters 6")
    assert len({*map(tuple, prompts)}) == len(prompts) == 8


def test_long_rows_are_counted_and_left_out(files):
    notices = judged(f"{flags_of('dpo', files)} --seq-length 20", BASE).notices
    assert "training: 4 rows, of which 2 are left out for having more than 20" in " ".join(notices)


@pytest.mark.parametrize(
    ("task", "flags", "message"),
    [
        ("dpo", "--context-parallel-size 2", "dpo does not support --context-parallel-size"),
        ("grpo", "--pipeline-model-parallel-size 2", "not support --pipeline-model-parallel-size"),
        ("ppo", "--use-megatron-fsdp", "does not support --use-megatron-fsdp"),
        ("dpo", "--hidden-dropout 0.1", "cannot have dropout"),
        ("dpo", "--load {files}/judge --finetune", "that is a reward model"),
        ("grpo", "--grpo-group-size 1", "must be at least 2"),
        ("grpo", "--global-batch-size 6", "does not divide"),
        ("grpo", "--reward-weights 1", "needs 2 numbers"),
        ("grpo", "--reward-function nowhere.py:f", "--reward-function nowhere.py: no such"),
        ("grpo", "--reward-model {files}/source", "scores would be random"),
        ("grpo", "--reward-model {files}/base", "holds no reward model"),
        ("grpo", "--reward-function {plugins}:from_column", "needs 'bonus'"),
        ("ppo", "--num-experts 2 --tensor-model-parallel-size 2", "a model with experts"),
        ("grpo", "--moe-single-grouped-weight", "not support --moe-single-grouped-weight"),
        ("grpo", "--world-size 16", "Raise --grpo-prompts-per-step"),
        ("dpo", "--num-experts 2 --moe-router-load-balancing-type sinkhorn", "support sinkhorn"),
        ("ppo", "--rollout-max-new-tokens 64", "leaves no room"),
        ("ppo", "--critic-model {files}/base", "holds no reward model"),
    ],
)
def test_mistakes_show_before_the_run(task, flags, message, files):
    errors = judged(
        f"{flags_of(task, files)} {flags.format(files=files, plugins=PLUGINS)}", BASE
    ).errors
    assert message in " ".join(errors)


def test_check_and_plan(files):
    counts = {}
    for task in ("reward", "dpo", "grpo", "ppo"):
        findings = judged(f"{flags_of(task, files)} --data-columns prompt=prompt", "")
        assert findings.errors == [] and "no effect" not in " ".join(findings.notices)
        counts[task] = plan(f"--task {task} --hf-model {files}/source".split())[0]["parameters"]
        assert plan(flags_of(task, files).split())[0]["parameters"] == counts[task]
    assert counts["dpo"] == counts["grpo"] == counts["reward"] - 32
    assert counts["ppo"] == counts["dpo"] + counts["reward"]


@pytest.mark.parametrize("task", ["reward", "dpo", "grpo", "ppo"])
def test_rehearse(task, files):
    more = {"grpo": f"--reward-model {files}/judge.hf", "dpo": "--lora-rank 4"}.get(task, "")
    flags = flags_of(task, files).replace(
        f"pretrained-checkpoint {files}/base", f"hf-model {files}/source"
    )
    report, _ = rehearse(f"{flags} {more}".split())
    assert report.failure is None and len(report.losses) >= 4
