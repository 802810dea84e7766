"""What `scripts/gpu_check.sh` runs. Each stage is a module that yields the rows of one table."""
