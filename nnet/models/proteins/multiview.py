"""Pre-training by contrast: two crops of one protein should look more alike than those of two (Zhang et al. 2023)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnet.errors import UserError
from nnet.geometry.residue_graph import Protein, ProteinGraph
from nnet.models.proteins.base import ProteinModel, window
from nnet.networks.precision import full_precision
from nnet.networks.proteins.gearnet.layers import MLP
from nnet.networks.proteins.gearnet.network import ProteinNetwork
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Collate, SumAndCount

STRETCH = 50  # residues
RADIUS = 15.0  # Å
MIN_IN_BALL = 15  # residues
EDGES_REMOVED = 0.15


def stretch(protein: Protein) -> np.ndarray:
    inside = np.zeros(len(protein.types), dtype=bool)
    inside[window(len(inside), STRETCH)] = True
    return inside


def ball(protein: Protein) -> np.ndarray:
    centre = protein.positions[int(torch.randint(len(protein.types), ()))]
    distances = np.linalg.norm(protein.positions - centre, axis=1)
    return distances < max(RADIUS, 1.5 * np.sort(distances)[:MIN_IN_BALL][-1])


def with_fewer_edges(protein: Protein) -> Protein:
    edges = len(protein.edges.source)
    return protein.without_edges(torch.randint(edges, (max(int(EDGES_REMOVED * edges), 1),)).numpy())


class Views(NamedTuple):
    first: ProteinGraph
    second: ProteinGraph


class MultiviewContrast(ProteinModel):
    """Contrastive pre-training of a protein encoder, with no labels (Zhang et al. 2023).

    Two random crops of one protein should have closer embeddings than crops of two. The negatives are the other
    proteins of the batch on the same process.

    Args:
        network: The encoder, such as `nnet.networks.GearNet()`.
        temperature: The cosine similarities are divided by this in the InfoNCE loss.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "multiview_contrast"
    baseline = "a guess among the proteins of a batch"

    def __init__(self, network: ProteinNetwork, *, temperature: float = 0.07, **training: Any) -> None:
        super().__init__(network, **training)
        if not temperature > 0:
            raise UserError(f"temperature is {temperature}. Give a positive number.")
        self.head = MLP([network.width] * 3)
        self._spec_settings = {"temperature": float(temperature)}

    def collate(self, samples: list[Protein], collate_fn: Collate | None) -> Views:
        def view() -> ProteinGraph:
            by_sequence, noisy = torch.randint(2, (2,)).tolist()
            crops = [each.crop((stretch if by_sequence else ball)(each)) for each in samples]
            return self._join(list(map(with_fewer_edges, crops)) if noisy else crops)

        return Views(view(), view())

    def forward(self, views: Views) -> Tensor:
        """Return the logits, [first views, second views]."""
        first, second = (self.head(self.network(graph).proteins).to(next(self.parameters()).dtype) for graph in views)
        with full_precision(first):
            return functional.normalize(first) @ functional.normalize(second).T / self._spec_settings["temperature"]

    def losses(self, batch: Views) -> dict[str, Tensor]:
        return {"contrast": -self(batch).log_softmax(dim=1).trace()}

    def metrics(self, batch: Views) -> dict[str, SumAndCount]:
        logits = self(batch)
        count = batch.first.proteins
        loss = -logits.log_softmax(dim=1).trace()
        right = logits.argmax(dim=1).cpu() == torch.arange(count)
        return {
            "accuracy": (right.sum(), count),
            "cross_entropy": (loss, count),
            BASELINE + "accuracy": (1, count),
            BASELINE + "cross_entropy": (count * np.log(count), count),
            "loss_contrast": (loss, count),
        }
