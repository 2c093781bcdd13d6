"""A trained potential made fast: what the calculator, LAMMPS and TorchSim all call."""
