"""Teach distilgpt2 to go on positively with each of the four tasks, and judge it in transformers.

    python scripts/checks/sentiment.py SST2/train.tsv WORK [grpo] [ppo] [reward] [dpo] [--bf16]

The file has `text<TAB>label`. Only the first words of its sentences are used.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

POLICY = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
READER = "openai-community/gpt2"
NEW_TOKENS = 16
HELD_OUT = 256
PAIRS = 1200
HELD_OUT_PAIRS = 200
SAMPLES_PER_PAIR = 4

_ROLLOUTS = f"""
    --reward-model {JUDGE} --reward-label positive --rollout-max-new-tokens {NEW_TOKENS}
    --data-path prompts.jsonl --micro-batch-size 16 --lr-decay-style constant
"""
FLAGS = {
    "grpo": f"""{_ROLLOUTS} --grpo-prompts-per-step 8 --grpo-group-size 8 --grpo-iterations 1
        --grpo-kl-beta 0.05 --lr 5e-5 --train-iters 30""",
    "ppo": f"""{_ROLLOUTS} --ppo-epochs 1 --global-batch-size 32 --ppo-kl-coefficient 0.1
        --ppo-normalize-rewards --lr 5e-5 --critic-lr 1e-4 --train-iters 60""",
    "reward": """--train-data-path pairs.jsonl --valid-data-path held_out_pairs.jsonl
        --micro-batch-size 16 --lr 1e-4 --train-epochs 2""",
    "dpo": """--train-data-path pairs.jsonl --valid-data-path held_out_pairs.jsonl
        --micro-batch-size 16 --lr 5e-5""",
}


def read_prompts(path: Path) -> list[str]:
    """Each is there once, so that those that are held out are never trained on."""
    draw = random.Random(0)
    sentences = (line.split("\t")[0].split() for line in path.read_text("utf-8").splitlines())
    starts = (" ".join(words[: draw.randint(2, 6)]) for words in sentences if len(words) > 6)
    prompts = list(dict.fromkeys(starts))
    draw.shuffle(prompts)
    return prompts


def write_rows(path: Path, rows: list[dict[str, str]]) -> None:
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


class Bench:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(POLICY, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.judge = transformers.pipeline("text-classification", JUDGE, dtype=dtype, device="cpu")

    def load(self, name: str) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype).eval()

    def sample(self, model: Any, prompts: list[str]) -> list[list[int]]:
        torch.manual_seed(0)
        end = self.tokenizer.eos_token_id
        answers = []
        for start in range(0, len(prompts), 128):
            asked = self.tokenizer(prompts[start : start + 128], padding=True, return_tensors="pt")
            whole = model.generate(
                **asked, max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, pad_token_id=end
            )
            for ids in whole[:, asked.input_ids.shape[1] :].tolist():
                answers.append(ids[: ids.index(end) + 1] if end in ids else ids)
        return answers

    def texts(self, answers: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(answers, skip_special_tokens=True)

    def positivity(self, prompts: list[str], answers: list[list[int]]) -> torch.Tensor:
        """The judge's log-odds."""
        texts = [prompt + text for prompt, text in zip(prompts, self.texts(answers), strict=True)]
        found = self.judge(texts, batch_size=64, top_k=None, function_to_apply="none")
        logits = [{each["label"]: each["score"] for each in labels} for labels in found]
        return torch.tensor([each["POSITIVE"] - each["NEGATIVE"] for each in logits])

    def log_prob(self, model: Any, prompts: list[str], answers: list[list[int]]) -> float:
        """Of all answers together."""
        total = 0.0
        for start in range(0, len(prompts), 32):
            own = answers[start : start + 32]
            asked = self.tokenizer(prompts[start : start + 32]).input_ids
            rows = [torch.tensor(a + b) for a, b in zip(asked, own, strict=True)]
            logits = model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)).logits
            for row, prompt, answer in zip(logits, asked, own, strict=True):
                predicted = row[len(prompt) - 1 :][: len(answer)].float().log_softmax(dim=1)
                total += float(predicted[range(len(answer)), answer].sum())
        return total

    def report(self, label: str, name: str, prompts: list[str]) -> None:
        model = self.load(name)
        answers = self.sample(model, prompts)
        share = float((self.positivity(prompts, answers) > 0).float().mean())
        own, before, read = (
            self.log_prob(each, prompts, answers)
            for each in (model, self.load(POLICY), self.load(READER))
        )
        perplexity = torch.tensor(-read / sum(map(len, answers))).exp()
        kl = (own - before) / len(answers)
        print(f"{label}: {share:.1%} positive, KL {kl:.2f}, GPT-2's perplexity {perplexity:.0f}")
        for prompt, text in list(zip(prompts, self.texts(answers), strict=True))[:4]:
            print(f"    {prompt!r} {text!r}", flush=True)

    def ranked_pairs(self, prompts: list[str]) -> list[dict[str, str]]:
        """The best and the worst of each prompt's samples, labelled by the judge."""
        repeated = [prompt for prompt in prompts for _ in range(SAMPLES_PER_PAIR)]
        answers = self.sample(self.load(POLICY), repeated)
        scores = self.positivity(repeated, answers).view(len(prompts), -1)
        texts = self.texts(answers)
        pairs = []
        for number, (prompt, own) in enumerate(zip(prompts, scores, strict=True)):
            best, worst = (texts[number * len(own) + int(n)] for n in (own.argmax(), own.argmin()))
            pairs.append({"prompt": prompt, "chosen": best, "rejected": worst})
        return pairs


def train(task: str, work: Path, more: list[str]) -> float:
    """Returns the minutes that the whole command took."""
    words = [sys.executable, "-m", "megatron_ext", "train", "--task", task, "--hf-model", POLICY]
    words += [*FLAGS[task].split(), "--save", task, "--export-hf", f"{task}.hf", *more]
    start = time.monotonic()
    with open(work / f"{task}.log", "w") as log:
        subprocess.run(words, cwd=work, stdout=log, stderr=log, check=True)
    return (time.monotonic() - start) / 60


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", type=Path)
    parser.add_argument("work", type=Path, help="a folder for the rows, runs and logs")
    parser.add_argument("tasks", nargs="*", choices=["before", *FLAGS], help="all, by default")
    parser.add_argument("--bf16", action="store_true", help="for a processor that has it")
    options = parser.parse_args()
    work = options.work
    work.mkdir(parents=True, exist_ok=True)
    prompts = read_prompts(options.sentences)
    held_out, prompts = prompts[:HELD_OUT], prompts[HELD_OUT:]
    write_rows(work / "prompts.jsonl", [{"prompt": prompt} for prompt in prompts])
    bench = Bench(torch.bfloat16 if options.bf16 else torch.float32)

    for task in options.tasks or ["before", *FLAGS]:
        if task == "before":
            bench.report(task, POLICY, held_out)
            continue
        if "pairs" in FLAGS[task] and not (work / "pairs.jsonl").exists():
            pairs = bench.ranked_pairs(prompts[:PAIRS])
            write_rows(work / "held_out_pairs.jsonl", pairs[:HELD_OUT_PAIRS])
            write_rows(work / "pairs.jsonl", pairs[HELD_OUT_PAIRS:])
        label = f"{task}, {train(task, work, ['--bf16'] * options.bf16):.1f} minutes"
        last = json.loads((work / task / "metrics.jsonl").read_text().splitlines()[-1])
        if "accuracy" in last:
            print(f"{label}: held-out accuracy {last['accuracy']:.1%}", flush=True)
        if task != "reward":
            bench.report(label, str(work / f"{task}.hf"), held_out)


if __name__ == "__main__":
    main()
