"""What the tasks with labels share: a head on the encoder, augmentation, and the encoder's own learning rate."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from nnet.datasets.proteins.protein_set import ProteinSet
from nnet.datasets.proteins.sets import Proteins
from nnet.errors import UserError
from nnet.geometry.residue_graph import MASKED, Protein, ProteinGraph
from nnet.models.proteins.base import ProteinModel, as_sample, window
from nnet.networks.proteins.gearnet.layers import MLP, BatchNorm
from nnet.networks.proteins.gearnet.network import Embeddings
from nnet.options import earlier_run
from nnet.training.data.sources import open_source
from nnet.training.protocol import Collate, Dataset

log = logging.getLogger(__name__)

# The weight of the prediction without ESM, over its share of training. It was chosen on folds and on enzyme classes.
STRUCTURE_WEIGHT = 0.6
MAX_COUNTED = 100_000  # samples of a user's own dataset, for the statistics of its labels


class LabelledBatch(NamedTuple):
    graph: ProteinGraph
    truth: Tensor  # [proteins or residues, labels]


class BatchWithGaps(NamedTuple):
    graph: ProteinGraph
    truth: Tensor  # 0 at a gap
    known: Tensor  # the same shape: where there is no gap


class SupervisedProteinModel(ProteinModel):
    labels: list[str]

    def _add_head(
        self,
        inputs: int,
        head_widths: Sequence[int] | None,
        head_norm: bool,
        embedding_norm: bool,
        shares: Mapping[str, float],
        amounts: Mapping[str, float],
    ) -> None:
        """`shares` and `amounts` are the settings. They have dropout, masking and cropping; noise and lr_ratio."""
        widths = [self.network.width] * 2 if head_widths is None else list(map(int, head_widths))
        self._spec_arguments |= {
            "head_widths": widths,
            "head_norm": bool(head_norm),
            "embedding_norm": bool(embedding_norm),
        }
        self._spec_settings = {name: float(value) for name, value in {**shares, **amounts}.items()}
        for name, value in self._spec_settings.items():
            if not 0 <= value <= (1 if name in shares else np.inf):
                raise UserError(f"{name} is {value}. Give a number {'from 0 to 1' if name in shares else 'from 0 up'}.")
        self.norm = BatchNorm(inputs) if embedding_norm else nn.Identity()
        # Without data there are no labels. Such a model only stands until the data's absence is reported.
        self.head = MLP([inputs, *widths, max(len(self.labels), 1)], head_norm, shares["dropout"])
        if (ratio := float(amounts["lr_ratio"])) != 1:
            self.lr_ratios = {"network": ratio} | {part: ratio * own for part, own in self.lr_ratios.items()}
        self.network.requires_grad_(bool(ratio))
        self.train()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        # A frozen encoder's batch norm keeps its statistics too.
        self.network.train(mode and self._spec_settings["lr_ratio"] > 0)
        return self

    def forward(self, graph: ProteinGraph) -> Tensor:
        """Return the head's outputs: logits, or values in deviations from the training set's means.

        Args:
            graph: A batch of proteins.
        """
        return self._head_outputs(self.network(graph), graph)

    def _head_outputs(self, embeddings: Embeddings, graph: ProteinGraph) -> Tensor:
        """A network that trains both with and without sequences is two models, whose mean is better than either."""
        outputs = self._logits(self._head_inputs(embeddings, graph))
        if self.training or not (share := STRUCTURE_WEIGHT * self.network.esm_dropout):
            return outputs
        from_structure = self.network(replace(graph, chains=()))
        return outputs.lerp(self._logits(self._head_inputs(from_structure, graph)), share)

    def _head_inputs(self, embeddings: Embeddings, graph: ProteinGraph) -> Tensor:
        return embeddings.proteins

    def _logits(self, inputs: Tensor) -> Tensor:
        return self.head(self.norm(inputs)).to(inputs.dtype)

    def _truth_of(self, sample: Any) -> np.ndarray:
        """Return a sample's labels as numbers, [1 or residues, labels], with NaN for a gap."""
        raise NotImplementedError

    def _known_truth(self, sample: Any) -> np.ndarray | None:
        """Return the truth of a sample to predict. It need not have labels, nor ones that the model knows."""
        try:
            return self._truth_of(sample)
        except UserError as error:
            if any(getattr(sample, name, None) for name in ("labels", "residue_labels")):
                log.warning("%s Its true label is left empty.", error)
            return None

    def _labelled_samples(self, dataset: Dataset) -> Iterator[Any]:
        """Yield a dataset's samples, perhaps without their residues."""
        if isinstance(dataset, ProteinSet):
            return map(dataset.labels_of, range(len(dataset)))
        source = open_source(dataset, "the dataset", needs_size=False)
        return map(source.read, source.subset(MAX_COUNTED).tolist())

    def _augmented(self, sample: Any) -> Protein:
        if not self.training:
            return self._graph_of(sample)
        noise, masking, cropping = (self._spec_settings.get(name, 0) for name in ("noise", "masking", "cropping"))
        kept = max(round(len(sample.pos) * (1 - cropping * float(torch.rand(())))), 1)
        moved = (sample.pos + noise * torch.randn_like(sample.pos)).numpy()
        protein = self._graph_of(sample, window(len(sample.pos), kept), moved)
        hidden = torch.rand(kept) < masking * torch.rand(())  # at one share, batch norm would never meet a whole chain
        return protein._replace(types=np.where(hidden, MASKED, protein.types))

    def check(self, dataset: Dataset) -> None:
        for sample in self._labelled_samples(dataset):
            self._truth_of(sample)

    def preprocess(self, sample: Any) -> Any:
        truth = self._truth_of(sample)
        return self._augmented(as_sample(sample)), truth

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> Any:
        proteins, truths = zip(*samples, strict=True)
        truth = torch.from_numpy(np.concatenate(truths))
        return BatchWithGaps(self._join(proteins), truth.nan_to_num(), ~truth.isnan())


def labels_to_learn(given: Proteins | Sequence[str], kind: str, task: str) -> list[str]:
    """A run keeps its labels, so that predicting needs no training files."""
    if not isinstance(given, Proteins):
        return [given] if isinstance(given, str) else list(map(str, given))
    if given._kind != kind:
        raise UserError(f"a {task} learns {kind}, and these Proteins have {given._kind}. Give them kind='{kind}'.")
    saved = earlier_run().architecture
    return saved["arguments"]["labels"] if saved and "labels" in saved["arguments"] else given.label_names()[0]
