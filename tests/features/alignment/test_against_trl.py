"""Each task's losses, and its weights after two updates, against TRL's on the same rows."""

import json
import os
from collections import defaultdict
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from tests.features.alignment import plugins
from tests.features.alignment.tiny import (
    PAIRS,
    PLUGINS,
    PROMPTS,
    align,
    causal,
    classifier,
    distance,
    exported,
    flags_of,
    metrics,
)
from tests.harness.runs import stored_weights

pytestmark = pytest.mark.slow

SETTINGS = {
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "optim": "sgd",
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
REPLAYING = f"--rollout-sampler {PLUGINS}:replaying"


@pytest.fixture
def trl():
    return pytest.importorskip("trl")


def trained(kind, config, files, rows, **arguments):
    from datasets import Dataset

    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "source")
    rows = Dataset.from_list(rows)
    trainer = kind(args=config, train_dataset=rows, processing_class=tokenizer, **arguments)
    trainer.train()
    return trainer.state.log_history


def logged(history, name):
    return [record[name] for record in history if name in record]


def save_answers(answers):
    Path(os.environ["MEGATRON_EXT_CACHE"], "answers.json").write_text(json.dumps(answers))


def test_reward_model(trl, files, tmp_path):
    model = classifier(files / "judge.hf")
    config = trl.RewardConfig(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=4,
        center_rewards_coefficient=0.1,
        **SETTINGS,
    )
    history = trained(trl.RewardTrainer, config, files, PAIRS, model=model)
    own = f"--pretrained-checkpoint {files}/judge --center-rewards-weight 0.1"
    record = align(flags_of("reward", files), own, f"--save {tmp_path}/run")
    assert record.losses == pytest.approx(logged(history, "loss"), abs=1e-4)
    assert [each["accuracy"] for each in metrics(tmp_path / "run")] == logged(history, "accuracy")
    assert distance(exported(tmp_path / "run", classifier), model) < 1e-5
    assert distance(classifier(files / "judge.hf"), model) > 1e-2


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--dpo-beta 0.3", {"beta": 0.3}),
        ("--dpo-loss ipo --dpo-beta 2", {"loss_type": ["ipo"], "beta": 2}),
        ("--dpo-sft-weight 0.5", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    ],
)
def test_dpo(flags, settings, trl, files, tmp_path):
    model = causal(files / "source")
    config = trl.DPOConfig(
        tmp_path, max_steps=2, per_device_train_batch_size=4, **settings, **SETTINGS
    )
    reference = causal(files / "source")
    history = trained(trl.DPOTrainer, config, files, PAIRS, model=model, ref_model=reference)
    record = align(flags_of("dpo", files), flags, f"--save {tmp_path}/run")
    assert record.losses == pytest.approx(logged(history, "loss"), abs=1e-4)
    assert distance(exported(tmp_path / "run"), model) < 1e-5 < 1e-3 < distance(reference, model)


@pytest.mark.parametrize("kind", ["dapo", "grpo", "dr_grpo"])
def test_grpo(kind, trl, files, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "source")
    answers = defaultdict(list)

    def recording(prompts, completions, completion_ids, **_):
        for prompt, ids in zip(prompts, completion_ids, strict=True):
            answers[plugins.key(tokenizer.encode(prompt))].append(ids)
        return plugins.low_ids(completion_ids)

    def uneven(self, input_ids, **_):
        """TRL cuts each at its end token."""
        drawn = torch.randint(1, 256, (len(input_ids), 6))
        drawn[range(len(drawn)), [2, 5, 0, 3] * 2] = tokenizer.eos_token_id
        drawn[1, 5] = 9
        return torch.cat([input_ids, drawn], dim=1)

    model = causal(files / "source")
    config = trl.GRPOConfig(
        tmp_path,
        max_steps=2,
        per_device_train_batch_size=8,
        num_generations=4,
        num_iterations=2,
        max_completion_length=6,
        temperature=0.7,
        beta=0.2,
        epsilon=0.02,
        epsilon_high=0.05,
        loss_type=kind,
        use_bias_correction_kl=False,
        **SETTINGS,
    )
    with mock.patch.object(type(model), "generate", uneven):
        history = trained(
            trl.GRPOTrainer, config, files, PROMPTS[:2], model=model, reward_funcs=recording
        )
    save_answers(answers)
    record = align(
        f"--task grpo --pretrained-checkpoint {files}/base --data-path {files}/prompts.jsonl",
        f"--reward-function {PLUGINS}:low_ids --rollout-max-new-tokens 6 {REPLAYING} --split 1,0,1",
        "--grpo-prompts-per-step 2 --grpo-group-size 4 --global-batch-size 8 --grpo-kl-beta 0.2",
        "--grpo-clamp-eps-lower 0.02 --grpo-clamp-eps-upper 0.05 --rl-default-temperature 0.7",
        f"--grpo-loss-type {kind} --save {tmp_path}/run --eval-iters 0",
    )
    ours = metrics(tmp_path / "run")
    assert record.losses == pytest.approx(logged(history, "loss"), abs=1e-4)
    for name, theirs in (("entropy", "entropy"), ("clipped share", "clip_ratio/region_mean")):
        assert [each[name] for each in ours] == pytest.approx(logged(history, theirs), abs=1e-4)
    assert ours[1]["clipped share"] > 0
    assert distance(exported(tmp_path / "run"), model) < 1e-5
    assert distance(causal(files / "source"), model) > 1e-3


