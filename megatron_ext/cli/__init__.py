"""The `megatron-ext` command. A sub-command's module is imported only when it runs."""

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import megatron_ext
from megatron_ext import features
from megatron_ext.arguments.settings import split_words
from megatron_ext.arguments.start_up import load_megatron_for
from megatron_ext.errors import launcher_rank, reporting_mistakes
from megatron_ext.files.failures import explaining_failures, raise_open_file_limit
from megatron_ext.registry import load_plugin

_OWN_COMMANDS = {
    "train": "train a GPT with Megatron-LM's flags",
    "check": "find what is wrong with a command before it is queued",
    "plan": "count a command's parameters, memory and GPU-hours, and search for layouts that fit",
    "rehearse": "train, save and resume a toy of a cluster's command on the CPU",
    "ui": "set up, start and watch runs on a web page",
    "preprocess": "tokenize a corpus into Megatron's .bin and .idx files",
    "inspect": "show what a corpus, a file of conversations or a folder of checkpoints holds",
    "plot": "draw the loss and throughput of runs",
    "train-tokenizer": "train a SentencePiece or byte-level BPE tokenizer on a corpus",
    "import-hf": "turn a Hugging Face model into a Megatron checkpoint",
    "export-hf": "turn a Megatron checkpoint into a Hugging Face model",
    "evaluate": "measure a checkpoint's perplexity, or its scores on benchmarks",
    "generate": "continue prompts with a checkpoint",
}
# By name: the module that has `main`, and the line for --help.
COMMANDS = {
    name: (f"{__name__}.{name.replace('-', '_')}", summary)
    for name, summary in _OWN_COMMANDS.items()
} | {
    name: (f"{features.__name__}.{module}", summary)
    for name, (module, summary) in features.COMMANDS.items()
}
# These build their models on the CPU, also on a GPU node. Transformer Engine must not load there.
_ON_THE_CPU = ("import-hf", "export-hf", "plan", "rehearse")
# Importing Megatron takes seconds. These do it themselves, if and when they need it.
_QUICK = ("plot", "inspect", "train-tokenizer", "import-hf", "ui")


def main(argv: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="megatron-ext",
        description=megatron_ext.__doc__,
        epilog="megatron-ext COMMAND --help lists a command's flags.",
    )
    parser.add_argument("--version", action="version", version=megatron_ext.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(words[:1] or ["--help"]).command
    raise_open_file_limit()
    with _ending_in_one_line(), ExitStack() as stack:
        if command in ("check", "plan", "rehearse"):
            from megatron_ext.preflight.script.expansion import expanded

            words[1:] = stack.enter_context(expanded(words[1:]))
        settings = split_words(words)
        plugins = [each.values[0] for each in settings if each.flag == "--plugin" and each.values]
        if plugins or command not in _QUICK:  # A plugin may import Megatron, and we must be first.
            load_megatron_for([*words, "--device=cpu"] if command in _ON_THE_CPU else words)
        for plugin in plugins:  # Before any parser is built: they can add flags.
            load_plugin(plugin)
        importlib.import_module(COMMANDS[command][0]).main(words[1:])


@contextmanager
def _ending_in_one_line() -> Iterator[None]:
    """Whatever ends a command, only a fault of our own has a traceback."""
    try:
        with reporting_mistakes(), explaining_failures():
            yield
            sys.stdout.flush()  # At exit, a failure could not be reported.
    except BrokenPipeError:  # Its reader, such as `head`, has seen enough.
        raise SystemExit(128 + signal.SIGPIPE) from None
    except KeyboardInterrupt as interrupt:
        if launcher_rank() == 0:
            if sys.stderr.isatty():  # Its line has the ^C, or a progress bar.
                print(file=sys.stderr)
            print("interrupted.", *getattr(interrupt, "__notes__", []), file=sys.stderr, flush=True)
        raise SystemExit(128 + signal.SIGINT) from None
    finally:
        _drop_unwritable_output()


def _drop_unwritable_output() -> None:
    """Python would try it again at exit, and complain."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
