"""Make a GPT a text classifier, by training virtual prompt tokens. It takes a run's flags too."""

from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.sub_commands import as_sub_command
from megatron_ext.training.run import train


def main(argv: list[str]) -> None:
    train(read_command([*argv, "--task", "ptune"], as_sub_command("ptune", __doc__)))
