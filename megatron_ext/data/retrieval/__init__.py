"""Retro projects: a database of chunks, an index over it, and the neighbours of each sample."""
