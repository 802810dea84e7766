"""The options of import-hf and export-hf. Each field is one flag, and its docstring is its help."""

from argparse import Namespace
from dataclasses import dataclass, field

from megatron_ext.arguments.options import Options
from megatron_ext.arguments.parser import build_tool_parser
from megatron_ext.arguments.parsing import read_tool_command
from megatron_ext.errors import UsageError, print_notices
from megatron_ext.rules.values import not_positive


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

    ckpt_step: int | None = None
    """The step to export. By default, the latest."""

    tokenizer_model: str | None = None
    """Where the run's tokenizer is now, if it has moved."""

    adapter: bool = False
    """Write a LoRA checkpoint as a PEFT adapter, instead of merging it into its base."""

    base_checkpoint: str | None = None
    """Where a LoRA checkpoint's frozen model is now, if it has moved."""

    use_ema: bool = False
    """Write the average of the weights, from a run with --ema-decay."""

    max_shard_mb: float = 2000
    """The largest safetensors file, in millions of bytes. One is held in memory at a time."""


@dataclass
class VerifyOptions(Options):
    """The check of the result."""

    verify: bool = False
    """Compare logits with transformers' in fp32, and exit with 1 if they differ. This needs memory
    for the whole model."""

    tolerance: float = 1e-3
    """The largest difference in any logit that --verify accepts."""


def read_conversion_command(
    name: str, description: str | None, argv: list[str], options: type, **folders: tuple[str, str]
) -> Namespace:
    """`folders` are the positional arguments: for each dest, its name and its help."""
    parser = build_tool_parser(name, description, conversion=options, verification=VerifyOptions)
    parser.usage = f"%(prog)s {' '.join(metavar for metavar, _ in folders.values())} [FLAGS]"
    for dest, (metavar, summary) in folders.items():
        parser.add_argument(dest, metavar=metavar, help=summary)
    command = read_tool_command(parser, argv)
    numbers = (dest for dest in ("ckpt_step", "max_shard_mb", "tolerance") if command.given(dest))
    command.problems += not_positive(command, *numbers)
    if command.given("tolerance") and not command.args.verify:
        command.problems.append("--tolerance needs --verify.")
    if command.problems:
        raise UsageError(*command.problems)
    print_notices(command.notices)
    return command.args
