"""Measurements of whole proteins, such as a melting point or an affinity."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnet.datasets.proteins.sets import Proteins
from nnet.errors import UserError
from nnet.geometry.residue_graph import ProteinGraph
from nnet.models.proteins.metrics import means_and_each, spearman
from nnet.models.proteins.supervised import BatchWithGaps, SupervisedProteinModel, labels_to_learn
from nnet.networks.proteins.gearnet.network import Embeddings, ProteinNetwork
from nnet.training.data.sources import describe
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Dataset, Rows, SumAndCount

log = logging.getLogger(__name__)

TYPICAL_LENGTH = 200  # residues


class ProteinRegressor(SupervisedProteinModel):
    """Predicts one or several numbers for a whole protein, with an MLP on its embedding and the log of its length.

    Each target is scaled by its mean and deviation in the training set, and has a Huber loss. A protein may lack some
    targets. The metrics are `mae`, `rmse` and `spearman`, in the targets' own units. With several targets they are
    means, and each target has its own too, as in `mae_tm`. `predict` adds `values`, in the order of `model.labels`.

    Args:
        network: The encoder, such as `nnet.networks.GearNet()`.
        labels: The `nnet.datasets.Proteins` to learn, with `kind="numbers"`, or the targets' names.
        head_widths: The widths of the MLP's hidden layers. The default is two layers as wide as the embedding.
        head_norm: Use batch norm in the MLP.
        embedding_norm: Use batch norm on the embedding, before the MLP.
        dropout: The dropout rate in the MLP.
        lr_ratio: The encoder's learning rate over the head's. 0 freezes the encoder.
        noise: In training, the standard deviation of a random move of each residue, in Å.
        masking: In training, the largest share of residues whose type is hidden.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "protein_regressor"
    baseline = "the training set's mean"
    means: Tensor
    deviations: Tensor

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
        self.labels = labels_to_learn(labels, "numbers", "ProteinRegressor")
        self._spec_arguments = {"labels": self.labels}
        shares = {"dropout": dropout, "masking": masking}
        amounts = {"noise": noise, "lr_ratio": lr_ratio}
        self._add_head(network.width + 1, head_widths, head_norm, embedding_norm, shares, amounts)
        self.register_buffer("means", torch.zeros(len(self.labels), dtype=torch.float64))
        self.register_buffer("deviations", torch.zeros(len(self.labels), dtype=torch.float64))
        self.units = {"mae": "", "spearman": ""}  # so that a validation's line shows them

    def _head_inputs(self, embeddings: Embeddings, graph: ProteinGraph) -> Tensor:
        """A mean over residues has lost their number, on which most measurements depend."""
        ones = torch.ones_like(embeddings.residues[:, :1])
        lengths = ones.new_zeros(graph.proteins, 1).index_add(0, graph.protein, ones)
        return torch.cat([embeddings.proteins, (lengths / TYPICAL_LENGTH).log()], dim=1)

    def _unscaled(self, scaled: Tensor) -> Tensor:
        return scaled.double() * self.deviations + self.means

    def _truth_of(self, sample: Any) -> np.ndarray:
        origin = getattr(sample, "origin", "a protein")
        if getattr(sample, "y", None) is None:
            raise UserError(f"{origin} has no targets. Give it their values as `y`, with NaN for a gap.")
        values = torch.as_tensor(sample.y, dtype=torch.float64).numpy().reshape(1, -1)
        names = list(getattr(sample, "targets", self.labels))
        if values.size != len(self.labels) or [x.lower() for x in names] != [x.lower() for x in self.labels]:
            found = ", ".join(names) if values.size == len(names) else f"{values.size} values"
            raise UserError(f"{origin} has {found}, and the model predicts {', '.join(self.labels)}. Give those.")
        return values

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        values = np.concatenate([self._truth_of(each) for each in self._labelled_samples(dataset)])
        for name, column in zip(self.labels, values.T, strict=True):
            known = column[~np.isnan(column)]
            if len(np.unique(known)) < 2:
                raise UserError(f"{describe(dataset)} has fewer than two different values of '{name}'. Give more.")
            log.info("%s: %s values, from %.4g to %.4g.", name, f"{len(known):,}", known.min(), known.max())
            if known.min() > 0 and known.max() > 1000 * np.median(known):
                log.warning("'%s' spans several powers of ten, so its largest values rule. Give its logarithm.", name)
        if not self.deviations.any():  # loaded weights only make sense with their own scales
            self.means.copy_(torch.from_numpy(np.nanmean(values, axis=0)))
            self.deviations.copy_(torch.from_numpy(np.nanstd(values, axis=0)))

    def counts(self, batch: BatchWithGaps) -> dict[str, float]:
        return {"values": int(batch.known.sum())}

    def _loss(self, scaled: Tensor, batch: BatchWithGaps) -> Tensor:
        truth = ((batch.truth - self.means) / self.deviations).to(scaled.dtype)
        return (functional.huber_loss(scaled, truth, reduction="none") * batch.known).sum()

    def losses(self, batch: BatchWithGaps) -> dict[str, Tensor]:
        return {"values": self._loss(self(batch.graph), batch)}

    def metrics(self, batch: BatchWithGaps) -> dict[str, SumAndCount | Rows]:
        scaled = self(batch.graph)
        rows = [(self._unscaled(scaled), batch.truth, batch.known)]
        return {"values": rows, "loss_values": (self._loss(scaled, batch), batch.known.sum())}

    def metrics_of_rows(self, rows: Mapping[str, Rows]) -> dict[str, float]:
        predicted, truth, known = map(np.concatenate, zip(*rows["values"], strict=True))
        by_target = {}
        for place, (name, mean) in enumerate(zip(self.labels, self.means.tolist(), strict=True)):
            if known[:, place].any():
                own, true = predicted[known[:, place], place], truth[known[:, place], place]
                trivial = {BASELINE + key: value for key, value in errors_of(mean, true).items()}
                by_target[name] = errors_of(own, true) | {"spearman": spearman(own, true)} | trivial
        return means_and_each(by_target) if len(self.labels) > 1 else next(iter(by_target.values()), {})

    def _outputs(self, embeddings: Embeddings, graph: ProteinGraph) -> dict[str, Sequence[Any]]:
        return {"values": list(self._unscaled(self._head_outputs(embeddings, graph)).numpy(force=True))}


def errors_of(predicted: np.ndarray | float, truth: np.ndarray) -> dict[str, float]:
    errors = predicted - truth
    return {"mae": float(np.abs(errors).mean()), "rmse": float(np.sqrt(np.square(errors).mean()))}
