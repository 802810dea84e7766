"""Every patch to Megatron or torch, and the CPU device layer."""
