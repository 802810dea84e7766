"""Time the first and second start of --sft on a file of many short conversations."""

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_rows(path: Path, count: int) -> None:
    dice = random.Random(0)
    words = Path(__file__).with_name("questions.txt").read_text().split()
    with path.open("w") as file:
        for _ in range(count):
            asked, answer = (" ".join(dice.choices(words, k=dice.randint(3, 20))) for _ in "qa")
            print(json.dumps({"prompt": asked, "response": answer}), file=file)


def own_megabytes() -> float:
    """Without mapped files, which all ranks share and the system can drop."""
    fields = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["RssAnon"].split()[0]) / 1e3


def start(path: Path) -> tuple[float, float]:
    """The seconds and the memory that it takes to open the data and draw 100 samples."""
    from megatron_ext.compat.imports import import_megatron

    import_megatron()
    from megatron.core.datasets.utils import Split

    from megatron_ext.arguments.parsing import read_command
    from megatron_ext.toolkit.cycling import Cycled

    flags = (
        f"--sft --seq-length 2048 --tokenizer-type HuggingFaceTokenizer --tokenizer-model {MODEL}"
    )
    task: Any = read_command([*flags.split(), "--data-path", str(path)]).task
    assert task.reader  # This loads the tokenizer, which takes as long for any file.
    memory, began = own_megabytes(), time.perf_counter()
    samples = Cycled(task.samples[0], Split.train, 100, seed=0)
    for index in range(len(samples)):
        samples[index]
    return time.perf_counter() - began, own_megabytes() - memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 1_000_000])
    print("| conversations | start | seconds | MB gained |\n" + "| --- " * 4 + "|")
    for count in parser.parse_args().rows:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["MEGATRON_EXT_CACHE"] = folder
            write_rows(path := Path(folder, "chats.jsonl"), count)
            for name in ("first", "second"):
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    seconds, gained = process.submit(start, path).result()
                print(f"| {count:,} | {name} | {seconds:.2f} | {gained:.0f} |", flush=True)


if __name__ == "__main__":
    main()
