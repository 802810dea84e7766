"""The options of import-hf and export-hf. Each field is one flag, and its docstring is its help."""

from argparse import ArgumentParser
from dataclasses import dataclass, field

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.options import Options, option
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.errors import UsageError, print_notices

DTYPES = ["source", "float32", "bfloat16", "float16"]


@dataclass
class ImportOptions(Options):
    """The model to read."""

    revision: str | None = None
    """The branch, tag or commit of a model on the hub."""

    ignore_config_keys: list[str] = field(default_factory=list)
    """Keys of config.json to treat as absent, such as the notes that other trainers leave."""


@dataclass
class ExportOptions(Options):
    """The step to read, and the files to write."""

    ckpt_step: int | None = option(None, above=0)
    """The step to export. By default, the latest."""

    tokenizer_model: str | None = None
    """Where the run's tokenizer is now, if it has moved."""

    base_checkpoint: str | None = None
    """Where the frozen model under a checkpoint's adapters is now, if it has moved."""

    dtype: str | None = option(None, choices=DTYPES)
    """By default, the run's. source is that of the model that was imported."""

    max_shard_mb: float = option(2000, above=0)
    """The largest safetensors file, in millions of bytes. One is held in memory at a time."""


@dataclass
class VerifyOptions(Options):
    """The check of the result."""

    verify: bool = False
    """Compare logits with transformers' in fp32, and exit with 1 if they differ. This needs memory
    for the whole model."""

    tolerance: float = option(1e-3, above=0)
    """The largest difference in any logit that --verify accepts."""


def conversion_parser(
    name: str, description: str | None, options: type, **folders: tuple[str, str]
) -> ArgumentParser:
    """`folders` are the positional arguments: for each dest, its name and its help."""
    parser = build_tool_parser(name, description, conversion=options, verification=VerifyOptions)
    parser.usage = f"%(prog)s {' '.join(metavar for metavar, _ in folders.values())} [FLAGS]"
    for dest, (metavar, summary) in folders.items():
        parser.add_argument(dest, metavar=metavar, help=summary)
    return parser


def read_conversion_command(parser: ArgumentParser, argv: list[str]) -> Command:
    command = read_tool_command(parser, argv)
    if command.given("tolerance") and not command.args.verify:
        command.problems.append("--tolerance needs --verify.")
    if command.problems:
        raise UsageError(*command.problems)
    print_notices(command.notices)
    return command
