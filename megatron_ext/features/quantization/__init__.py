"""Quantization: `megatron-ext quantize`, running its result, and training for it with clamps.

docs/quantization.md is the manual. The format itself is in `convert/compressed`.
"""
