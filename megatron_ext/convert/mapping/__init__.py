"""What a family is declared with: rules for its config, and its tensors' names and packing."""
