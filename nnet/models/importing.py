"""`nnet.import_checkpoint`: a model from the file that a network's authors released."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nnet.errors import UserError, suggestion
from nnet.models.atom_model import AtomModel
from nnet.models.force_field import ForceField
from nnet.models.model import Model
from nnet.models.relaxed_energy import RelaxedEnergy
from nnet.networks.atomistic import ELEMENTS
from nnet.networks.equiformer.importer import import_equiformer
from nnet.networks.equiformer_v2.importer import import_equiformer_v2
from nnet.networks.equiformer_v3.importer import import_equiformer_v3
from nnet.training.optimizers import AdamW

IMPORTERS = {
    "equiformer": import_equiformer,
    "equiformer_v2": import_equiformer_v2,
    "equiformer_v3": import_equiformer_v3,
}
FINE_TUNING = AdamW(lr=1e-4)
# Part of the name of a weight that only that architecture has.
_SIGNS = {"atom_embed.": "equiformer", ".so2_conv_1.": "equiformer_v2", ".so2_linear_1.": "equiformer_v3"}


def architecture_of(content: Mapping[str, Any]) -> str | None:
    """Name the architecture of an authors' file from its weights."""
    names = list(map(str, content.get("state_dict", content)))
    return next((architecture for sign, architecture in _SIGNS.items() if any(sign in name for name in names)), None)


def import_checkpoint(path: str | Path, architecture: str, **arguments: Any) -> Model:
    """Return a model that is ready to predict or to train. `arguments` are the authors', for files that lack them."""
    if architecture == "gearnet":
        from nnet.models.protein_model import import_protein_model  # imports gemmi

        return import_protein_model(Path(path).expanduser(), arguments)
    if architecture not in IMPORTERS:
        known = [*IMPORTERS, "gearnet"]
        raise UserError(
            f"no importer for '{architecture}'.{suggestion(architecture, known)} There are: {', '.join(known)}."
        )
    imported = IMPORTERS[architecture](Path(path).expanduser(), arguments)
    model: AtomModel
    if imported.relaxed:
        model = RelaxedEnergy(imported.network, optimizer=FINE_TUNING)
    else:
        model = ForceField(imported.network, forces=imported.forces, optimizer=FINE_TUNING)
    model.normaliser.energy_shift.fill_(imported.energy_shift)
    model.normaliser.energy_scale.fill_(imported.energy_scale)
    model.normaliser.vector_scale.fill_(imported.vector_scale)
    model.normaliser.stress_scale.fill_(imported.stress_scale)
    covered = ELEMENTS
    if imported.references is not None:
        covered = min(len(imported.references), ELEMENTS)
        model.normaliser.references[:covered] = imported.references[:covered]
    # The authors' files do not say which elements they were trained on.
    model.normaliser.seen[[number for number in imported.network.elements if number < covered]] = True
    model.normaliser.tagged.fill_(imported.network.uses_tags)
    model.baseline = "zero forces, and " * bool(imported.forces) + "the energies that the authors subtracted"
    return model.eval()
