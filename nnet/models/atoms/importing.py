"""A model from a file of Equiformer's authors, with their normalisers."""

from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.relaxed_energy import RelaxedEnergy
from nnet.networks.atoms.base import ELEMENTS, ImportedNetwork
from nnet.training.optim.optimizers import Optimizer


def to_model(imported: ImportedNetwork, optimizer: Optimizer) -> AtomModel:
    model: AtomModel
    if imported.relaxed:
        model = RelaxedEnergy(imported.network, optimizer=optimizer)
    else:
        model = ForceField(imported.network, forces=imported.forces, optimizer=optimizer)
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
    model.baseline = "the energies that the authors subtracted"
    if imported.forces:
        model.baseline = f"zero forces, and {model.baseline}"
    return model
