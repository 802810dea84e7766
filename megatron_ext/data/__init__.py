"""What a run reads: tokenizers, corpora, their blends and the datasets over them."""
