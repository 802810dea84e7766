"""What a run does about its checkpoint's tokenizer: finding it, and growing with it."""
