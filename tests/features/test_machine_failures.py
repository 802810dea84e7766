"""A full disk, too many open files and Ctrl-C end in one line, and leave nothing half-written."""

import errno
import multiprocessing
import os
import resource
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.distributed.checkpoint import CheckpointException

from megatron_ext import cli
from megatron_ext.errors import RunFailure
from megatron_ext.files.failures import explaining_failures
from tests.convert.tiny_models import save_model, save_tokenizer
from tests.harness.corpora import write_corpus
from tests.harness.runs import TINY

SHORT = f"train {TINY} --num-layers 1 --global-batch-size 2 --eval-iters 0 --log-interval 1"
NO_SPACE = os.strerror(errno.ENOSPC)

# Forked from a process that has imported Megatron, a command starts in a fraction of a second.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["megatron_ext.preflight.rehearsal_rank", "torch._dynamo", "megatron.core.tokenizers.text"]
)


def _run(words, output, limits):
    os.setsid()  # As a terminal has it, so that Ctrl-C reaches the loader's workers too.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(output.fileno(), 1)
    os.dup2(output.fileno(), 2)
    multiprocessing.set_start_method("fork", force=True)
    sys.dont_write_bytecode = True
    for kind, values in limits.items():
        resource.setrlimit(kind, values)
    cli.main(words.split())


def command(words, most_bytes=None, most_files=None, interrupt_at=None):
    """The exit code and the output of a real process. A pipe knows no limit on its size."""
    limits = {resource.RLIMIT_FSIZE: (most_bytes, most_bytes)} if most_bytes else {}
    limits |= {resource.RLIMIT_NOFILE: most_files} if most_files else {}
    reader, writer = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_run, args=(words, writer, limits))
    process.start()
    writer.close()
    output, deadline = "", time.monotonic() + 100
    try:
        while reader.poll(deadline - time.monotonic()) and (more := os.read(reader.fileno(), 9999)):
            output += more.decode(errors="replace")
            if interrupt_at and interrupt_at in output:
                os.killpg(process.pid, signal.SIGINT)
                interrupt_at = None
        process.join(10)
    finally:
        process.kill()
    assert "Traceback" not in output and "Exception ignored" not in output, output
    return process.exitcode, output


def the_error(words, **limits):
    code, output = command(words, **limits)
    (line,) = (line for line in output.splitlines() if "error: " in line)
    assert code == 1, output
    return line


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.fixture
def short(corpus):
    return f"{SHORT} --data-path {corpus}"


@pytest.mark.slow
class TestAFullDisk:
    def test_under_an_import(self, tmp_path):
        save_tokenizer(source := save_model("llama", tmp_path / "source"))
        line = the_error(f"import-hf {source} {tmp_path}/base", most_bytes=600)
        assert f"cannot write {tmp_path}/base: File too large" in line
        assert names_in(tmp_path) == ["source"]

    def test_under_generated_text(self, imported, tmp_path):
        words = f"generate --load {imported('llama')[1]} --prompt a --output {tmp_path}/out.jsonl"
        assert "out.jsonl.partial: File too large" in the_error(words, most_bytes=40)
        assert names_in(tmp_path) == ["out.jsonl.partial"]
        assert command(words)[0] == 0 and names_in(tmp_path) == ["out.jsonl"]

    def test_under_a_corpus(self, tmp_path):
        (tmp_path / "a.jsonl").write_text('{"text": "1 2 3"}\n' * 999)
        flags = "--tokenizer-type NullTokenizer --vocab-size 9 --workers 1"
        words = f"preprocess --input {tmp_path}/a.jsonl --output-prefix {tmp_path}/a {flags}"
        assert "the same command continues" in the_error(words, most_bytes=999)
        assert not list(tmp_path.glob("*.idx")) and command(words)[0] == 0

    def test_under_a_tokenizer(self, tmp_path):
        (tmp_path / "a.jsonl").write_text('{"text": "a few words"}\n')
        words = f"train-tokenizer --input {tmp_path}/a.jsonl --output {tmp_path}/tokenizer"
        assert "File too large" in the_error(words, most_bytes=999)
        assert not names_in(tmp_path / "tokenizer")

    @pytest.mark.parametrize("steps", [1, 40])
    def test_under_tensorboard(self, steps, short, tmp_path):
        flags = f"{short} --train-iters {steps} --metrics-file /dev/null"
        assert command(flags)[0] == 0  # It builds the index cache.
        words = f"{flags} --tensorboard-dir {tmp_path}"
        assert f"{tmp_path}: File too large" in the_error(words, most_bytes=1500)

    def test_under_the_index_cache(self, short, tmp_path):
        words = f"{short} --data-cache-path {tmp_path} --train-iters 9999 --exit-interval 1"
        assert f"error: {tmp_path}: " in the_error(words, most_bytes=9000)
        assert command(words)[0] == 0

    def test_under_a_teachers_shard(self, short, tmp_path):
        words = f"{short} --freeze-all-layers --logits-save-dir {tmp_path} --logits-save-top-k 64"
        assert "dp0__0-10.tar: File too large" in the_error(words, most_bytes=20_000)
        assert not list(tmp_path.glob("*.tar*"))
        assert command(words)[0] == 0 and (tmp_path / "dp0__0-10.tar").exists()

    def test_under_a_trace(self, short, tmp_path):
        window = "--profile --profile-step-start 1 --profile-step-end 2"
        code, output = command(f"{short} {window} --profile-dir {tmp_path}", most_bytes=20_000)
        assert code == 1 and f"error: cannot write {tmp_path}/trace_rank0_step2.json" in output
        assert "wrote" not in output and not names_in(tmp_path)


