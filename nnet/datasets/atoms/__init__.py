"""Atomic structures with their labels, from the user's files or from public data sets."""
