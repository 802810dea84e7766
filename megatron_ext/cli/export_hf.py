"""Turn a Megatron checkpoint into a Hugging Face model: safetensors, config and tokenizer."""

from pathlib import Path

from megatron_ext.compat.quiet import quiet_megatron
from megatron_ext.convert.exporting import export_model
from megatron_ext.convert.options import ExportOptions, read_conversion_command
from megatron_ext.convert.verification import verify
from megatron_ext.errors import UsageError


def main(argv: list[str]) -> None:
    args = read_conversion_command(
        "export-hf",
        __doc__,
        argv,
        ExportOptions,
        source=("DIR", "the checkpoint, as given to --save"),
        target=("OUT", "the folder to write"),
    )
    source, target, options = Path(args.source), Path(args.target), ExportOptions.from_args(args)
    if options.adapter and args.verify:
        raise UsageError("--verify needs a whole model. Leave --adapter out to check the merge.")
    with quiet_megatron():
        architecture = export_model(source, target, options)
    print(f"wrote a {architecture} to {target}.")
    if args.verify:
        chosen = {"--ckpt-step": options.ckpt_step, "--tokenizer-model": options.tokenizer_model}
        chosen["--base-checkpoint"] = options.base_checkpoint
        flags = [f"{flag}={value}" for flag, value in chosen.items() if value]
        verify(source, target, args.tolerance, *flags, *["--use-ema"] * options.use_ema)
