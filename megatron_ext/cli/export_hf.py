"""Turn a Megatron checkpoint into a Hugging Face model: safetensors, config and tokenizer."""

from pathlib import Path

from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import feature_dests
from megatron_ext.convert.exporting import export_command
from megatron_ext.convert.verification import verify


def main(argv: list[str]) -> None:
    command = export_command(argv, __doc__)
    args = command.args
    if args.verify:  # It must load the same weights as were exported.
        dests = ["ckpt_step", "tokenizer_model", "base_checkpoint", *feature_dests(Use.INFERENCE)]
        verify(Path(args.source), Path(args.target), args.tolerance, *command.words_for(dests))
