"""Geometry without weights: neighbour lists, graphs, spherical harmonics, rotations and cameras."""
