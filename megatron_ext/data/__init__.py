"""Tokenizers, preprocessing and datasets."""
