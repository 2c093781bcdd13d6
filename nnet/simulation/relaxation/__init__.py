"""Relaxing many structures at once with L-BFGS."""
