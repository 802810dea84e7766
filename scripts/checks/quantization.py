"""Quantize a model in every way, and print what each costs. docs/quantization.md has the results.

    python scripts/checks/quantization.py schemes valid.txt test.txt WORK
    python scripts/checks/quantization.py clamps valid.txt test.txt WORK
    python scripts/checks/quantization.py memory valid.txt test.txt WORK

`schemes` also compares each result's logits with transformers'. `clamps` fine-tunes on valid.txt
with clamps and without, and quantizes both with static scales. `memory` takes the peaks of
quantize and evaluate for random models of two depths. Finished steps in WORK are kept.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

SCHEMES = {
    "w8a8": "--scheme w8a8",
    "fp8": "--scheme fp8",
    "w8a8-static": "--scheme w8a8 --activation-scales static",
    "fp8-static": "--scheme fp8 --activation-scales static",
    "w8a16": "--scheme w8a16",
    "w4a16": "--scheme w4a16",
}
TUNING = """
    --seq-length 512 --micro-batch-size 2 --global-batch-size 2 --train-iters 100 --lr 1e-4
    --bf16 --no-save-optim --no-compile --log-interval 20
"""
RANDOM = """
    --hidden-size 1024 --num-attention-heads 16 --swiglu --normalization RMSNorm
    --position-embedding-type rope --max-position-embeddings 512 --seq-length 16
    --tokenizer-type HuggingFaceTokenizer --mock-data --train-iters 1 --lr 1e-4 --eval-iters 0
    --optimizer sgd --no-save-optim --no-compile --disable-bias-linear --micro-batch-size 1
"""
CLAMPS = "--clamp-qkv-input 8 --clamp-out-input 8 --clamp-fc1-input 4 --clamp-fc2-input 16"


def command(*words: object) -> list[str]:
    return [sys.executable, "-m", "megatron_ext", *shlex.split(" ".join(map(str, words)))]


def run(*words: object) -> str:
    return subprocess.run(command(*words), check=True, stdout=subprocess.PIPE, text=True).stdout


def peak_mb(*words: object) -> float:
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command(*words), os.environ), 0)
    assert status == 0
    return usage.ru_maxrss * 1024 / 1e6


def perplexity(args: argparse.Namespace, model: str) -> float:
    limit = f"--max-tokens {args.max_tokens}" if args.max_tokens else ""
    found = run("evaluate", model, "--text", args.test, "--seq-length 512 --json", limit)
    return json.loads(found)["perplexity"]


def quantized(args: argparse.Namespace, name: str, *flags: object) -> Path:
    folder = args.work / name
    if not folder.exists():
        run("quantize --output", folder, *flags)
    return folder


def logit_gap(folder: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        verdict = run("import-hf", folder, Path(scratch, "import"), "--verify --tolerance 1e9")
    return float(verdict.split()[-1].rstrip("."))


def schemes(args: argparse.Namespace) -> None:
    source = f"--hf-model {args.model}"
    data = f"--calibration-data {args.valid} --max-tokens 512"
    ranges = quantized(args, "w8a8-smoothed", source, SCHEMES["w8a8"], data)
    before = perplexity(args, source)
    print(f"unquantized: {before:.3f}", flush=True)
    for name in args.only or [f"{each}{end}" for each in SCHEMES for end in ("-smoothed", "")]:
        flags = SCHEMES[name.removesuffix("-smoothed")]
        smoothing = "" if name.endswith("-smoothed") else "--no-smoothing"
        folder = quantized(args, name, source, flags, "--calibration-statistics", ranges, smoothing)
        after = perplexity(args, f"--hf-model {folder}")
        gap = "" if args.only else f", logits within {logit_gap(folder):.1e} of transformers'"
        print(f"{name}: {after:.3f} ({after / before - 1:+.2%}){gap}", flush=True)


def clamps(args: argparse.Namespace) -> None:
    for name, flags in {"clamped": CLAMPS, "plain": ""}.items():
        save = args.work / f"tuned-{name}"
        if not save.exists():
            data = f"--data-path {args.valid} --save {save}"
            run("train --hf-model", args.model, data, TUNING, flags)
        source = f"--load {save} {SCHEMES['w8a8-static']}"
        results = {"unquantized": perplexity(args, f"--load {save}")}
        if flags:
            folders = {"static": quantized(args, f"{name}-static", source)}
        else:
            data = f"--calibration-data {args.valid} --max-tokens 512"
            first = quantized(args, f"{name}-smoothed", source, data)
            again = f"--calibration-statistics {first} --no-smoothing"
            folders = {
                "smoothed": first,
                "static": quantized(args, f"{name}-static", source, again),
            }
        results |= {key: perplexity(args, f"--hf-model {path}") for key, path in folders.items()}
        print(f"{name}:", ", ".join(f"{key} {results[key]:.3f}" for key in results), flush=True)


def memory(args: argparse.Namespace) -> None:
    for layers in (8, 32):
        model = args.work / f"{layers}-layers"
        if not model.exists():
            run(
                "train",
                RANDOM,
                "--tokenizer-model",
                args.model,
                "--num-layers",
                layers,
                "--save",
                model,
            )
        text = f"--load {model} --text {args.test} --max-tokens 512"
        with tempfile.TemporaryDirectory() as scratch:
            flags = f"--calibration-data {args.valid} --calibration-samples 1 --max-shard-mb 50"
            ours = peak_mb("quantize --scheme w8a8 --output", Path(scratch, "out"), text, flags)
        whole = peak_mb("evaluate", text)
        print(f"{layers} layers: quantize {ours:,.0f} MB, evaluate {whole:,.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=["schemes", "clamps", "memory"])
    for name in ("valid", "test", "work"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--max-tokens", type=int, default=32768, help="0 scores all of the text.")
    parser.add_argument("--only", nargs="+", help="Rows of schemes, such as fp8-smoothed.")
    args = parser.parse_args()
    args.work.mkdir(exist_ok=True)
    {"schemes": schemes, "clamps": clamps, "memory": memory}[args.check](args)


if __name__ == "__main__":
    main()
