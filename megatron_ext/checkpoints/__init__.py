"""Finding, comparing, loading and saving checkpoints."""
