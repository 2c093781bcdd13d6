"""`nnet.import_checkpoint`: a model from the file that a network's authors released.

Each domain is imported only when it is asked for, since it brings its libraries along.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnet.errors import UserError, suggestion
from nnet.models import registry
from nnet.models.model import Model
from nnet.safe_load import read_weights_file
from nnet.training.checkpointing.run_folder import checkpoint_in
from nnet.training.optim.optimizers import AdamW

FINE_TUNING = AdamW(lr=1e-4)
# Part of the name of a weight that only that architecture has.
KEY_SIGNATURES = {
    "equiformer": "atom_embed.",
    "equiformer_v2": ".so2_conv_1.",
    "equiformer_v3": ".so2_linear_1.",
    "gearnet": "layers.0.batch_norm.",
}


def architecture_of(content: Mapping[str, Any]) -> str | None:
    """Name the architecture of an authors' file from its weights."""
    weights = content.get("state_dict", content.get("model", content))
    names = list(map(str, weights)) if isinstance(weights, Mapping) else []
    return next(
        (architecture for architecture, sign in KEY_SIGNATURES.items() if any(sign in name for name in names)), None
    )


def import_checkpoint(path: str | Path, architecture: str, **arguments: Any) -> Model:
    """Return a model that is ready to predict or to train. `arguments` are the authors', for files that lack them."""
    if architecture not in KEY_SIGNATURES:
        raise UserError(
            f"no importer for '{architecture}'.{suggestion(architecture, KEY_SIGNATURES)} "
            f"There are: {', '.join(KEY_SIGNATURES)}."
        )
    if architecture == "gearnet":
        from nnet.models.proteins.importing import import_protein_model

        return import_protein_model(Path(path).expanduser(), arguments, FINE_TUNING).eval()
    from nnet.models.atoms.importing import import_atom_model

    return import_atom_model(Path(path).expanduser(), architecture, arguments, FINE_TUNING).eval()


def open_any(location: str | Path) -> Model:
    """Open a run folder's best checkpoint, or a file of ours or of the authors'."""
    path = checkpoint_in(location)
    architecture = architecture_of(read_weights_file(path))
    return registry.open_model(path) if architecture is None else import_checkpoint(path, architecture)
