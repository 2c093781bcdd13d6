"""The built-in callbacks: validation, checkpoints, logs and plots."""
