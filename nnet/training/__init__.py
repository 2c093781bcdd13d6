"""The training loop and its parts. Nothing here knows what a sample is."""
