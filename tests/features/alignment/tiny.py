"""Tiny runs of the four tasks."""

import json

import torch
import transformers

from megatron_ext.cli import main
from tests.features.alignment import plugins
from tests.harness.runs import train

PLUGINS = plugins.__name__
# SGD moves each weight by its gradient, so that a small error in one stays small.
BASE = """
    --optimizer sgd --sgd-momentum 0 --clip-grad 0 --lr 0.05 --lr-decay-style constant --no-compile
    --train-iters 2 --global-batch-size 4 --micro-batch-size 2 --plain-text
"""
PAIRS = [
    {"prompt": "Sky?", "chosen": " blue", "rejected": " green, I think", "margin": 0.5},
    {"prompt": "And the grass?", "chosen": " green as ever", "rejected": " no", "margin": 0.0},
    {"prompt": "Hi", "chosen": " hello", "rejected": " go", "margin": 2.0},
    {"prompt": "2+2", "chosen": " 4", "rejected": " twenty-two", "margin": 0.1},
]
PROMPTS = [{"prompt": text} for text in ("One", "Two", "Six", "Ten")]
ROLLOUTS = f"--reward-function {PLUGINS}:vowels {PLUGINS}:low_ids --rollout-max-new-tokens 6"
ONLINE = {
    "grpo": f"{ROLLOUTS} --grpo-prompts-per-step 2 --grpo-group-size 4 --grpo-kl-beta 0.1",
    "ppo": f"{ROLLOUTS} --ppo-prompts-per-step 4 --ppo-epochs 2 --ppo-kl-target 0.01 "
    "--ppo-kl-horizon 8 --ppo-normalize-rewards",
}


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def flags_of(task, folder):
    """`folder` is that of the `files` fixture."""
    data = folder / ("prompts.jsonl" if task in ONLINE else "pairs.jsonl")
    own = ONLINE.get(task, "")
    return f"--task {task} --pretrained-checkpoint {folder}/base --data-path {data} {own}"


def align(*flags, **hooks):
    return train(*flags, base=BASE, **hooks)


def metrics(run, event="train"):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["event"] == event]


def causal(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def classifier(folder):
    kind = transformers.AutoModelForSequenceClassification
    return kind.from_pretrained(folder, dtype=torch.float32)


def exported(run, load=causal):
    main(["export-hf", str(run), f"{run}.hf"])
    return load(f"{run}.hf")


def distance(model, other):
    theirs = other.state_dict()
    return max(float((w - theirs[name]).abs().max()) for name, w in model.state_dict().items())
