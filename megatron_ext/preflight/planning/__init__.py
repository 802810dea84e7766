"""What a job will need: parameters, FLOPs and memory, and the layouts in which it fits."""
