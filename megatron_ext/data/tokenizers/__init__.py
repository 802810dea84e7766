"""One registry of tokenizers, for preprocessing and training alike."""
