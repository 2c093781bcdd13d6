"""What the tasks on proteins share: an encoder with its graphs, and embeddings as predictions."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from nnet.datasets.proteins.files import LETTERS, read_protein
from nnet.errors import UserError
from nnet.geometry.residue_graph import Protein, ProteinGraph, residue_edges
from nnet.models.model import Model
from nnet.networks.proteins.gearnet.network import Embeddings, ProteinNetwork
from nnet.training.collate import to_device
from nnet.training.data.attributes import DEFAULT_BATCH_SIZE, attributes_of
from nnet.training.data.micro_batches import MicroBatchBudget, SampleCost
from nnet.training.distributed.context import DistributedContext
from nnet.training.protocol import Collate, Dataset, device_of

log = logging.getLogger(__name__)

MAX_PREDICTED = 2000  # residues at once; GearNet-Edge needs about 1 MB for each


class ProteinInput(NamedTuple):
    """A protein to predict, with its graph built."""

    name: str
    graph: Protein
    residues: SampleCost


class ProteinModel(Model):
    """An encoder alone. It predicts embeddings, and a subclass adds a loss."""

    NAME = "protein_model"
    _domain = "proteins"
    _spec_parts = ("network",)
    samples_interact = True  # through batch norm

    def __init__(self, network: ProteinNetwork, **training: Any) -> None:
        super().__init__(**training)
        if not isinstance(network, ProteinNetwork):
            raise UserError(f"the network is a {type(network).__name__}, which is not for proteins. Give a GearNet.")
        self.network = network
        self.source: str | None = None  # of a pretrained encoder
        if network.lr_ratios:
            self.lr_ratios = {f"network.{part}": ratio for part, ratio in network.lr_ratios.items()}

    # What a task defines.

    def _outputs(self, embeddings: Embeddings, graph: ProteinGraph) -> dict[str, Sequence[Any]]:
        """Return what is predicted besides the embeddings, with a value per protein under each name."""
        return {}

    # Training.

    def _graph_of(self, sample: Any, part: slice = slice(None), positions: np.ndarray | None = None) -> Protein:
        positions = (sample.pos.numpy() if positions is None else positions)[part]
        edges = residue_edges(positions, sample.chain.numpy()[part], self.network.graph_settings)
        chains, chain_places = _chains_of(sample)
        types = sample.residue_type.numpy()[part]
        return Protein(positions, types, np.arange(len(positions)), edges, chains, chain_places[part])

    def _join(self, proteins: Sequence[Protein]) -> ProteinGraph:
        return ProteinGraph.join(proteins, self.network.edge_messages)

    def preprocess(self, sample: Any) -> Any:
        return self._graph_of(as_sample(sample))

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> Any:
        return self._join(samples)

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        raise UserError("this is an encoder without a head. Fine-tune it, with pretrained= or nnet.fine_tuning.")

    def _start_from(self, trained: Model, weights: Mapping[str, Tensor], source: str, refit: bool) -> None:
        super()._start_from(trained, weights, source, refit)
        self.source = source

    def prepare(self, dataset: Dataset) -> None:
        self.network._load_pretrained()
        if self.source:
            log.info("Starting from the encoder of %s. The head is new.", self.source)
        world_size = DistributedContext.current().world_size
        if attributes_of(dataset).batch_size < 2 * world_size and self.network.training:
            log.warning("batch norm learns little from one protein. Give a batch_size of at least %d.", 2 * world_size)

    def before_step(self) -> bool:
        self.network._before_step()
        return False

    def hot_blocks(self) -> Sequence[nn.Module]:
        return self.network.hot_blocks()

    # Predicting.

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return one dict per protein, with `embedding`, `residue_embeddings` and the task's outputs.

        Args:
            inputs: Paths of PDB or mmCIF files, or what `read_protein` returns.
            batch_size: The number of inputs that go through the model at once.
        """
        return super().predict([inputs] if isinstance(inputs, str | Path) else inputs, batch_size)

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        return self._predict_inputs(list(map(self._input_of, inputs)), MicroBatchBudget(MAX_PREDICTED, "residues"))

    def _input_of(self, given: Any, default_name: str = "") -> ProteinInput:
        sample = as_sample(given)
        cost = SampleCost(getattr(sample, "origin", "a protein"), len(sample.pos))
        return ProteinInput(getattr(sample, "name", default_name), self._graph_of(sample), cost)

    def _predict_inputs(self, inputs: Sequence[ProteinInput], budget: MicroBatchBudget) -> list[dict[str, Any]]:
        def rows(group: list[ProteinInput]) -> list[dict[str, Any]]:
            graph = to_device(self._join([each.graph for each in group]), device_of(self))
            embeddings = self.network(graph)
            columns = {"embedding": embeddings.proteins.numpy(force=True)}
            columns |= {
                "residue_embeddings": per_protein(embeddings.residues, graph),
                **self._outputs(embeddings, graph),
            }
            return [{name: values[row] for name, values in columns.items()} for row in range(len(group))]

        return budget.map(rows, inputs, [each.residues for each in inputs])


def per_protein(values: Tensor, graph: ProteinGraph) -> list[np.ndarray]:
    """Cut a row for each residue into an array for each protein."""
    return np.split(values.numpy(force=True), np.bincount(graph.protein.numpy(force=True)).cumsum()[:-1])


def _chains_of(sample: Any) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the sequence of each chain, and each residue's place in those end to end."""
    sequence = getattr(sample, "sequence", "")
    if len(sequence) != len(sample.pos):  # a user's own sample may have only types
        sequence = "".join(LETTERS[min(kind, len(LETTERS) - 1)] for kind in sample.residue_type.tolist())
    chain = sample.chain.numpy()
    order = np.argsort(chain, kind="stable")
    letters = np.frombuffer(sequence.encode(), np.uint8)[order]
    chains = np.split(letters, np.flatnonzero(np.diff(chain[order])) + 1)
    return tuple(each.tobytes().decode() for each in chains), np.argsort(order)


def as_sample(given: Any) -> Any:
    sample = read_protein(given) if isinstance(given, str | Path) else given
    if not all(hasattr(sample, name) for name in ("pos", "residue_type", "chain")):
        raise UserError(
            f"an input is a {type(sample).__name__}, not a protein. Give paths, or what read_protein returns."
        )
    return sample


def window(residues: int, length: int) -> slice:
    """Draw a stretch of the sequence. Like every draw here it is from torch's generator, which the loop seeds."""
    first = int(torch.randint(max(residues - length, 0) + 1, ()))
    return slice(first, first + length)
