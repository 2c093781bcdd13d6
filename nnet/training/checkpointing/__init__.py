"""Checkpoint files, and the run folder that holds them."""
