"""The check of a user's data before training."""
