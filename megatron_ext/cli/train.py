"""`megatron-ext train`."""

from megatron_ext.api import pretrain


def main(argv: list[str]) -> None:
    pretrain(argv)
