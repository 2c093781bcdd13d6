"""Protein structures with their labels: a user's folder, or an official data set."""
