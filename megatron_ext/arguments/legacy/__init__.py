"""Flags and defaults of earlier Megatron releases."""
