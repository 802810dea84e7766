"""Flags whose meaning is expressed through other flags."""

from megatron_ext.arguments.command import Command
from megatron_ext.arguments.machine import Machine


def translate(command: Command, machine: Machine) -> None:
    _lightop(command, machine)
    _document_masks(command)


def _lightop(command: Command, machine: Machine) -> None:
    args = command.args
    if args.normalization != "LightopRMSNorm":
        return
    if args.transformer_impl == "local":
        command.notices.append("--transformer-impl local runs LightopRMSNorm as its own RMSNorm.")
    elif not machine.has("lightop"):
        command.notices.append("lightop is not installed, so LightopRMSNorm runs as RMSNorm.")


def _document_masks(command: Command) -> None:
    args = command.args
    if not args.reset_attention_mask:
        return
    if args.transformer_impl == "transformer_engine":
        if not args.dataloader_inter_document_masking:
            args.dataloader_inter_document_masking = True
            command.notices.append(
                "Transformer Engine ignores the mask of --reset-attention-mask, so "
                "--dataloader-inter-document-masking is switched on to keep documents apart."
            )
    elif args.transformer_impl == "local":
        # The fused softmax assumes a plain causal mask.
        args.masked_softmax_fusion = False
        if not args.create_attention_mask_in_dataloader:
            command.problems.append(
                "--reset-attention-mask needs the mask that "
                "--no-create-attention-mask-in-dataloader turns off. Leave one of them out."
            )
