"""A trained potential inside LAMMPS, as a pair style of its ML-IAP package."""
