"""Trying a checkpoint: `megatron-ext serve` and `megatron-ext chat`. See docs/serving.md."""
