"""A model from a file of GearNet's authors: a bare encoder, or a whole task."""

from torch import Tensor

from nnet.models.proteins.base import ProteinModel
from nnet.models.proteins.classifier import ProteinClassifier
from nnet.networks.proteins.gearnet.network import ProteinNetwork
from nnet.training.optim.optimizers import Optimizer


def to_model(imported: tuple[ProteinNetwork, dict[str, Tensor], bool], optimizer: Optimizer) -> ProteinModel:
    """The files do not name their labels, so those are numbered."""
    network, head, multi_label = imported
    if not head:
        return ProteinModel(network)
    *widths, labels = [len(head[name]) for n in range(len(head)) if (name := f"layers.{n}.weight") in head]
    normed = "batch_norms.0.weight" in head
    model = ProteinClassifier(
        network, labels, multi_label=multi_label, head_widths=widths, head_norm=normed, optimizer=optimizer
    )
    model.head.load_state_dict(head)
    return model
