"""What features and sub-commands share, and a plain run does not need."""
