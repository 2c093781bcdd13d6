"""Fitting the reference energies of the elements, which a normaliser subtracts."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnet.models.atoms.batch import symbols
from nnet.models.atoms.normaliser import Normaliser, of_head
from nnet.models.atoms.priors import PhysicalLimits
from nnet.models.atoms.statistics import DatasetStatistics, fit_references, robust_rms
from nnet.networks.atoms.base import ELEMENTS

log = logging.getLogger(__name__)

SMALLEST_SCALE = 1e-3
STRONGEST_BINDING = -14.0  # eV per atom; tungsten has about -9
WEAKEST_BINDING = 1.0
SAME_STATE = 0.01  # eV, between two isolated atoms of an element


def fit_energies(
    normaliser: Normaliser, statistics: DatasetStatistics, per_element: bool, least_scale: float = 0.0
) -> float:
    """Subtract an energy per element, or the mean, and return the spread of what is left."""
    compositions, energies = statistics.with_energy
    if per_element:
        isolated = np.nan_to_num(statistics.isolated_energies)  # what compositions leave open stays near these
        binding, rank = fit_references(compositions, energies - compositions @ isolated)
        of_head(normaliser.references, statistics.head).copy_(torch.from_numpy(isolated + binding))
        baseline = compositions @ (isolated + binding)
        if len(energies) and rank < len(statistics.elements):
            log.info("These compositions do not fix a value per element, so the model will not transfer to others.")
    else:
        baseline = energies.mean() if len(energies) else 0.0
        normaliser.energy_shift.fill_(baseline)
    scale = max(robust_rms(energies - baseline), least_scale, SMALLEST_SCALE)
    normaliser.energy_scale.fill_(scale)
    return scale


def take_isolated_atoms(
    normaliser: Normaliser,
    limits: PhysicalLimits | None,
    statistics: DatasetStatistics,
    elements: Sequence[int] = range(ELEMENTS),
) -> None:
    """Make the energy of an atom without neighbours that of the training set's isolated atom."""
    isolated = statistics.isolated_energies
    compositions, energies = statistics.with_energy
    known = [number for number in elements if np.isfinite(isolated[number])]
    if limits is not None:
        offsets = of_head(limits.lone_offsets, statistics.head)
        references = of_head(normaliser.references, statistics.head)
        offsets[known] = torch.from_numpy(isolated[known]).to(offsets) - references[known]
    if known:
        log.info("Isolated atoms give the reference energies of %s.", symbols(known))
    binding = (energies - compositions @ np.nan_to_num(isolated)) / compositions.sum(axis=1)
    binding = binding[~compositions[:, np.isnan(isolated)].any(axis=1)]
    if known and len(binding):
        typical = float(np.median(binding))
        plausible = STRONGEST_BINDING < typical < WEAKEST_BINDING
        cure = "" if plausible else " Check that both are in one unit, and from one method."
        log.log(
            logging.INFO if plausible else logging.WARNING,
            "The frames lie %+.2f eV per atom from their isolated atoms.%s",
            typical,
            cure,
        )


def warn_of_several_states(statistics: DatasetStatistics) -> None:
    """The physical limits fix one energy for an element's isolated atom, whatever its charge or spin."""
    elements = statistics.compositions[statistics.isolated].argmax(axis=1)
    above = statistics.energies[statistics.isolated] - statistics.isolated_energies[elements] > SAME_STATE
    if above.any():
        log.warning(
            "the isolated atoms of %s differ in energy, and physical_limits gives each element its lowest, whatever "
            "the extra inputs. Remove the others, or use ForceField(physical_limits=False) to learn them.",
            symbols(np.unique(elements[above]).tolist()),
        )


def share_references(references: Tensor, names: Sequence[str]) -> None:
    """Give a head that has seen no energy with an element that element's reference in the first head that has."""
    for name, own in zip(names, references, strict=True) if len(names) > 1 else ():
        first = references.gather(0, (references != 0).int().argmax(dim=0, keepdim=True))[0]
        if lacking := ((own == 0) & (first != 0)).nonzero().flatten().tolist():
            own[lacking] = first[lacking]
            log.info("The head '%s' has no energies with %s, so it takes another's references.", name, symbols(lacking))
