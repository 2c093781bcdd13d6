"""CP2K, which spreads a calculation over its input, its main output and the files of a trajectory."""
