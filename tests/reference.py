"""The recorded inputs and outputs of the authors' networks."""

import json

import ase
import numpy as np
import torch

import nnet
from nnet.geometry.graph import AtomGraph
from nnet.geometry.neighbours import find_neighbours


class Case:
    def __init__(self, folder):
        self.architecture = "equiformer" + {"v1": "", "v2": "_v2", "v3": "_v3"}[folder.name[:2]]
        self.checkpoint = folder / "checkpoint.pt"
        self.config = json.loads((folder / "config.json").read_text())
        self.arrays = arrays = np.load(folder / "case.npz")
        self.structures = [
            ase.Atoms(arrays["numbers"][own], arrays["positions"][own], tags=arrays["tags"][own], cell=cell, pbc=pbc)
            for number, (cell, pbc) in enumerate(zip(arrays["cell"], arrays["pbc"], strict=True))
            for own in [arrays["batch"] == number]
        ]

    def model(self, **arguments):
        return nnet.import_checkpoint(self.checkpoint, self.architecture, **self.config["arguments"] | arguments)

    def graph(self, network):
        edges = [
            find_neighbours(atoms.positions, atoms.cell.array, atoms.pbc, network.cutoff, network.max_neighbors)
            for atoms in self.structures
        ]
        return AtomGraph.join([a.numbers for a in self.structures], [a.get_tags() for a in self.structures], edges)


def assert_matches(ours, theirs, tolerance):
    ours = ours.detach().numpy() if torch.is_tensor(ours) else np.asarray(ours)
    assert ours.shape == theirs.shape
    assert np.abs(ours - theirs).max() <= tolerance * np.abs(theirs).max()
