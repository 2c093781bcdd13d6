"""A model from a file of GearNet's authors: a bare encoder, or a whole task."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnet.models.proteins.base import ProteinModel
from nnet.models.proteins.classifier import ProteinClassifier
from nnet.networks.proteins.gearnet.importer import import_gearnet
from nnet.training.optim.optimizers import Optimizer


def import_protein_model(path: Path, arguments: Mapping[str, Any], optimizer: Optimizer) -> ProteinModel:
    """The files do not name their labels, so those are numbered."""
    network, head, multi_label = import_gearnet(path, arguments)
    if not head:
        return ProteinModel(network)
    *widths, labels = [len(head[name]) for n in range(len(head)) if (name := f"layers.{n}.weight") in head]
    normed = "batch_norms.0.weight" in head
    model = ProteinClassifier(
        network, labels, multi_label=multi_label, head_widths=widths, head_norm=normed, optimizer=optimizer
    )
    model.head.load_state_dict(head)
    return model
