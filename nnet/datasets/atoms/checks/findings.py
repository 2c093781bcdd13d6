"""The check of a user's data before training."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from nnet.datasets.atoms.checks import derivatives
from nnet.datasets.atoms.checks import energies as energy_check
from nnet.datasets.atoms.checks import frames as faults
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.splits import bonded_elements, geometry_key
from nnet.datasets.atoms.units import mistaken_for
from nnet.errors import UserError

log = logging.getLogger(__name__)

MAX_NAMED = 5  # places of a finding, on the screen
MAX_FITTED_FILES = 20
# No data of interest have these as their typical size. They are in eV/Å and eV/Å³.
IMPLAUSIBLE = {"forces": 10.0, "stress": 2.0}
DROP = "Correct them, or pass drop=true to leave them out."
CONVERGED = "Check that those calculations converged."


class Entry(NamedTuple):
    frame: Frame
    file: Path
    place: str  # the file and frame, in words


@dataclass
class Finding:
    title: str
    cure: str
    stops: bool = False
    places: list[str] = field(default_factory=list)

    def text(self, most: int | None) -> str:
        lines = [f"  {place}" for place in self.places[:most]]
        more = [f"  and {len(self.places) - len(lines)} more"] * (len(lines) < len(self.places))
        return "\n".join([f"{self.title}. {self.cure}", *lines, *more])


def check(
    parts: Mapping[str, Sequence[Entry]], required: Collection[str], of_energies: bool, whole_training_set: bool
) -> None:
    """Warn of what is suspect, and refuse what cannot be trained on. The first part is the training set.

    `required` labels must be on every frame. Without `of_energies`, the energy is any number, with no derivatives.
    """
    entries = [entry for part in parts.values() for entry in part]
    findings, sound = _of_single_frames(entries, required, of_energies)
    findings += _of_parts(parts, whole_training_set)
    labelled = [entry for entry in sound if entry.frame.energy is not None and bonded_elements(entry.frame).any()]
    if of_energies:
        findings += _of_derivatives(sound)
    if labelled:
        findings += _of_energies(labelled) if of_energies else [_of_property(labelled)]
    findings = [finding for finding in findings if finding.places]
    counts = ", ".join(f"{len(part):,} {name}" for name, part in parts.items())
    log.info("Checked %s frames: %s finding%s.", counts, len(findings) or "no", "s" * (len(findings) != 1))
    for finding in findings:
        if not finding.stops:
            log.warning(finding.text(MAX_NAMED))
            if len(finding.places) > MAX_NAMED:
                log.debug(finding.text(None))
    if stopping := [finding.text(2 * MAX_NAMED) for finding in findings if finding.stops]:
        raise UserError("\n".join(stopping))


def _of_single_frames(
    entries: Sequence[Entry], required: Collection[str], with_derivatives: bool
) -> tuple[list[Finding], list[Entry]]:
    """Return the findings, and the entries that can be trained on."""
    geometry = Finding("some geometries are impossible", DROP, stops=True)
    finite = Finding("some labels are not finite", DROP, stops=True)
    naming = "energy_key= and forces_key=" if with_derivatives else "target="
    absent = Finding(
        "some labels are missing",
        f"Name them with {naming}, or pass missing=mask. drop=true leaves out frames that have none.",
        stops=True,
    )
    close = Finding("some atoms overlap", "Check those calculations, unless they are meant to teach repulsion.")
    zeroed = Finding(
        "some forces were zeroed, as a constraint does",
        "Write the true forces (apply_constraint=False in ASE). Only atoms marked as fixed are left out of the loss.",
    )
    unconverged = Finding("some electronic steps did not converge", "They reached NELM. Raise it, or pass drop=true.")
    sound = []
    for entry in entries:
        frame, place = entry.frame, entry.place
        try:
            close.places += [f"{place}: {pair}" for pair in filter(None, [faults.close_atoms(frame)])]
        except UserError as error:
            geometry.places.append(f"{place}: {str(error).partition('. ')[0]}")
            continue
        if label := faults.non_finite_label(frame, with_derivatives):
            finite.places.append(f"{place}: {label}")
            continue
        sound.append(entry)
        unconverged.places += [place] * frame.unconverged
        for label in required:
            if getattr(frame, label) is None and not (label == "forces" and len(frame.numbers) == 1):
                name = label if with_derivatives else "target"
                absent.places.append(f"{place}: no {name}. It has {frame.other_keys or 'no other keys'}")
        if with_derivatives and (count := faults.zeroed_forces(frame)):
            zeroed.places.append(f"{place}: on {count} of {len(frame.numbers)} atoms")
    return [geometry, finite, absent, close, unconverged, zeroed], sound


def _of_parts(parts: Mapping[str, Sequence[Entry]], whole_training_set: bool) -> Iterator[Finding]:
    (_, training), *held_out = parts.items()
    places = {geometry_key(entry.frame): entry.place for entry in training if len(entry.frame.numbers) > 1}
    known = np.any([bonded_elements(entry.frame) for entry in training], axis=0)
    known |= not whole_training_set  # the model's own statistics then decide
    for name, entries in held_out:
        shared = Finding(f"some {name} frames are training frames too", "Remove them, or the error will look too low.")
        unseen = Finding(f"some elements occur only in {name}", "Train on some, or pass drop=true.", stops=True)
        for frame, _, place in entries:
            if twin := places.get(geometry_key(frame)):
                shared.places.append(f"{place} is {twin}")
            if new := sorted(set(frame.numbers[~known[frame.numbers]].tolist())):
                unseen.places.append(f"{place}: {', '.join(chemical_symbols[number] for number in new)}")
        yield from (shared, unseen)


def _by_file(entries: Sequence[Entry]) -> dict[str, list[int]]:
    """Group the entries by file, and those of files with few frames by the nearest folder that has enough."""
    by_path: dict[Path, list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        by_path[entry.file].append(number)
    for depth in range(max(len(path.parts) for path in by_path), 0, -1):
        for path in [path for path in by_path if len(path.parts) == depth]:
            if len(by_path[path]) < energy_check.MIN_FRAMES:
                by_path[path.parent] += by_path.pop(path)
    return {str(path): numbers for path, numbers in by_path.items()}


def _of_property(entries: Sequence[Entry]) -> Finding:
    values = np.array([entry.frame.energy for entry in entries])
    far = energy_check.far_out(values, float(np.ptp(values)) / 100)
    places = [f"{entries[number].place}: {values[number]:.4g}" for number in np.flatnonzero(far).tolist()]
    return Finding("some targets are outliers", "Check them.", places=places)


def _of_energies(entries: Sequence[Entry]) -> Iterator[Finding]:
    frames, files = [entry.frame for entry in entries], _by_file(entries)
    excess, groups, names = energy_check.excess_energies(frames), np.zeros(len(frames), dtype=int), list(files)
    for group, numbers in enumerate(files.values()):
        groups[numbers] = group
    shifted = Finding(
        "some files have an energy offset",
        "Check that all share a code, functional, pseudopotentials and unit, unless they hold other phases or isomers.",
    )
    for group, (offset, other) in energy_check.offsets(frames, excess, groups).items():
        first = entries[files[names[group]][0]].place
        shifted.places.append(f"{names[group]}: {offset:+.3g} eV per atom against {names[other]}, from {first} on")
        excess[groups == group] -= offset
    excess -= np.median(excess)
    far = np.flatnonzero(energy_check.far_out(excess, least_spread=0.02))
    places = [
        f"{entries[each].place}: {excess[each]:+.3g} eV per atom" for each in far[np.argsort(-np.abs(excess[far]))]
    ]
    yield from (shifted, Finding("some energies are outliers", CONVERGED, places=places))
    yield from _of_signs_and_units(entries, files)


def _of_derivatives(entries: Sequence[Entry]) -> Iterator[Finding]:
    for label, plural, unit, least in (("forces", "forces", "eV/Å", 3.0), ("stress", "stresses", "eV/Å³", 0.2)):
        having = [entry for entry in entries if getattr(entry.frame, label) is not None]
        if not having:
            continue
        sizes = np.array([np.abs(getattr(entry.frame, label)).max() for entry in having])
        typical = np.array([np.abs(getattr(entry.frame, label)).mean() for entry in having])
        large = Finding(
            f"the {plural} of some files are too large for {unit}",
            "Name their unit, as in units=kcal/mol or units=GPa.",
        )
        for name, numbers in _by_file(having).items():
            if (size := np.median(typical[numbers])) > IMPLAUSIBLE[label]:
                large.places.append(f"{name}: typically {size:.3g}, from {having[numbers[0]].place} on")
                sizes[numbers] = 0
        far = np.flatnonzero(energy_check.far_out(sizes, least) & (sizes > np.median(sizes)))
        places = [f"{having[each].place}: {sizes[each]:.3g} {unit}" for each in far[np.argsort(-sizes[far])]]
        yield from (large, Finding(f"some {plural} are outliers", CONVERGED, places=places))


def _of_signs_and_units(entries: Sequence[Entry], files: Mapping[str, list[int]]) -> Iterator[Finding]:
    findings = {
        "forces": Finding(
            "some forces disagree with the energies",
            "Correct them, or say so with units=, as in units=Hartree,Bohr or units=-eV/Ang.",
        ),
        "stress": Finding(
            "some stresses disagree with the energies",
            "Tension is positive. Correct them, or say so with units=, as in units=-kbar.",
        ),
    }
    for rank, (name, numbers) in enumerate(sorted(files.items(), key=lambda item: -len(item[1]))):
        frames = [entries[number].frame for number in numbers]
        factors = derivatives.from_nearby_frames(frames)
        wanted = {label for label in findings if any(getattr(frame, label) is not None for frame in frames)}
        if wanted - factors.keys() and rank < MAX_FITTED_FILES:
            factors = derivatives.from_pair_potential(frames) | factors
        for label, factor in factors.items():
            if factor.is_wrong:
                shown = " and ".join(entries[numbers[each]].place for each in factor.frames)
                where = f"as between {shown}" if shown else f"over its frames, from {entries[numbers[0]].place} on"
                findings[label].places.append(f"{name}: {_in_words(label, factor)}, {where}")
    yield from findings.values()


def _in_words(label: str, factor: derivatives.Factor) -> str:
    size, words = abs(factor.value), ["the sign is opposite"] * (factor.value < 0)
    if factor._replace(value=size).is_wrong:
        amount = f"{1 / size:.2g} times too large" if size < 1 else f"{size:.2g} times too small"
        words.append(f"the unit differs (about {amount}; nearest to {mistaken_for(label, size)})")
    return " and ".join(words)
