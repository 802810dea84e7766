"""Time preprocessing against Megatron-LM's method and the tokenizer's own batch rate.

Each side runs in a new process, and is timed from its loaded tokenizer to its finished files.
Memory is read from /proc, so this needs Linux. docs/performance.md has results.
"""

import argparse
import filecmp
import itertools
import json
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from megatron_ext.compat.imports import import_megatron

SIDES = {
    "ours": "megatron-ext preprocess",
    "upstream": "a process pool, one document at a time",
    "batch": "the tokenizer's batch call alone",
}
# As in Megatron-LM's preprocess_data.py.
POOL_CHUNK = 32
BATCH_DOCUMENTS = 1000
_tokenizer: Any = None


def write_corpus(path: Path, megabytes: float) -> None:
    """Documents of about 2 kB, from the source of the installed libraries.

    No paragraph repeats until all are used, since repeats would flatter whatever remembers words.
    """
    folders = {sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")}
    files = sorted({file for folder in folders for file in Path(folder).rglob("*.py")})
    lots, size = random.Random(0), 0
    lots.shuffle(files)
    with path.open("w") as corpus:
        while True:
            seen: set[str] = set()
            for file in files:
                parts = dict.fromkeys(file.read_text("utf-8", "replace").split("\n\n"))
                fresh = [part for part in parts if part not in seen]
                seen.update(fresh)
                for group in itertools.batched(fresh, lots.randint(1, 16)):
                    size += corpus.write(json.dumps({"text": "\n\n".join(group)}) + "\n")
                    if size >= megabytes * 1e6:
                        return


def encode_line(line: str) -> list[int]:
    ids = _tokenizer.tokenize(json.loads(line)["text"])
    return [*ids, _tokenizer.eod] if ids else []


def run_upstream(source: Path, prefix: str, workers: int) -> None:
    from megatron.core.datasets.indexed_dataset import DType, IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin", DType.optimal_dtype(_tokenizer.vocab_size))
    with source.open() as lines, multiprocessing.get_context("fork").Pool(workers) as pool:
        for ids in pool.imap(encode_line, lines, POOL_CHUNK):
            builder.add_document(ids, [len(ids)] if ids else [])
    builder.finalize(f"{prefix}.idx")


def cpu_seconds() -> float:
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def run_side(options: argparse.Namespace) -> None:
    global _tokenizer
    side, source, workers = options.side, options.source, options.workers
    os.environ["TOKENIZERS_PARALLELISM"] = str(side == "batch").lower()
    os.environ["RAYON_NUM_THREADS"] = str(workers)
    import_megatron()
    from megatron.training.config import TokenizerConfig

    from megatron_ext.data.tokenizers.registry import build_tokenizer
    from megatron_ext.preprocess.job import PreprocessJob, preprocess
    from megatron_ext.preprocess.options import InputOptions, PreprocessOptions

    tokenizer = build_tokenizer(
        TokenizerConfig(tokenizer_type="HuggingFaceTokenizer", tokenizer_model=options.tokenizer)
    )
    _tokenizer = tokenizer.inner
    prefix = str(source.with_name(side))
    if side == "batch":
        texts = [json.loads(line)["text"] for line in source.read_bytes().splitlines()]
        backend = _tokenizer._tokenizer.tokenizer.backend_tokenizer

    started, cpu_before = time.perf_counter(), cpu_seconds()
    if side == "ours":
        writing = PreprocessOptions(output_prefix=prefix, append_eod=True, workers=workers)
        preprocess(PreprocessJob([source], InputOptions(), writing, tokenizer, {}), lambda *_: None)
    elif side == "upstream":
        run_upstream(source, f"{prefix}_text_document", workers)
    else:
        for batch in itertools.batched(texts, BATCH_DOCUMENTS):
            backend.encode_batch_fast(batch)
    result = {"seconds": time.perf_counter() - started, "cpu": cpu_seconds() - cpu_before}
    source.with_name("result.json").write_text(json.dumps(result))


def megabytes_held(process: int) -> float:
    """By a process and its descendants. Pages that they share are counted once.

    Mapped libraries are left out, since their share depends on what else is running.
    """
    with suppress(OSError, IndexError):  # It has just ended.
        summary = Path(f"/proc/{process}/smaps_rollup").read_text()
        kilobytes = summary.split("Pss_Anon:")[1].split()[0]
        lists = Path(f"/proc/{process}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
        return int(kilobytes) * 1024 / 1e6 + sum(map(megabytes_held, children))
    return 0


def measure(side: str, source: Path, options: argparse.Namespace) -> dict[str, float]:
    command = [sys.executable, __file__, f"--side={side}", f"--source={source}"]
    command += [f"--workers={options.workers}", f"--tokenizer={options.tokenizer}"]
    log, peak = source.with_name("log"), 0.0
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        while process.poll() is None:
            peak = max(peak, megabytes_held(process.pid))
            time.sleep(0.5)
    if process.returncode:
        sys.exit(f"{log.read_text()}\n{' '.join(command)} failed")
    return json.loads(source.with_name("result.json").read_text()) | {"peak": peak}


def compare(folder: Path, options: argparse.Namespace) -> None:
    source = folder / "corpus.jsonl"
    if options.input:
        source.symlink_to(options.input.resolve())
        options.mb = round(source.stat().st_size / 1e6, 1)
    else:
        write_corpus(source, options.mb)
    # Sides take turns, so that a slow spell of the machine does not fall on one of them.
    rounds = [
        {side: measure(side, source, options) for side in SIDES} for _ in range(options.rounds)
    ]
    for suffix in ("bin", "idx"):
        ours, theirs = (folder / f"{side}_text_document.{suffix}" for side in ("ours", "upstream"))
        if not filecmp.cmp(ours, theirs, shallow=False):
            sys.exit(f"the two .{suffix} files differ")

    def median(side: str, figure: str) -> float:
        return statistics.median(each[side][figure] for each in rounds)

    print(f"{options.mb:g} MB, {options.tokenizer}, {options.workers} workers, identical files\n")
    print("| side | MB/s | ours is faster by | the same by CPU time |\n" + "| --- " * 4 + "|")
    for side, name in SIDES.items():
        wall, cpu = (median(side, key) / median("ours", key) for key in ("seconds", "cpu"))
        print(f"| {name} | {options.mb / median(side, 'seconds'):.2f} | {wall:.2f} | {cpu:.2f} |")
    print("\n| input MB | our peak MB, all processes | MB/s |\n| --- | --- | --- |")
    rate = options.mb / median("ours", "seconds")
    print(f"| {options.mb:g} | {median('ours', 'peak'):.0f} | {rate:.2f} |", flush=True)
    large = options.large_mb
    if large:
        source = folder / "large.jsonl"
        write_corpus(source, large)
        run = measure("ours", source, options)
        print(f"| {large:g} | {run['peak']:.0f} | {large / run['seconds']:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--mb", type=float, default=30, help="the input that all sides are given")
    parser.add_argument("--input", type=Path, help="a JSONL file of your own, in place of that")
    parser.add_argument("--large-mb", type=float, default=300, help="for memory; 0 leaves it out")
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--source", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        run_side(options)
        return
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), options)


if __name__ == "__main__":
    main()
