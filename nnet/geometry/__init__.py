"""Neighbour lists, graphs of atoms, and rotations."""
