"""`--mode prediction` with a committee: each frame's mean prediction, and its uncertainty."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nnet.inference.runner import InferenceRunner
from nnet.models.atoms.batch import Structure
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.writer import AtomWriter
from nnet.simulation.committee import combined, for_network, shared_targets


class CommitteeWriter(AtomWriter):
    def __init__(self, models: Sequence[ForceField], runner: InferenceRunner) -> None:
        super().__init__(models[0], runner)
        self.models = models
        self.targets = shared_targets(models)

    def rows(self, samples: list[Structure]) -> list[dict[str, Any]]:
        predictions = [
            model.predict_structures(for_network(samples, self.model.network, model.network), self.budget)
            for model in self.models
        ]
        rows = [combined(each, self.targets) for each in zip(*predictions, strict=True)]
        for row in rows:
            if "forces_std" in row:  # the largest deviation of an atom's force, by which active learning ranks frames
                row["max_force_std"] = np.linalg.norm(row["forces_std"], axis=1).max()
        return rows
