"""The training files of other codes that fit potentials, and of public data sets."""
