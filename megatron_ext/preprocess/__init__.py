"""From raw text to tokenizers and tokenized corpora."""
