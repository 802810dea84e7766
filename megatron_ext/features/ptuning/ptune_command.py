"""Make a GPT a text classifier, by training virtual prompt tokens. It takes a run's flags too."""

from megatron_ext.arguments.parsing import read_command
from megatron_ext.arguments.sub_commands import as_sub_command
from megatron_ext.training.run import train_with_restarts


def main(argv: list[str]) -> None:
    provider = as_sub_command("ptune", __doc__)
    train_with_restarts(lambda: read_command([*argv, "--task", "ptune"], provider))
