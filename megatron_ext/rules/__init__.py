"""What upstream's flags may be, and how they are fitted to a machine."""
