from megatron_ext.features.ptuning.classify_command import main

__all__ = ["main"]
