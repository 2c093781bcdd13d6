"""Whether structures are of the kind that a model was trained on."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from nnet.errors import UserError
from nnet.models.atoms.batch import AtomBatch, symbols
from nnet.models.atoms.normaliser import Normaliser, of_head
from nnet.models.atoms.statistics import DatasetStatistics, fit_references

log = logging.getLogger(__name__)

SUSPICIOUS_OFFSET = 2.0  # eV per atom: total and adsorption energies differ by about 5
OTHER_LEVEL = 0.5  # eV per atom: phases and isomers seldom differ by as much


def check_statistics(normaliser: Normaliser, statistics: DatasetStatistics, subject: str) -> None:
    _refuse_unseen(normaliser, statistics.first_with)
    if not statistics.tagged:
        warn_of_no_tags(normaliser, subject)


def warn_of_energy_offset(
    normaliser: Normaliser,
    statistics: DatasetStatistics,
    errors: Callable[[], tuple[np.ndarray, np.ndarray]],
    subject: str,
) -> None:
    """`errors` gives compositions, and labels minus predictions. A fine-tuned network makes up for its references."""
    compositions, energies = statistics.with_energy
    references = of_head(normaliser.references, statistics.head).numpy(force=True)
    baseline = compositions @ references + float(normaliser.energy_shift)
    offset = float(np.median((energies - baseline) / compositions.sum(axis=1))) if len(energies) else 0.0
    if not (normaliser.seen.any() and abs(offset) > SUSPICIOUS_OFFSET):
        return
    compositions, left = errors()
    if abs(np.median(left / compositions.sum(axis=1))) > SUSPICIOUS_OFFSET / 2:
        log.warning(
            "the energies of %s lie %+.1f eV per atom from those of training. "
            "Check that both are total energies, or both adsorption energies, in eV.",
            subject,
            offset,
        )


def warn_of_mixed_levels(statistics: DatasetStatistics, starts: Sequence[int], subject: str) -> None:
    """Warn if the sets of a mixture, which begin at `starts`, need different references within one head."""
    rows = statistics.bonded & np.isfinite(statistics.energies)
    sets = np.searchsorted(starts, statistics.indices[rows], side="right")
    compositions, energies = statistics.with_energy

    def misfits(own: np.ndarray | slice) -> np.ndarray:
        fitted = compositions[own] @ fit_references(compositions[own], energies[own])[0]
        return np.asarray(np.abs(energies[own] - fitted) / compositions[own].sum(axis=1))

    for number in np.unique(sets) if len(set(sets)) > 1 else ():
        together, alone = np.median(misfits(slice(None))[sets == number]), np.median(misfits(sets == number))
        if together > max(OTHER_LEVEL, 3 * alone):
            log.warning(
                "the sets of %s disagree on their elements' energies, by %.3g eV per atom or more. If their levels of "
                "theory differ, give each a head: use a dict of sets, or replay_head=.",
                subject,
                together,
            )
            return


def warn_of_no_tags(normaliser: Normaliser, subject: str) -> None:
    if normaliser.tagged:
        log.warning(
            "%s: no tags, so every atom counts as sub-surface. This model was trained with OC20's tags: "
            "set 1 on the surface and 2 on the adsorbate.",
            subject,
        )


def refuse_unseen_elements(normaliser: Normaliser, batch: AtomBatch) -> None:
    if not normaliser.knows(frozenset().union(*batch.elements)):
        last_first = zip(batch.elements[::-1], batch.origins[::-1], strict=True)
        _refuse_unseen(normaliser, {number: origin for numbers, origin in last_first for number in numbers})


def _refuse_unseen(normaliser: Normaliser, first_with: Mapping[int, str]) -> None:
    seen = normaliser.seen.nonzero().flatten().tolist()
    unseen = sorted(first_with.keys() - set(seen))
    if seen and unseen:
        raise UserError(
            f"{first_with[unseen[0]]}: the element {symbols(unseen[:1])} was not seen in training, "
            f"which had {symbols(seen)}. Remove the structures with {symbols(unseen)}, or train on some."
        )
