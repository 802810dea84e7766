"""Retro (arXiv 2112.04426): a GPT that attends to text retrieved for each of its chunks."""
