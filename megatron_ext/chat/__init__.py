"""Conversations: templates, the tokens that count towards the loss, and packing."""
