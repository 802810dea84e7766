"""Attention, norms, the loss and overlapped linears, and the choice among kernels."""
