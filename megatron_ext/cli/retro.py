from megatron_ext.features.retro.store.command import main

__all__ = ["main"]
