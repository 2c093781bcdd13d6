"""Pre-training by predicting what was hidden: residue types, distances, angles or dihedrals."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from nnet.errors import one_of
from nnet.geometry.residue_graph import ProteinGraph
from nnet.models.proteins.base import ProteinModel, as_sample, window
from nnet.models.proteins.masking import TARGETS, Questions
from nnet.networks.proteins.gearnet.layers import MLP
from nnet.networks.proteins.gearnet.network import ProteinNetwork
from nnet.training.data.sources import open_source
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Collate, Dataset, SumAndCount

WINDOW = 100  # residues
MAX_SURVEYED = 500  # proteins, for the trivial prediction


class QuestionBatch(NamedTuple):
    graph: ProteinGraph
    residues: Tensor
    answers: Tensor


class SelfPrediction(ProteinModel):
    """Masked pre-training of a protein encoder, with no labels (Zhang et al. 2023).

    Part of a random window of 100 residues is hidden, and an MLP predicts it from the residues' embeddings.

    Args:
        network: The encoder, such as `nnet.networks.GearNet()`.
        target: What is hidden and predicted: "residue_type", "distance", "angle" or "dihedral".
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "self_prediction"
    trivial: Tensor  # the mean distance, or each class's log frequency

    def __init__(self, network: ProteinNetwork, target: str, **training: Any) -> None:
        super().__init__(network, **training)
        one_of("target", target, TARGETS)
        self.target = target
        self._task = TARGETS[target]
        self._spec_arguments = {"target": target}
        self.head = MLP([self._task.residues * network.width, network.width, self._task.classes])
        self.register_buffer("trivial", torch.zeros(self._task.classes))
        self._is_number = self._task.classes == 1
        self.units = {"mae": "Å", "mse": "Å²"} if self._is_number else {}
        self.baseline = f"the training set's {'mean distance' if self._is_number else 'frequency of each answer'}"

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        source = open_source(dataset, "the dataset", needs_size=False)
        drawn = (self.preprocess(source.read(index)) for index in source.subset(MAX_SURVEYED).tolist())
        answers = np.concatenate([each.answers for each in drawn])
        if self._is_number:
            self.trivial.fill_(answers.mean())
        else:
            self.trivial.copy_(torch.from_numpy(np.bincount(answers, minlength=self._task.classes) + 1).log())

    def preprocess(self, sample: Any) -> Questions:
        sample = as_sample(sample)
        return self._task.ask(self._graph_of(sample, window(len(sample.pos), WINDOW)))

    def collate(self, samples: list[Questions], collate_fn: Collate | None) -> QuestionBatch:
        proteins, residues, answers = zip(*samples, strict=True)
        firsts = np.cumsum([0, *(len(each.types) for each in proteins)])
        joined = np.concatenate([own + first for own, first in zip(residues, firsts, strict=False)])
        return QuestionBatch(self._join(proteins), torch.from_numpy(joined), torch.from_numpy(np.concatenate(answers)))

    def forward(self, batch: QuestionBatch) -> Tensor:
        features = self.network(batch.graph).residues
        (first, last) = self.head.layers
        assert isinstance(first, nn.Linear)
        if self._task.residues == 1:
            return self.head(features.index_select(0, batch.residues[:, 0])).to(features.dtype)
        # There are more questions than residues, so the first layer is applied before gathering.
        parts = zip(first.weight.chunk(self._task.residues, dim=1), batch.residues.T, strict=True)
        hidden = sum(((features @ weight.T).index_select(0, residues) for weight, residues in parts), first.bias)
        return last(hidden.relu()).to(features.dtype)

    def counts(self, batch: QuestionBatch) -> dict[str, float]:
        return {self.target: len(batch.answers)}

    def _loss(self, outputs: Tensor, answers: Tensor) -> Tensor:
        if self._is_number:
            return (outputs[:, 0] - answers).square().sum()
        return functional.cross_entropy(outputs, answers, reduction="sum")

    def losses(self, batch: QuestionBatch) -> dict[str, Tensor]:
        return {self.target: self._loss(self(batch), batch.answers)}

    def metrics(self, batch: QuestionBatch) -> dict[str, SumAndCount]:
        predicted = self(batch)
        answers = batch.answers
        sums = {f"loss_{self.target}": self._loss(predicted, answers)}
        for prefix, outputs in {"": predicted, BASELINE: self.trivial.expand_as(predicted)}.items():
            loss = self._loss(outputs, answers)
            if self._is_number:
                sums |= {f"{prefix}mae": (outputs[:, 0] - answers).abs().sum(), f"{prefix}mse": loss}
            else:
                sums |= {f"{prefix}accuracy": (outputs.argmax(dim=1) == answers).sum(), f"{prefix}cross_entropy": loss}
        return {name: (total, len(answers)) for name, total in sums.items()}