def test_a_full_disk_under_standard_output(corpus, monkeypatch, capsys):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        with pytest.raises(SystemExit) as stop:
            cli.main(["inspect", corpus])
    assert stop.value.code == 1
    assert capsys.readouterr().err == f"error: {NO_SPACE}. Make room, or write elsewhere.\n"


@pytest.mark.slow
def test_a_blend_with_more_files_than_the_limit(tmp_path):
    prefixes = (write_corpus(tmp_path / str(number), 40) for number in range(80))
    words = f"{SHORT} --split 100,0,0 --data-path {' '.join(f'1 {each}' for each in prefixes)}"
    for hard in (70, 200):  # The first ends while the corpora are checked, the second later.
        assert "Too many open files. Raise the hard" in the_error(words, most_files=(hard, hard))
    assert command(words, most_files=(70, 80 * 15))[0] == 0


@pytest.mark.slow
def test_ctrl_c_in_a_run(short, tmp_path):
    words = f"{short} --train-iters 999 --save {tmp_path} --save-interval 2 --auto-resume"
    code, output = command(words, interrupt_at="       5/")
    assert code == 130 and "is intact, and --auto-resume continues" in output.splitlines()[-1]
    code, output = command(words, interrupt_at="successfully saved")
    assert code == 130 and "       1/" not in output


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_ctrl_c_while_a_command_starts(name, monkeypatch, capsys):
    def interrupted_import(words):
        try:
            raise KeyboardInterrupt
        except KeyboardInterrupt as interrupt:
            raise ImportError("an extension failed to load") from interrupt

    monkeypatch.setattr(cli, "load_megatron_for", interrupted_import)
    # Some commands start without Megatron, and import only their own module.
    monkeypatch.setattr(cli, "importlib", SimpleNamespace(import_module=interrupted_import))
    with pytest.raises(SystemExit) as stop:
        cli.main([name])
    assert stop.value.code == 130 and capsys.readouterr().err == "interrupted.\n"


def in_a_save(error):
    return CheckpointException("write", {0: (error, [])})


@pytest.mark.parametrize(
    ("raised", "reported"),
    [
        (in_a_save(KeyboardInterrupt()), KeyboardInterrupt),
        (in_a_save(OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))), RunFailure),
        (RuntimeError(f"write error in index.faiss: 1 != 9 ({NO_SPACE})"), RunFailure),
        (RuntimeError("[enforce fail] unexpected pos 704 vs 598"), RunFailure),
        (OSError(errno.EBADF, "a fault of ours"), OSError),
        (torch.OutOfMemoryError("no space on the GPU"), torch.OutOfMemoryError),
    ],
)
def test_what_libraries_make_of_a_failure(raised, reported):
    with pytest.raises(reported), explaining_failures():
        raise raised
