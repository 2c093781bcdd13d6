"""Reading the authors' checkpoints, whose weights tell the variant and its sizes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from nnet.errors import UserError, first_line
from nnet.networks.proteins.gearnet.network import GearNet, GearNetIEConv, ProteinNetwork
from nnet.safe_load import read_weights_file


class ImportedEncoder(NamedTuple):
    network: ProteinNetwork
    head: dict[str, Tensor]  # the weights of a classifier's MLP, or nothing if the file holds no classifier
    multi_label: bool


def import_gearnet(path: Path, arguments: Mapping[str, Any]) -> ImportedEncoder:
    """`arguments` are those of the network that no weight shows: the readout, and the settings of the graph."""
    content = read_weights_file(path)
    weights = {str(name).removeprefix("module."): value for name, value in content.get("model", content).items()}
    encoder = _under("model.", weights) or weights
    if "layers.0.linear.weight" not in encoder:
        raise UserError(f"{path} is not a checkpoint of the authors' GearNet. Open nnet's own with nnet.load.")
    found: dict[str, Any] = {
        "blocks": len({name.split(".")[0] for name in _under("layers.", encoder)}),
        "channels": len(encoder["layers.0.linear.weight"]),
        "edge_messages": bool(_under("edge_layers.", encoder)),
    }
    try:
        if "embedding_batch_norm.weight" in encoder:
            network: ProteinNetwork = GearNetIEConv(**found, ieconv=bool(_under("ieconvs.", encoder)), **arguments)
        else:
            network = GearNet(**found, **arguments)
    except TypeError as error:
        raise UserError(f"{path}: {first_line(error)}. Pass only readout and the graph's settings.") from None
    theirs = {name: getattr(value, "shape", None) for name, value in encoder.items()}
    ours = {name: getattr(value, "shape", None) for name, value in network.state_dict().items()}
    misfits = sorted(name for name in theirs.keys() | ours.keys() if theirs.get(name) != ours.get(name))
    if misfits:
        raise UserError(
            f"{path} is not one of the published variants: '{misfits[0]}' does not fit. Those have layers of one "
            "width, batch norm, 21 residue types, 7 relations and 8 angle bins."
        )
    network.load_state_dict(encoder)
    # Pre-training tasks have heads too, but not these buffers.
    head = _under("mlp.", weights) if "weight" in weights else {}
    return ImportedEncoder(network, head, "task_indices" in weights)


def _under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}
