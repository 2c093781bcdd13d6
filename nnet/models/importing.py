"""`nnet.import_checkpoint`: a model from the file that a network's authors released.

Each domain is imported only when it is asked for, since it brings its libraries along.
"""

from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from nnet.errors import UserError, suggestion
from nnet.models import registry
from nnet.models.model import Model
from nnet.safe_load import read_weights_file
from nnet.training.checkpointing.run_folder import checkpoint_in
from nnet.training.optim.optimizers import AdamW

FINE_TUNING = AdamW(lr=1e-4)


class Importer(NamedTuple):
    key_signature: str  # part of the name of a weight that only this architecture has
    read_network: str  # the function of a path and the authors' arguments
    domain: str  # the folder of `models/` whose `importing.to_model` puts a task around that network


IMPORTERS = {
    "equiformer": Importer("atom_embed.", "equiformer.importer:import_equiformer", "atoms"),
    "equiformer_v2": Importer(".so2_conv_1.", "equiformer_v2.importer:import_equiformer_v2", "atoms"),
    "equiformer_v3": Importer(".so2_linear_1.", "equiformer_v3.importer:import_equiformer_v3", "atoms"),
    "gearnet": Importer("layers.0.batch_norm.", "gearnet.importer:import_gearnet", "proteins"),
}


def architecture_of(content: Mapping[str, Any]) -> str | None:
    """Name the architecture of an authors' file from its weights."""
    weights = content.get("state_dict", content.get("model", content))
    names = list(map(str, weights)) if isinstance(weights, Mapping) else []
    for architecture, importer in IMPORTERS.items():
        if any(importer.key_signature in name for name in names):
            return architecture
    return None


def import_checkpoint(path: str | Path, architecture: str, **arguments: Any) -> Model:
    """Open a checkpoint that a network's authors wrote with their own code. No code in the file is run.

    Args:
        path: The authors' file.
        architecture: "equiformer", "equiformer_v2", "equiformer_v3" or "gearnet".
        **arguments: The authors' constructor arguments, under their names, for a file that lacks them. Equiformer's
            MD17 files also need `task_mean` and `task_std`, in kcal/mol.

    Returns:
        A model in evaluation mode, with the authors' normalisers. It can predict, or be a config's `model`, which then
        trains with `nnet.AdamW(lr=1e-4)`.
    """
    if architecture not in IMPORTERS:
        raise UserError(
            f"no importer for '{architecture}'.{suggestion(architecture, IMPORTERS)} There are: {', '.join(IMPORTERS)}."
        )
    importer = IMPORTERS[architecture]
    read_network = resolve_name(f"nnet.networks.{importer.domain}.{importer.read_network}")
    to_model = resolve_name(f"nnet.models.{importer.domain}.importing:to_model")
    model: Model = to_model(read_network(Path(path).expanduser(), arguments), FINE_TUNING)
    return model.eval()


def open_any(location: str | Path) -> Model:
    """Open a run folder's best checkpoint, or a file of ours or of the authors'."""
    path = checkpoint_in(location)
    architecture = architecture_of(read_weights_file(path))
    return registry.open_model(path) if architecture is None else import_checkpoint(path, architecture)
