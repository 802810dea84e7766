"""A Retro project's files: the chunk database, the index and the neighbours, and their build."""
