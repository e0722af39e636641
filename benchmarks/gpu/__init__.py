"""What scripts/gpu_check runs. It needs only jax and numpy."""
