"""Pin a release: `python -m tests.golden.make NAME`, in a checkout of it.

It writes `tests/golden/NAME/`, which is never changed afterwards.
"""

import json
import os
import random
import shutil
import sys
import tarfile
import time
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

from megatron_ext.cli import COMMANDS, main
from megatron_ext.compat.imports import import_megatron
from tests import te_on_cpu
from tests.convert.tiny_models import save_model, save_tokenizer
from tests.features.retro.projects import save_embedder
from tests.golden import runs
from tests.golden.runs import WORKSPACE
from tests.harness.ranks import Ranks


def write_inputs():
    draw = random.Random(0)
    texts = [" ".join(map(str, draw.sample(range(32), draw.randint(3, 12)))) for _ in range(60)]
    Path("corpus.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    Path("rows.tsv").write_text("".join(f"{text[:9]}\t{len(text) % 2}\n" for text in texts[:12]))
    save_tokenizer("tokenizer")
    save_embedder("embedder")
    prefix = runs.CORPUS.removesuffix("_text_document")
    words = f"preprocess --input corpus.jsonl --output-prefix {prefix} --append-eod"
    main(f"{words} {runs.TOKENIZER}".split())
    runs.run_command(
        "retro build --retro-project-dir project --data-path corpus_text_document --split 90,10,0 "
        f"--retro-embedder embedder --seq-length 16 --chunk-length 4 {runs.TOKENIZER}"
    )


def in_workspace(words):
    with chdir(WORKSPACE):
        try:
            runs.run_command(words)
        except SystemExit as stop:  # That is how --exit-interval ends a run.
            assert not stop.code


def unbroken_losses(ranks, run, name="loss"):
    scratch = WORKSPACE / "scratch"
    ranks.run(run.processes, in_workspace, f"{run.command} --save {scratch}")
    losses = runs.losses_in(scratch / "metrics.jsonl", name)
    shutil.rmtree(scratch)
    return losses


def printed(words):
    with redirect_stdout(output := StringIO()):
        main(words.split())
    return json.loads(output.getvalue())


def save_page_run():
    from megatron_ext.ui.runs import page_flags, start_run

    folder = Path("page/plain").absolute()
    words = [*runs.PLAIN.split()[1:], f"--save={folder}/checkpoints", *page_flags(folder)]
    run = start_run(folder, words, 1, f"{folder}/checkpoints", 5)
    while run.is_going():
        time.sleep(1)
    return runs.page_losses(run)


def save_runs():
    """Returns what they must go on to give."""
    expected = {"losses": {}}
    with Ranks() as ranks, Ranks(te_on_cpu.install) as te_ranks:
        for name, run in runs.RUNS.items():
            pool = te_ranks if run.on_te else ranks
            expected["losses"][name] = unbroken_losses(pool, run)
            stop = f"--save {name} --exit-interval {runs.SAVED_STEP}"
            pool.run(run.processes, in_workspace, f"{run.command} {stop}")
        teach = "--freeze-all-layers --logits-save-dir teacher --logits-save-top-k 4"
        ranks.run(1, in_workspace, f"{runs.PLAIN} --pretrained-checkpoint plain {teach}")
        expected["student"] = unbroken_losses(ranks, runs.STUDENT, "total loss")
    save_tokenizer(save_model("llama", Path("scratch")))
    main(["import-hf", "scratch", "imported"])
    shutil.rmtree("scratch")
    main(["export-hf", "lora", "adapter", "--adapter"])
    evaluate = f"evaluate --json --data-path {runs.CORPUS} --max-tokens 64 --seq-length 16 --load"
    models = ("plain", "lora", "ema --use-ema", "retro", "imported")
    expected["evaluate"] = {model: printed(f"{evaluate} {model}")["loss"] for model in models}
    expected["classify"] = printed("classify --load ptune --json --text 17")["probabilities"]
    expected["page"] = save_page_run()
    return expected


def flag_lines():
    """A flag to a line. A command that has all of train's says so, and lists only its others."""
    trains = runs.flags_of("train")
    for command in COMMANDS:
        flags = runs.flags_of(command)
        if command != "train" and trains.keys() <= flags.keys():
            yield {"command": command, "extends": "train"}
            flags = {flag: facts for flag, facts in flags.items() if trains.get(flag) != facts}
        for flag, facts in flags.items():
            yield {"command": command, "flag": flag, **facts}


def without_owner(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def pin(target):
    WORKSPACE.mkdir()
    target.mkdir()
    with chdir(WORKSPACE):
        write_inputs()
        expected = save_runs()
        for lock in WORKSPACE.rglob("*.lock"):  # They name the host.
            lock.unlink()
        with tarfile.open(target / "files.tar.xz", "w:xz") as archive:
            for name in sorted(os.listdir()):
                archive.add(name, filter=without_owner)
    shutil.rmtree(WORKSPACE)
    (target / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (target / "flags.jsonl").write_text("".join(json.dumps(line) + "\n" for line in flag_lines()))


if __name__ == "__main__":
    import_megatron()
    pin(Path(__file__).with_name(sys.argv[1]))
