"""Each model family's config and names, in both directions."""
