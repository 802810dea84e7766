"""Turn a Hugging Face model into a Megatron checkpoint, with its tokenizer and architecture."""

import shlex
from pathlib import Path

from megatron_ext.arguments.start_up import load_megatron_for
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.convert.options import ImportOptions, conversion_parser, read_conversion_command


def main(argv: list[str]) -> None:
    parser = conversion_parser(
        "import-hf",
        __doc__,
        ImportOptions,
        source=("MODEL", "a name on the hub, or a folder"),
        target=("DIR", "the checkpoint to write"),
    )
    args = read_conversion_command(parser, argv).args
    load_megatron_for(["--device=cpu"])  # Only now: help and mistakes need not wait for it.
    from megatron_ext.convert.hf_config import load_config
    from megatron_ext.convert.importing import import_model
    from megatron_ext.convert.released.formats import quantization_method
    from megatron_ext.convert.verification import verify

    with quiet_megatron():
        source = import_model(args.source, Path(args.target), ImportOptions.from_args(args))
    use, flags = "Run", ["--load", args.target]
    if quantization_method(load_config(source)) != "compressed-tensors":  # Not all can be trained.
        use, flags = "Train", [*flags, "--use-checkpoint-args", "--finetune"]
    print(f"imported {args.source}. {use} it with: {shlex.join(flags)}")
    if args.verify:
        verify(Path(args.target), source, args.tolerance)
