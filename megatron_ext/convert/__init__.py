"""Hugging Face models into Megatron checkpoints, and back."""
