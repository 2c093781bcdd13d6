"""A class for each residue, such as its secondary structure or whether it binds a ligand."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nnet.datasets.proteins.residue_labels import UNKNOWN
from nnet.datasets.proteins.sets import Proteins
from nnet.errors import UserError
from nnet.geometry.residue_graph import ProteinGraph
from nnet.models.proteins.base import per_protein
from nnet.models.proteins.metrics import aupr, auroc, confusion, mcc
from nnet.models.proteins.supervised import BatchWithGaps, SupervisedProteinModel, labels_to_learn
from nnet.networks.proteins.gearnet.network import Embeddings, ProteinNetwork
from nnet.training.data.sources import describe
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Dataset, Rows, SumAndCount

log = logging.getLogger(__name__)

NEGATIVE = ("0", "-", ".", "_", "n", "no", "none", "false")  # of two labels, the one that is not looked for


class ResidueClassifier(SupervisedProteinModel):
    """Gives each residue one of several classes, with an MLP on its embedding.

    The metrics are `accuracy`, `mcc` and `auroc`. With two classes there is also `aupr`, which is then the main metric,
    since a site is a small part of a protein. Otherwise that is `accuracy`. `predict` adds `residue_labels`,
    `residue_probabilities` in the order of `model.labels`, and `residue_scores`. A score is the probability of the
    positive class of two, or else of the chosen one.

    Args:
        network: The encoder, such as `nnet.networks.GearNet()`.
        labels: The `nnet.datasets.Proteins` to learn, with `kind="residues"`, or the classes' names.
        head_widths: The widths of the MLP's hidden layers. The default is two layers as wide as the embedding.
        head_norm: Use batch norm in the MLP.
        embedding_norm: Use batch norm on the embedding, before the MLP.
        dropout: The dropout rate in the MLP.
        lr_ratio: The encoder's learning rate over the head's. 0 freezes the encoder.
        noise: In training, the standard deviation of a random move of each residue, in Å.
        masking: In training, the largest share of residues whose type is hidden.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "residue_classifier"
    higher_is_better = True
    baseline = "the most frequent label of the training set"
    frequencies: Tensor

    def __init__(
        self,
        network: ProteinNetwork,
        labels: Proteins | Sequence[str],
        *,
        head_widths: Sequence[int] | None = None,
        head_norm: bool = False,
        embedding_norm: bool = False,
        dropout: float = 0.0,
        lr_ratio: float = 1.0,
        noise: float = 0.0,
        masking: float = 0.0,
        **training: Any,
    ) -> None:
        super().__init__(network, **training)
        self.labels = labels_to_learn(labels, "residues", "ResidueClassifier")
        self._places = {label: place for place, label in enumerate(self.labels)} | {None: -1, UNKNOWN: -1}
        self.main_metric = "aupr" if len(self.labels) == 2 else "accuracy"
        self._spec_arguments = {"labels": self.labels}
        shares = {"dropout": dropout, "masking": masking}
        amounts = {"noise": noise, "lr_ratio": lr_ratio}
        self._add_head(network.width, head_widths, head_norm, embedding_norm, shares, amounts)
        self.register_buffer("frequencies", torch.zeros(len(self.labels)))
        self.units = {"mcc": ""}  # so that a validation's line shows it

    @property
    def _positive(self) -> int | None:
        """The place of the class that is looked for, of two: the one whose name is not negative, or else the rarer."""
        if len(self.labels) != 2:
            return None
        frequencies = self.frequencies.tolist()
        return min((0, 1), key=lambda place: (self.labels[place].lower() in NEGATIVE, frequencies[place]))

    def _head_inputs(self, embeddings: Embeddings, graph: ProteinGraph) -> Tensor:
        return embeddings.residues

    def _truth_of(self, sample: Any) -> np.ndarray:
        origin = getattr(sample, "origin", "a protein")
        if not hasattr(sample, "residue_labels"):
            raise UserError(f"{origin} has no `residue_labels`. Give a string or a list, with one for each residue.")
        labels = [None if label is None else str(label) for label in sample.residue_labels]
        if hasattr(sample, "pos") and len(labels) != len(sample.pos):
            raise UserError(f"{origin} has {len(sample.pos)} residues and {len(labels)} labels. Give one for each.")
        if unknown := [label for label in labels if label not in self._places]:
            raise UserError(
                f"{origin} has the label '{unknown[0]}', and the model's are {', '.join(self.labels)}. "
                "Correct the label, or train a new model."
            )
        rows = np.vstack([np.eye(len(self.labels)), np.full(len(self.labels), np.nan)])
        return rows[[self._places[label] for label in labels]]

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        counts = np.sum([np.nansum(self._truth_of(each), axis=0) for each in self._labelled_samples(dataset)], axis=0)
        if np.count_nonzero(counts) < 2:
            raise UserError(f"every labelled residue of {describe(dataset)} has one label. Give two classes or more.")
        self.frequencies.copy_(torch.from_numpy(counts / counts.sum()))
        shares = ", ".join(f"'{x}' {share:.1%}" for x, share in zip(self.labels, counts / counts.sum(), strict=True))
        positive = "" if self._positive is None else f" The positive class is '{self.labels[self._positive]}'."
        log.info("%s labelled residues: %s.%s", f"{int(counts.sum()):,}", shares, positive)

    def counts(self, batch: BatchWithGaps) -> dict[str, float]:
        return {"labels": int(batch.truth.sum())}

    def losses(self, batch: BatchWithGaps) -> dict[str, Tensor]:
        return {"labels": -(self(batch.graph).log_softmax(dim=1) * batch.truth.bool()).sum()}

    def metrics(self, batch: BatchWithGaps) -> dict[str, SumAndCount | Rows]:
        scores = self(batch.graph).log_softmax(dim=1)  # probabilities would round to ties
        truth = batch.truth.bool()
        return {"scores": [(scores, truth)], "loss_labels": (-(scores * truth).sum(), truth.sum())}

    def metrics_of_rows(self, rows: Mapping[str, Rows]) -> dict[str, float]:
        predicted, truth = map(np.concatenate, zip(*rows["scores"], strict=True))
        labelled = truth.any(axis=1)
        predicted, truth = predicted[labelled], truth[labelled]
        trivial = np.tile(self.frequencies.numpy(force=True), (len(truth), 1))
        metrics: dict[str, float] = {}
        for prefix, scores in {"": predicted, BASELINE: trivial}.items():
            counts = confusion(scores.argmax(axis=1), truth.argmax(axis=1), len(self.labels))
            areas = [area for own in zip(scores.T, truth.T, strict=True) if (area := auroc(*own)) is not None]
            values = {"accuracy": counts.trace() / max(counts.sum(), 1), "mcc": mcc(counts)}
            values |= {"auroc": float(np.mean(areas))} if areas else {}
            if (place := self._positive) is not None:
                values["aupr"] = aupr(scores[:, place], truth[:, place])
            metrics |= {prefix + name: float(x) if np.isfinite(scores).all() else np.nan for name, x in values.items()}
        return metrics

    def _scores(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities.max(axis=1) if self._positive is None else probabilities[:, self._positive]

    def _outputs(self, embeddings: Embeddings, graph: ProteinGraph) -> dict[str, Sequence[Any]]:
        probabilities = per_protein(self._head_outputs(embeddings, graph).softmax(dim=1), graph)
        return {
            "residue_labels": [[self.labels[place] for place in each.argmax(axis=1)] for each in probabilities],
            "residue_probabilities": probabilities,
            "residue_scores": list(map(self._scores, probabilities)),
        }
