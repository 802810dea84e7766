from megatron_ext.features.ptuning.ptune_command import main

__all__ = ["main"]
