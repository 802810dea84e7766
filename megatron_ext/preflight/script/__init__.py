"""`--script`: the flags, environment and world size of the training call in a bash script."""
