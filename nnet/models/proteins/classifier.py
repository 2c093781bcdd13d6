"""Labels of whole proteins: one of several classes, or any number of terms."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from nnet.datasets.proteins.protein_set import ProteinSet
from nnet.datasets.proteins.sets import Proteins
from nnet.errors import UserError, suggestion
from nnet.geometry.residue_graph import Protein, ProteinGraph
from nnet.models.proteins.base import as_sample
from nnet.models.proteins.metrics import aupr, auroc, confusion, f1_max, mcc, means_and_each
from nnet.models.proteins.supervised import BatchWithGaps, LabelledBatch, SupervisedProteinModel
from nnet.networks.proteins.gearnet.network import Embeddings, ProteinNetwork
from nnet.options import earlier_run
from nnet.training.data.sources import describe
from nnet.training.evaluation import BASELINE
from nnet.training.protocol import Collate, Dataset, Rows, SumAndCount

log = logging.getLogger(__name__)


class ProteinClassifier(SupervisedProteinModel):
    """Classifies whole proteins, with an MLP on the encoder's embedding.

    The main metric is `accuracy`, or `f1_max` with several labels. `predict` returns `embedding`, `residue_embeddings`,
    the `labels` that it picks, and `logits` and `probabilities` in the order of `model.labels`. With one class to a
    protein it adds `label`.

    Args:
        network: The encoder, such as `nnet.networks.GearNet()`.
        labels: The `nnet.datasets.Proteins` to learn, or the labels' names, or their number. Given `Proteins` in a
            config that continues a run, the model keeps that run's labels, so predicting needs no training files.
        multi_label: A protein may have any number of labels, each with a binary cross-entropy. `Proteins` set this.
        by_label: Score each of those labels on its own, by `auroc`, `aupr` and `mcc`, whose means are reported too. The
            mean `auroc` is then the main metric. `Proteins` with several columns set this.
        head_widths: The widths of the MLP's hidden layers. The default is two layers as wide as the embedding.
        head_norm: Use batch norm in the MLP.
        embedding_norm: Use batch norm on the embedding, before the MLP.
        dropout: The dropout rate in the MLP.
        lr_ratio: The encoder's learning rate over the head's. 0 freezes the encoder.
        label_smoothing: The share of each target that is spread over the other labels in training.
        noise: In training, the standard deviation of a random move of each residue, in Å.
        masking: In training, the largest share of residues whose type is hidden.
        cropping: In training, the largest share of the chain that is cut from its ends.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.
    """

    NAME = "protein_classifier"
    higher_is_better = True
    baseline = "the most frequent labels of the training set"
    frequencies: Tensor

    def __init__(
        self,
        network: ProteinNetwork,
        labels: Proteins | Sequence[str] | int,
        *,
        multi_label: bool = False,
        by_label: bool = False,
        head_widths: Sequence[int] | None = None,
        head_norm: bool = False,
        embedding_norm: bool = False,
        dropout: float = 0.0,
        lr_ratio: float = 1.0,
        label_smoothing: float = 0.0,
        noise: float = 0.0,
        masking: float = 0.0,
        cropping: float = 0.0,
        **training: Any,
    ) -> None:
        super().__init__(network, **training)
        if isinstance(labels, Proteins):  # a run keeps its labels, so that predicting needs no training files
            if labels._kind != "classes":
                raise UserError(f"a ProteinClassifier learns classes, and these Proteins have {labels._kind}.")
            saved = earlier_run().architecture
            own = saved["arguments"] if saved else {}
            by_label = by_label or bool(
                saved["settings"].get("by_label") if saved and "labels" in own else labels._has_columns
            )
            labels, multi_label = (own["labels"], own["multi_label"]) if "labels" in own else labels.label_names()
        self._numbered = isinstance(labels, int)
        self.multi_label = bool(multi_label)
        self.labels = list(map(str, range(labels) if isinstance(labels, int) else labels))
        self._places = {label: place for place, label in enumerate(self.labels)}
        self.by_label = bool(by_label)
        if by_label and not multi_label:
            raise UserError("by_label is for proteins with any number of labels. Give multi_label=True too.")
        self.main_metric = "auroc" if by_label else "f1_max" if multi_label else "accuracy"
        self._spec_arguments = {"labels": labels if self._numbered else self.labels, "multi_label": self.multi_label}
        shares = {"dropout": dropout, "label_smoothing": label_smoothing, "masking": masking, "cropping": cropping}
        amounts = {"noise": noise, "lr_ratio": lr_ratio}
        self._add_head(network.width, head_widths, head_norm, embedding_norm, shares, amounts)
        self._spec_settings |= {"by_label": True} if by_label else {}
        self.register_buffer("frequencies", torch.zeros(len(self.labels)))

    def _places_of(self, sample: Any) -> list[int]:
        origin = getattr(sample, "origin", "a protein")
        if hasattr(sample, "labels") and not (self._numbered and getattr(sample, "y", None) is not None):
            names = [sample.labels] if isinstance(sample.labels, str) else list(map(str, sample.labels))
        elif getattr(sample, "y", None) is not None:
            numbers = torch.as_tensor(sample.y).flatten().tolist()
            names = [self.labels[n] if 0 <= n < len(self.labels) else str(n) for n in numbers]
        else:
            raise UserError(f"{origin} has no labels. Give it `labels` by name, or their numbers as `y`.")
        if unknown := [name for name in names if name not in self._places]:
            raise UserError(
                f"{origin} has the label '{unknown[0]}', which the model lacks.{suggestion(unknown[0], self.labels)} "
                "Correct the label, or train a new model."
            )
        if len(names) != 1 and not self.multi_label:
            raise UserError(
                f"{origin} has {len(names)} labels, and the model picks one. Train it with multi_label=True."
            )
        return [self._places[name] for name in names]

    def _truth_of(self, sample: Any) -> np.ndarray:
        truth = np.zeros((1, len(self.labels)))
        truth[0, self._places_of(sample)] = 1
        truth[0, self._gaps_of(sample)] = np.nan
        return truth

    def _gaps_of(self, sample: Any) -> list[int]:
        return [self._places[name] for name in getattr(sample, "unknown_labels", ()) if name in self._places]

    def _all_places(self, dataset: Dataset) -> list[list[int]]:
        if isinstance(dataset, ProteinSet) and self._numbered and len(dataset.labels) != len(self.labels):
            raise UserError(
                f"{dataset} has {len(dataset.labels)} labels, and the model {len(self.labels)}. "
                "Give the data that it was trained on."
            )
        return list(map(self._places_of, self._labelled_samples(dataset)))

    def prepare(self, dataset: Dataset) -> None:
        super().prepare(dataset)
        places = self._all_places(dataset)
        counts = np.bincount([place for each in places for place in each], minlength=len(self.labels))
        if not self.multi_label and np.count_nonzero(counts) < 2:
            raise UserError(f"every protein of {describe(dataset)} has the same label. Give two classes or more.")
        if not self.multi_label and len(places) >= 20 and (counts == 1).sum() > 0.9 * len(places):
            raise UserError(
                f"nearly every protein of {describe(dataset)} has a label of its own. Labels are classes, not "
                "measurements: predict numbers with configs/proteins/regress.py, or name another column with column=."
            )
        kind = "labels, any number to a protein" if self.multi_label else "classes, one to a protein"
        rarest = self.labels[counts.argmin()]
        log.info("%s %s. The rarest in training is '%s', with %d.", f"{len(counts):,}", kind, rarest, counts.min())
        gaps = [place for sample in self._labelled_samples(dataset) for place in self._gaps_of(sample)]
        known = len(places) - np.bincount(gaps, minlength=len(self.labels))
        self.frequencies.copy_(torch.from_numpy(counts / np.maximum(known, 1)))

    def check(self, dataset: Dataset) -> None:
        held = {place for each in self._all_places(dataset) for place in each}
        trained = self.frequencies.tolist()
        if any(trained) and (new := sorted(self.labels[place] for place in held if not trained[place])):
            log.warning("%s has %d labels that training lacks, such as '%s'.", describe(dataset), len(new), new[0])

    def preprocess(self, sample: Any) -> tuple[Protein, list[int]]:
        """A gap is listed as the complement of its place, which is negative."""
        places = self._places_of(sample) + [~place for place in self._gaps_of(sample)]
        return self._augmented(as_sample(sample)), places

    def collate(self, samples: list[tuple[Protein, list[int]]], collate_fn: Collate | None) -> Any:
        truth, gaps = torch.zeros(2, len(samples), len(self.labels), dtype=torch.bool)
        for row, (_, places) in enumerate(samples):
            truth[row, [place for place in places if place >= 0]] = True
            gaps[row, [~place for place in places if place < 0]] = True
        graph = self._join([protein for protein, _ in samples])
        return BatchWithGaps(graph, truth, ~gaps) if gaps.any() else LabelledBatch(graph, truth)

    def _loss(self, logits: Tensor, truth: Tensor, known: Tensor | None = None) -> Tensor:
        smoothing = self._spec_settings["label_smoothing"] if self.training else 0.0
        truth = truth.to(logits.dtype)
        if self.multi_label:
            targets = truth.lerp(self.frequencies, smoothing)
            weights = None if known is None else known.to(logits.dtype)
            total = functional.binary_cross_entropy_with_logits(logits, targets, weights, reduction="sum")
            return total / len(self.labels)
        return functional.cross_entropy(logits, truth, reduction="sum", label_smoothing=smoothing)

    def losses(self, batch: LabelledBatch) -> dict[str, Tensor]:
        return {"labels": self._loss(self(batch.graph), batch.truth, getattr(batch, "known", None))}

    def metrics(self, batch: LabelledBatch) -> dict[str, SumAndCount | Rows]:
        logits = self(batch.graph)
        scores = logits if self.multi_label else logits.log_softmax(dim=1)  # probabilities would round to ties
        known = getattr(batch, "known", None)
        loss = self._loss(logits, batch.truth, known)
        known = torch.ones_like(batch.truth) if known is None else known
        return {"scores": [(scores, batch.truth)], "known": [known], "loss_labels": (loss, len(logits))}

    def metrics_of_rows(self, rows: Mapping[str, Rows]) -> dict[str, float]:
        predicted, truth = map(np.concatenate, zip(*rows["scores"], strict=True))
        rankings = {"": predicted}
        if self.frequencies.any():  # the authors' files have none
            rankings[BASELINE] = np.tile(self.frequencies.numpy(force=True), (len(truth), 1))
        known = np.concatenate(rows["known"]) if "known" in rows else True
        if self.by_label:
            return self._metrics_by_label(predicted, truth, np.broadcast_to(known, truth.shape))
        metrics: dict[str, float] = {}
        for prefix, scores in rankings.items():
            scores = np.where(known, scores, scores.min() - 1)  # a gap is never predicted
            accuracy = truth[np.arange(len(truth)), scores.argmax(axis=1)].mean()
            values = {"accuracy": accuracy, "f1_max": f1_max(scores, truth), "aupr": aupr(scores, truth)}
            metrics |= {prefix + name: float(x) if np.isfinite(scores).all() else np.nan for name, x in values.items()}
        return metrics

    def _metrics_by_label(self, logits: np.ndarray, truth: np.ndarray, known: np.ndarray) -> dict[str, float]:
        """A label that is always yes or always no in this set has no scores, and is left out of the means."""
        by_label = {}
        for label, own, true, rows in zip(self.labels, logits.T, truth.T, known.T, strict=True):
            own, true = own[rows], true[rows]
            if (area := auroc(own, true)) is not None:
                scores = {"auroc": area, "aupr": aupr(own, true), "mcc": mcc(confusion(own >= 0, true, 2))}
                by_label[label] = scores if np.isfinite(own).all() else dict.fromkeys(scores, np.nan)
                by_label[label] |= {BASELINE + "auroc": 0.5, BASELINE + "aupr": true.mean(), BASELINE + "mcc": 0.0}
        if not by_label:
            log.warning("no label has both a yes and a no in this set, so its AUROC is given as 0.5.")
            return {"auroc": 0.5}
        return means_and_each(by_label)

    def chosen_labels(self, probabilities: np.ndarray) -> list[str]:
        order = np.argsort(-probabilities, kind="stable")
        return [self.labels[n] for n in (order[probabilities[order] >= 0.5] if self.multi_label else order[:1])]

    def _outputs(self, embeddings: Embeddings, graph: ProteinGraph) -> dict[str, Sequence[Any]]:
        logits = self._head_outputs(embeddings, graph)
        probabilities = list((logits.sigmoid() if self.multi_label else logits.softmax(dim=1)).numpy(force=True))
        chosen = list(map(self.chosen_labels, probabilities))
        named: dict[str, Sequence[Any]] = (
            {"labels": chosen} if self.multi_label else {"labels": chosen, "label": [x[0] for x in chosen]}
        )
        return {"logits": list(logits.numpy(force=True)), "probabilities": probabilities, **named}
