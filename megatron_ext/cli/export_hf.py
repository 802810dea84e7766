"""Turn a Megatron checkpoint into a Hugging Face model: safetensors, config and tokenizer."""

from pathlib import Path

from megatron_ext.arguments.options import Use
from megatron_ext.arguments.parser import add_feature_options, feature_dests
from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.options import ExportOptions, conversion_parser, read_conversion_command
from megatron_ext.convert.verification import verify
from megatron_ext.feature import registered_features


def main(argv: list[str]) -> None:
    parser = conversion_parser(
        "export-hf",
        __doc__,
        ExportOptions,
        source=("DIR", "the checkpoint, as given to --save"),
        target=("OUT", "the folder to write"),
    )
    add_feature_options(parser, Use.EXPORT)
    command = read_conversion_command(parser, argv)
    args = command.args
    features = [kind(command) for kind in registered_features()]
    with quiet_megatron():
        written = export_model(
            Path(args.source), Path(args.target), ExportOptions.from_args(args), features
        )
    print(f"wrote a {written} to {args.target}.")
    if args.verify:  # It must load the same weights as were exported.
        dests = ["ckpt_step", "tokenizer_model", "base_checkpoint", *feature_dests(Use.INFERENCE)]
        verify(Path(args.source), Path(args.target), args.tolerance, *command.words_for(dests))
