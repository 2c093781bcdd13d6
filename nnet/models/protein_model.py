"""What the tasks on proteins share: an encoder with its graphs, and embeddings as predictions."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nnet.blueprint import Blueprint, blueprint_of_own_class
from nnet.datasets.protein_files import read_protein
from nnet.errors import UserError
from nnet.geometry.residue_graph import ProteinGraph, ResidueEdges, residue_edges
from nnet.models.model import Model
from nnet.networks.gearnet.importer import import_gearnet
from nnet.networks.gearnet.layers import MLP
from nnet.networks.gearnet.network import Embeddings, ProteinNetwork
from nnet.training.batches import to_device
from nnet.training.sources import DEFAULT_BATCH_SIZE
from nnet.training.task import Collate, device_of


class Protein(NamedTuple):
    sample: Any
    edges: ResidueEdges


class ProteinModel(Model):
    """An encoder, and if `head_widths` are given an MLP on each protein's embedding, whose last width is the labels."""

    samples_interact = True  # through batch norm
    cost_unit = "edges"

    def __init__(
        self,
        network: ProteinNetwork,
        *,
        head_widths: Sequence[int] = (),
        head_norm: bool = False,
        multi_label: bool = False,
        **training: Any,
    ) -> None:
        super().__init__(**training)
        self.network, self.multi_label = network, multi_label
        self.head = MLP([network.width, *head_widths], head_norm) if head_widths else None
        self._arguments = {"head_widths": list(head_widths), "head_norm": head_norm, "multi_label": multi_label}

    def forward(self, graph: ProteinGraph) -> tuple[Embeddings, Tensor | None]:
        """Return the embeddings, and the head's logits."""
        embeddings = self.network(graph)
        return embeddings, None if self.head is None else self.head(embeddings.proteins)

    def preprocess(self, sample: Any) -> Protein:
        sample = read_protein(sample) if isinstance(sample, str | Path) else sample
        if not all(hasattr(sample, name) for name in ("pos", "residue_type", "chain")):
            raise UserError(f"an input is a {type(sample).__name__}. Give paths, or what read_protein returns.")
        return Protein(sample, residue_edges(sample.pos.numpy(), sample.chain.numpy(), self.network.graph_settings))

    def cost(self, sample: Protein) -> int:
        return len(sample.edges.source)

    def collate(self, samples: list[Protein], collate_fn: Collate | None) -> ProteinGraph:
        positions, types = ([each.sample[name].numpy() for each in samples] for name in ("pos", "residue_type"))
        return ProteinGraph.join(positions, types, [each.edges for each in samples], self.network.edge_messages)

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return `embedding` and `residue_embeddings` per path, and with a head `logits` and `probabilities`."""
        return super().predict([inputs] if isinstance(inputs, str | Path) else inputs, batch_size)

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        proteins = list(map(self.preprocess, inputs))
        embeddings, logits = self(to_device(self.collate(proteins, None), device_of(self)))
        ends = np.cumsum([len(each.sample.pos) for each in proteins[:-1]], dtype=int)
        columns = {"embedding": embeddings.proteins.numpy(force=True)}
        columns["residue_embeddings"] = np.split(embeddings.residues.numpy(force=True), ends)
        if logits is not None:
            probabilities = logits.sigmoid() if self.multi_label else logits.softmax(dim=1)
            columns |= {"logits": logits.numpy(force=True), "probabilities": probabilities.numpy(force=True)}
        return [{name: values[row] for name, values in columns.items()} for row in range(len(proteins))]

    def blueprint(self) -> Blueprint:
        if type(self) is not ProteinModel:
            return blueprint_of_own_class(self)
        parts = {"network": self.network.blueprint()}
        return Blueprint(name="protein_model", built_in=True, arguments=self._arguments, settings={}, parts=parts)


def import_protein_model(path: Path, arguments: dict[str, Any]) -> ProteinModel:
    network, head, multi_label = import_gearnet(path, arguments)
    widths = [len(head[name]) for n in range(len(head)) if (name := f"layers.{n}.weight") in head]
    model = ProteinModel(network, head_widths=widths, head_norm="batch_norms.0.weight" in head, multi_label=multi_label)
    if model.head is not None:
        if head["layers.0.weight"].shape[1] != network.width:
            raise UserError(f"{path}: its head is not one on whole proteins. Save its 'model.' weights alone.")
        model.head.load_state_dict(head)
    return model.eval()
