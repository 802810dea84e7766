"""How new tokens are computed and chosen."""
