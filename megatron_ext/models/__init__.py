"""The models: Megatron's GPT, built from the chosen kernels."""
