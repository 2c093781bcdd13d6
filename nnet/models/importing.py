"""`nnet.import_checkpoint`: a model from the file that a network's authors released."""

from pathlib import Path
from typing import Any

from nnet.errors import UserError, suggestion
from nnet.models.force_field import ForceField
from nnet.models.model import Model
from nnet.networks.equiformer.importer import import_equiformer
from nnet.training.optimizers import AdamW

IMPORTERS = {"equiformer": import_equiformer}
FINE_TUNING = AdamW(lr=1e-4)


def import_checkpoint(path: str | Path, architecture: str, **arguments: Any) -> Model:
    """Return a model that is ready to predict or to train. `arguments` are the authors', for files that lack them."""
    if architecture not in IMPORTERS:
        known = ", ".join(IMPORTERS)
        raise UserError(f"no importer for '{architecture}'.{suggestion(architecture, IMPORTERS)} There is: {known}.")
    imported = IMPORTERS[architecture](Path(path).expanduser(), arguments)
    model = ForceField(imported.network, forces=imported.forces, optimizer=FINE_TUNING)
    model.normaliser.energy_shift.fill_(imported.energy_shift)
    model.normaliser.energy_scale.fill_(imported.energy_scale)
    model.normaliser.vector_scale.fill_(imported.vector_scale)
    # The authors' files do not say which elements they were trained on.
    model.normaliser.seen[list(imported.network.elements)] = True
    model.normaliser.tagged.fill_(imported.network.uses_tags)
    model.baseline = "zero forces, and the mean training energy"
    return model.eval()