@pytest.mark.parametrize("whitens", [False, True])
def test_ppo(whitens, trl, files, tmp_path):
    from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

    tokenizer = transformers.AutoTokenizer.from_pretrained(files / "source")
    policy, critic = causal(files / "source"), classifier(files / "judge.hf")
    answers = {}

    def full_rows(model, queries, *_):
        """TRL puts the score one place later in a row that has padding."""
        drawn = torch.randint(1, 256, (len(queries), 6))
        for query, answer in zip(queries.tolist(), drawn.tolist(), strict=True):
            answers[plugins.key(query)] = [answer]
        whole = torch.cat([queries, drawn], dim=1)
        return whole, model(whole).logits[:, -7:-1] / 0.7

    def get_reward(model, tokens, *more, plain=ppo_trainer.get_reward):
        values, _, lengths = plain(model, tokens, *more)
        return values, torch.tensor(plugins.low_ids(tokens[:, -6:].tolist())), lengths

    rows = [{"prompt": f"Say {letter}"} for letter in "abcdefgh"]
    config = PPOConfig(
        tmp_path,
        total_episodes=8,
        per_device_train_batch_size=8,
        num_ppo_epochs=2,
        response_length=6,
        temperature=0.7,
        cliprange=0.05,
        cliprange_value=0.1,
        vf_coef=0.3,
        gamma=0.9,
        lam=0.8,
        whiten_rewards=whitens,
        num_sample_generations=0,
        **SETTINGS,
    )
    with mock.patch.multiple(ppo_trainer, batch_generation=full_rows, get_reward=get_reward):
        history = trained(
            PPOTrainer,
            config,
            files,
            [{"input_ids": tokenizer.encode(row["prompt"])} for row in rows],
            model=policy,
            ref_model=causal(files / "source"),
            reward_model=classifier(files / "judge.hf"),
            value_model=critic,
        )
    save_answers(answers)
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    record = align(
        f"--task ppo --pretrained-checkpoint {files}/base --data-path {tmp_path}/rows.json",
        f"--reward-function {PLUGINS}:low_ids --rollout-max-new-tokens 6 {REPLAYING}",
        f"--critic-model {files}/judge --ppo-prompts-per-step 8 --global-batch-size 8",
        "--ppo-epochs 2 --rl-default-temperature 0.7 --ppo-clip 0.05 --ppo-value-clip 0.1",
        "--ppo-value-weight 0.3 --ppo-gamma 0.9 --ppo-lambda 0.8",
        f"--save {tmp_path}/run {'--ppo-whiten-rewards' * whitens}",
    )
    expected = history[0]["loss/policy_avg"] + 0.3 * history[0]["loss/value_avg"]
    assert sum(record.losses) / 2 == pytest.approx(expected, abs=1e-4)
    assert metrics(tmp_path / "run")[1]["clipped share"] > 0
    assert distance(exported(tmp_path / "run"), policy) < 1e-5
    assert distance(causal(files / "source"), policy) > 1e-3
    ours = stored_weights(tmp_path / "run/iter_0000002")
    for name, theirs in (("score", critic.score), ("decoder.final_layernorm", critic.model.norm)):
        assert abs(ours[f"critic.{name}.weight"] - theirs.weight.detach().numpy()).max() < 1e-5
    assert distance(classifier(files / "judge.hf"), critic) > 1e-3
