"""Score a real model in three ways: by lm-eval's `hf` model, by evaluate, and through serve.

    python scripts/checks/benchmarks.py sst2/dev.tsv

The file has `text<TAB>label` rows, from which three local tasks are made. Afterwards 32 clients
ask the server at once, and then one by one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager
from openai import OpenAI

COMMAND = [sys.executable, "-m", "megatron_ext"]
QUESTION = "Review: {{text}}\nSentiment:"
TASKS: dict[str, dict[str, Any]] = {
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_text": QUESTION,
        "doc_to_choice": ["negative", "positive"],
        "doc_to_target": "label",
        "num_fewshot": 1,
        "metric_list": [{"metric": "acc"}, {"metric": "brier_score"}],
    },
    "rolling": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "text",
        "metric_list": [{"metric": "word_perplexity"}],
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_text": "{{text[:20]}}",
        "doc_to_target": "text",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "do_sample": False},
        "metric_list": [{"metric": "chrf"}],
    },
}


def write_tasks(table: Path, folder: Path, count: int) -> None:
    rows = [line.split("\t") for line in table.read_text().splitlines()[:count]]
    records = (json.dumps({"text": text, "label": int(label)}) for text, label in rows)
    (folder / "rows.jsonl").write_text("\n".join(records))
    data = {"data_files": {"test": f"{folder}/rows.jsonl"}}
    for name, task in TASKS.items():
        head = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(head | task))


def by_lm_eval(folder: Path, model: str, arguments: str) -> dict[str, float]:
    manager = TaskManager(include_path=str(folder), include_defaults=False)
    found = lm_eval.simple_evaluate(
        model, arguments, list(TASKS), task_manager=manager, bootstrap_iters=0, device="cpu"
    )
    return {
        f"{task}/{key.removesuffix(',none')}": value
        for task, figures in found["results"].items()
        for key, value in figures.items()
    }


def by_evaluate(folder: Path, model: str) -> dict[str, float]:
    flags = ["--hf-model", model, "--task-path", str(folder), "--json", "--tasks", *TASKS]
    scores = json.loads(subprocess.check_output([*COMMAND, "evaluate", *flags]))["scores"]
    return {name: scores[name]["value"] for name in scores}


@contextmanager
def serving(model: str) -> Iterator[str]:
    command = [*COMMAND, "serve", "--hf-model", model, "--port", "0", "--max-length", "512"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        assert server.stdout
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()


def compare_clients(url: str, model: str, table: Path) -> None:
    client = OpenAI(base_url=url, api_key="unused")
    prompts = [line[:40] for line in table.read_text().splitlines()[:32]]

    def ask(number: int) -> str:
        chunks = client.completions.create(
            model=model, prompt=prompts[number], temperature=number % 2, seed=number, stream=True
        )
        return "".join(chunk.choices[0].text for chunk in chunks)

    answers, seconds = [], []
    for clients in (32, 1):
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            answers.append(list(pool.map(ask, range(32))))
        seconds.append(time.perf_counter() - start)
    same = sum(one == other for one, other in zip(*answers, strict=True))
    print(f"{same} of 32 answers are the same, {seconds[1] / seconds[0]:.1f} times as fast at once")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--examples", type=int, default=24)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, serving(args.model) as url:
        folder = Path(scratch)
        write_tasks(args.table, folder, args.examples)
        direct = by_evaluate(folder, args.model)
        theirs = by_lm_eval(folder, "hf", f"pretrained={args.model},dtype=float32")
        remote = f"base_url={url}/completions,model={args.model}"
        served = by_lm_eval(folder, "local-completions", remote)
        print("score", "hf", "evaluate", "serve", sep="\t")
        for name in direct:
            print(name, *(f"{each[name]:.7g}" for each in (theirs, direct, served)), sep="\t")
        compare_clients(url, args.model, args.table)


if __name__ == "__main__":
    main()
