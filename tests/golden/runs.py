"""The runs behind the golden fixtures. Paths are relative to the folder that holds them."""

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from megatron_ext.cli import main
from tests.harness.ranks import dist_url

# Checkpoints store absolute paths, so they are made where those say nothing about the machine.
WORKSPACE = Path("/tmp/golden")
SAVED_STEP = 2
LAST_STEP = 5

# The rate is high, so that a wrong optimizer state shows in the next losses.
SCHEDULE = f"""
    --micro-batch-size 2 --global-batch-size 4 --train-iters {LAST_STEP} --lr 1e-2 --no-compile
    --lr-decay-style constant --hidden-dropout 0 --attention-dropout 0 --log-interval 1
    --num-workers 0
"""
SIZES = """
    --num-layers 2 --hidden-size 16 --num-attention-heads 2 --ffn-hidden-size 24
    --init-method-std 0.2 --swiglu --normalization RMSNorm --position-embedding-type rope
    --disable-bias-linear --max-position-embeddings 64 --make-vocab-size-divisible-by 8
"""
TOKENIZER = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model tokenizer"
CORPUS = "project/data/corpus_text_document"
DATA = f"--data-path {CORPUS} --split 90,10,0 --seq-length 16 --eval-iters 1 --eval-interval 2"
PLAIN = f"train {SCHEDULE} {SIZES} {TOKENIZER} {DATA}"
SHARDED = f"{PLAIN} --use-distributed-optimizer"
LATENT = """
    --multi-latent-attention --qk-layernorm --kv-lora-rank 8 --qk-head-dim 4 --v-head-dim 4
    --qk-pos-emb-head-dim 4 --no-rope-fusion
"""
RETRO = """
    --retro-project-dir project --retro-add-retriever --retro-encoder-layers 1 --eval-iters 0
    --retro-encoder-hidden-dropout 0 --retro-encoder-attention-dropout 0
"""
PTUNE = "--train-file rows.tsv --valid-file rows.tsv --classes no yes --template 2 1 0"


@dataclass(frozen=True)
class Run:
    command: str
    processes: int = 1
    on_te: bool = False


# Each has a checkpoint of SAVED_STEP, in the folder of its name.
RUNS = {
    "plain": Run(f"{PLAIN} --patience 9"),
    "sharded": Run(SHARDED, 2),
    "sharded-local": Run(f"{SHARDED} --transformer-impl local"),
    "sharded-te": Run(SHARDED, on_te=True),
    "latent-te": Run(f"{PLAIN} {LATENT}", on_te=True),
    "ema": Run(f"{SHARDED} --ema-decay 0.5", 2),
    "lora": Run(f"{PLAIN} --pretrained-checkpoint plain --lora-rank 2"),
    "retro": Run(f"train {SCHEDULE} {SIZES} {RETRO}"),
    "ptune": Run(f"ptune {SCHEDULE} {PTUNE} --pretrained-checkpoint plain --eval-interval 2"),
}
STUDENT = Run(f"{PLAIN} --logits-load-dir teacher --logits-load-kd-loss-alpha 0.5")


def run_command(words):
    main([*words.split(), f"--dist-url={dist_url()}"])


def losses_in(metrics_file, name="loss"):
    """By step. The file is read without the product's own reader."""
    records = map(json.loads, Path(metrics_file).read_text().splitlines())
    return {str(each["step"]): each[name] for each in records if each["event"] == "train"}


def flags_of(command):
    """What a script can rely on, for each of a sub-command's flags and positional arguments."""
    parsers = []
    with mock.patch.object(
        argparse.ArgumentParser, "print_help", lambda self: parsers.append(self)
    ):
        try:
            main([command, "--help"])
        except SystemExit as stop:
            assert not stop.code
    return {
        flag: _facts(action)
        for action in parsers[0]._actions
        for flag in action.option_strings or [action.dest]
    }


def _facts(action):
    facts = {"dest": action.dest, "default": action.default}
    if action.nargs is not None:
        facts["nargs"] = action.nargs
    if action.const is not None:
        facts["const"] = action.const
    if action.choices:
        facts["choices"] = sorted(map(str, action.choices))
    if action.required:
        facts["required"] = True
    return json.loads(json.dumps(facts, default=str))


def page_losses(run):
    from megatron_ext.ui.curves import curves_of

    return [[*point, curve.split] for curve in curves_of([run], "loss") for point in curve.points]
