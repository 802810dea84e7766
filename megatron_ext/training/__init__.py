"""Turns a command into a call of Megatron's `pretrain()`."""
