"""Whether structures are of the kind that a model was trained on."""

import logging
from collections.abc import Mapping

import numpy as np

from nnet.errors import UserError
from nnet.models.atoms.batch import AtomBatch, symbols
from nnet.models.atoms.normaliser import Normaliser
from nnet.models.atoms.statistics import DatasetStatistics

log = logging.getLogger(__name__)

SUSPICIOUS_OFFSET = 2.0  # eV per atom: total and adsorption energies differ by about 5


def check_statistics(normaliser: Normaliser, statistics: DatasetStatistics, subject: str) -> None:
    _refuse_unseen(normaliser, statistics.first_with)
    if not statistics.tagged:
        warn_of_no_tags(normaliser, subject)


def warn_of_energy_offset(normaliser: Normaliser, statistics: DatasetStatistics, subject: str) -> None:
    compositions, energies = statistics.with_energy
    baseline = compositions @ normaliser.references.numpy(force=True) + float(normaliser.energy_shift)
    offset = float(np.median((energies - baseline) / compositions.sum(axis=1))) if len(energies) else 0.0
    if normaliser.seen.any() and abs(offset) > SUSPICIOUS_OFFSET:
        log.warning(
            "the energies of %s lie %+.1f eV per atom from those of training. "
            "Check that both are total energies, or both adsorption energies, in eV.",
            subject,
            offset,
        )


def warn_of_no_tags(normaliser: Normaliser, subject: str) -> None:
    if normaliser.tagged:
        log.warning(
            "%s: no tags, so every atom counts as sub-surface. This model was trained with OC20's tags: "
            "set 1 on the surface and 2 on the adsorbate.",
            subject,
        )


def refuse_unseen_elements(normaliser: Normaliser, batch: AtomBatch) -> None:
    unseen = ~normaliser.seen[batch.graph.atomic_numbers]
    numbers = batch.graph.atomic_numbers[unseen].tolist()
    structures = batch.graph.structure[unseen].tolist()
    _refuse_unseen(normaliser, {n: batch.origins[s] for n, s in zip(numbers[::-1], structures[::-1], strict=True)})


def _refuse_unseen(normaliser: Normaliser, first_with: Mapping[int, str]) -> None:
    seen = normaliser.seen.nonzero().flatten().tolist()
    unseen = sorted(first_with.keys() - set(seen))
    if seen and unseen:
        raise UserError(
            f"{first_with[unseen[0]]}: the element {symbols(unseen[:1])} was not seen in training, "
            f"which had {symbols(seen)}. Remove the structures with {symbols(unseen)}, or train on some."
        )
