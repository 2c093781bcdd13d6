"""Running the checks on a user's data, and reporting what they find."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from nnet.arithmetic import ceil_div
from nnet.datasets.atoms.checks import derivatives
from nnet.datasets.atoms.checks.energies import MIN_FRAMES, excess_energies, find_offsets, is_outlier
from nnet.datasets.atoms.checks.frames import (
    WEIGHTED,
    close_atoms,
    non_finite_label,
    seems_in_nanometres,
    with_counted_labels,
    zeroed_forces,
)
from nnet.datasets.atoms.fields import field_in, head_in
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.metadata import names_total
from nnet.datasets.atoms.splits import bonded_elements, geometry_key
from nnet.datasets.atoms.units import mistaken_for
from nnet.errors import UserError
from nnet.geometry.neighbours import check_geometry

log = logging.getLogger(__name__)

MAX_NAMED = 5  # places of a finding, on the screen
MAX_PROBED = 5  # frames of a file, for its unit of length
MAX_STATES = 20  # heads and values of extra inputs, within each of which energies are compared
MAX_FITTED_FILES = 20  # a pair potential is fitted to this many of the largest files
# No data of interest have these as their typical size. They are in eV/Å and eV/Å³.
IMPLAUSIBLE = {"forces": 10.0, "stress": 2.0}
CONVERGED = "Check that those calculations converged."


class LocatedFrame(NamedTuple):
    frame: Frame
    file: Path
    origin: str  # the file and frame, in words


@dataclass
class Finding:
    """One kind of problem, what to do about it, and the files or frames that have it."""

    title: str
    cure: str
    stops: bool = False  # whether it is an error, and not a warning
    places: list[str] = field(default_factory=list)

    def text(self, limit: int | None) -> str:
        if self.stops and len(self.places) == 1:
            return f"{self.title}: {self.places[0]}. {self.cure}"
        lines = [f"  {origin}" for origin in self.places[:limit]]
        if len(lines) < len(self.places):
            lines.append(f"  and {len(self.places) - len(lines)} more")
        return "\n".join([f"{self.title}. {self.cure}", *lines])


def to_check(indices: np.ndarray | range, limit: int, role: str) -> np.ndarray:
    """Choose at most `limit` of a set's frames."""
    if len(indices) <= limit:
        return np.asarray(indices)
    log.info("Checking %s of the %s %s frames.", f"{limit:,}", f"{len(indices):,}", role)
    # Runs of ten frames keep the neighbours that the check of forces against energies needs.
    starts = np.arange(limit // 10) * len(indices) // (limit // 10)
    return np.concatenate([indices[start : start + 10] for start in starts.tolist()])


def check(
    splits: Mapping[str, Sequence[LocatedFrame]],
    required: Collection[str],
    is_property: bool,
    whole_training_set: bool,
    advisory: bool = False,
) -> None:
    """Warn of what is suspect, and refuse what cannot be trained on. The first split is the training set.

    `required` labels must be on every frame. Its other names are the model's extra inputs.
    With `is_property`, the scalar label is not an energy, and has no
    derivatives to check. `whole_training_set` says that all training frames are here, and not a sample of them.
    An `advisory` check is for a dataset without `drop`: it only warns, and leaves any refusal to the model.
    """
    entries = [each._replace(frame=with_counted_labels(each.frame)) for split in splits.values() for each in split]
    in_nanometres, entries = _of_length_units(entries)
    inputs = [name for name in required if name not in WEIGHTED]
    required = [name for name in required if name in WEIGHTED]
    findings, sound = _of_single_frames(entries, required, is_property, can_drop=not advisory)
    findings += [in_nanometres, *_of_splits(splits, whole_training_set), _of_charge_and_spin(sound, inputs)]
    labelled = [entry for entry in sound if entry.frame.scalar_label is not None and bonded_elements(entry.frame).any()]
    if not is_property:
        findings += _of_derivatives(sound)
    if labelled:
        findings += [_of_property(labelled)] if is_property else _of_each_state(labelled, inputs)
    findings = [finding for finding in findings if finding.places]
    counts = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    log.info("Checked %s frames: %s finding%s.", counts, len(findings) or "no", "" if len(findings) == 1 else "s")
    _announce_zero_weights(entries, is_property)
    for finding in findings:
        finding.stops &= not advisory
        if not finding.stops:
            log.warning(finding.text(MAX_NAMED))
            if len(finding.places) > MAX_NAMED:
                log.debug(finding.text(None))
    if stopping := [finding.text(2 * MAX_NAMED) for finding in findings if finding.stops]:
        raise UserError("\n".join(stopping))


def _announce_zero_weights(entries: Sequence[LocatedFrame], is_property: bool) -> None:
    plurals = ["targets"] if is_property else ["energies", "sets of forces", "stresses"]
    counts = [
        f"{sum(getattr(each.frame, WEIGHTED[column]) is not None for each in entries):,} of {len(entries):,} {plural}"
        for column, plural in enumerate(plurals)
        if not all(each.frame.weights[column] for each in entries)
    ]
    if counts:
        log.info("Some labels have a weight of 0. In the checked frames, %s count.", " and ".join(counts))


def _of_length_units(entries: Sequence[LocatedFrame]) -> tuple[Finding, list[LocatedFrame]]:
    """Find the files whose lengths are in nm, by a few frames of each. Return also the entries of the other files."""
    finding = Finding(
        "some lengths are about ten times too small for Å",
        "If they are in nm, pass units=nm, or units=kJ/mol,nm if the energies are in kJ/mol.",
        stops=True,
    )
    files: dict[Path, list[LocatedFrame]] = defaultdict(list)
    for entry in entries:
        if len(entry.frame.numbers) > 2 or entry.frame.pbc.any():
            files[entry.file].append(entry)
    refused = set()
    for file, own in files.items():
        probed = own[:: ceil_div(len(own), MAX_PROBED)]
        if len(small := [each for each in probed if seems_in_nanometres(each.frame)]) > len(probed) / 2:
            finding.places.append(f"from {small[0].origin} on")
            refused.add(file)
    return finding, [entry for entry in entries if entry.file not in refused]


def _of_single_frames(
    entries: Sequence[LocatedFrame], required: Collection[str], is_property: bool, can_drop: bool
) -> tuple[list[Finding], list[LocatedFrame]]:
    """Return the findings, and the entries that can be trained on."""
    leave_out = "pass drop=true" if can_drop else "remove those frames"
    correct = "Correct them, or pass drop=true to leave them out." if can_drop else "Correct or remove those frames."
    geometry = Finding("some geometries are impossible", correct, stops=True)
    finite = Finding("some labels are not finite", correct, stops=True)
    naming = "target=" if is_property else "energy_key= and forces_key="
    masking = "pass missing=mask. drop=true leaves out frames that have none" if can_drop else leave_out
    absent = Finding("some labels are missing", f"Name them with {naming}, or {masking}.", stops=True)
    close = Finding("some atoms overlap", "Check those calculations, unless they are meant to teach repulsion.")
    zeroed = Finding(
        "some forces were zeroed, as a constraint does",
        "Write the true forces (apply_constraint=False in ASE). Only atoms marked as fixed are left out of the loss.",
    )
    unconverged = Finding(
        "some electronic steps did not converge",
        f"Run those calculations again with a higher limit on SCF iterations, or {leave_out}.",
    )
    sound = []
    for entry in entries:
        frame, _, origin = entry
        try:
            if pair := close_atoms(frame):
                check_geometry(frame.positions, frame.cell.astype(float), frame.pbc, derivatives.PAIR_CUTOFF)
                close.places.append(f"{origin}: {pair}")
        except UserError as error:
            geometry.places.append(f"{origin}: {str(error).partition('. ')[0]}")
            continue
        if label := non_finite_label(frame, is_property):
            finite.places.append(f"{origin}: {label}")
            continue
        sound.append(entry)
        if frame.unconverged:
            unconverged.places.append(origin)
        for label in required:
            counts = frame.weights[WEIGHTED.index(label)] and not (label == "forces" and len(frame.numbers) == 1)
            if counts and getattr(frame, label) is None:
                name = "target" if is_property else label
                absent.places.append(f"{origin}: no {name}. It has {frame.other_keys or 'no other keys'}")
        if not is_property and (count := zeroed_forces(frame)):
            zeroed.places.append(f"{origin}: on {count} of {len(frame.numbers)} atoms")
    return [geometry, finite, absent, close, unconverged, zeroed], sound


def _of_splits(splits: Mapping[str, Sequence[LocatedFrame]], whole_training_set: bool) -> Iterator[Finding]:
    """Find held-out frames that training has too, and elements that training lacks."""
    (_, training), *held_out = splits.items()
    origins = {geometry_key(entry.frame): entry.origin for entry in training if len(entry.frame.numbers) > 1}
    known = np.any([bonded_elements(entry.frame) for entry in training], axis=0)
    if not whole_training_set:  # an element may be in the frames that were not read, so the model checks instead
        known[:] = True
    for name, entries in held_out:
        shared = Finding(f"some {name} frames are training frames too", "Remove them, or the error will look too low.")
        unseen = Finding(f"some elements occur only in {name}", "Train on some, or pass drop=true.", stops=True)
        for frame, _, origin in entries:
            if twin := origins.get(geometry_key(frame)):
                shared.places.append(f"{origin} is {twin}")
            if new := sorted(set(frame.numbers[~known[frame.numbers]].tolist())):
                unseen.places.append(f"{origin}: {', '.join(chemical_symbols[number] for number in new)}")
        yield from (shared, unseen)


def _of_charge_and_spin(entries: Sequence[LocatedFrame], inputs: Collection[str]) -> Finding:
    """Find whether frames differ in what the network is not told. A frame that states no charge is neutral."""
    origins: dict[str, dict[float, list[str]]] = {"charge": defaultdict(list), "spin": defaultdict(list)}
    for frame, _, origin in entries:
        origins["charge"][round(frame.charge or 0, 2)].append(origin)
        if frame.spin is not None and len(frame.numbers) > 1:  # an isolated atom has a spin of its own
            origins["spin"][round(abs(frame.spin))].append(origin)  # a metal's moment wavers from frame to frame
    varying = {name: values for name, values in origins.items() if len(values) > 1 and not names_total(inputs, name)}
    return Finding(
        f"the {' and '.join(varying)} {'vary' if len(varying) > 1 else 'varies'} between frames",
        "The model sees only elements and positions, so it cannot tell such frames apart. "
        f"Pass extra_inputs={','.join([*inputs, *varying])}, unless the state follows from the structure.",
        places=[
            f"{name} {value:g}: {len(own):,} of {len(entries):,} frames, such as {own[0]}"
            for name, values in varying.items()
            for value, own in sorted(values.items(), key=lambda item: -len(item[1]))
        ],
    )


def _by_file(entries: Sequence[LocatedFrame]) -> dict[str, list[int]]:
    """Group the entries by file, and those of files with few frames by the nearest folder that has enough."""
    by_path: dict[Path, list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        by_path[entry.file].append(number)
    for depth in range(max(len(path.parts) for path in by_path), 0, -1):
        for path in [path for path in by_path if len(path.parts) == depth]:
            if len(by_path[path]) < MIN_FRAMES:
                by_path[path.parent] += by_path.pop(path)
    return {str(path): numbers for path, numbers in by_path.items()}


def _of_property(entries: Sequence[LocatedFrame]) -> Finding:
    targets = np.array([entry.frame.scalar_label for entry in entries])
    outliers = is_outlier(targets, float(np.ptp(targets)) / 100)
    places = [f"{entries[number].origin}: {targets[number]:.4g}" for number in np.flatnonzero(outliers).tolist()]
    return Finding("some targets are outliers", "Check them.", places=places)


def _of_each_state(entries: Sequence[LocatedFrame], inputs: Collection[str]) -> list[Finding]:
    """Compare only the energies of frames with the same head and inputs. With very many of those, compare none."""
    states: dict[tuple[str | None, ...], list[LocatedFrame]] = defaultdict(list)
    for entry in entries:
        states[head_in(entry.frame), *(str(field_in(entry.frame, name)) for name in inputs)].append(entry)
    merged: dict[str, Finding] = {}
    for own in states.values() if len(states) <= MAX_STATES else ():
        for finding in _of_energies(own):
            merged.setdefault(finding.title, replace(finding, places=[])).places += finding.places
    return list(merged.values())


def _of_energies(entries: Sequence[LocatedFrame]) -> Iterator[Finding]:
    frames = [entry.frame for entry in entries]
    files = _by_file(entries)
    excess = excess_energies(frames)
    groups = np.zeros(len(frames), dtype=int)
    names = list(files)
    for group, numbers in enumerate(files.values()):
        groups[numbers] = group
    shifted = Finding(
        "some files have an energy offset",
        "Check that all share a code, functional, pseudopotentials and unit, unless they hold other phases or isomers.",
    )
    for group, (offset, other) in find_offsets(frames, excess, groups).items():
        first = entries[files[names[group]][0]].origin
        shifted.places.append(f"{names[group]}: {offset:+.3g} eV per atom against {names[other]}, from {first} on")
        excess[groups == group] -= offset
    excess -= np.median(excess)
    outliers = np.flatnonzero(is_outlier(excess, least_spread=0.02))
    places = [
        f"{entries[each].origin}: {excess[each]:+.3g} eV per atom"
        for each in outliers[np.argsort(-np.abs(excess[outliers]))]
    ]
    yield from (shifted, Finding("some energies are outliers", CONVERGED, places=places))
    yield from _of_signs_and_units(entries, files)


def _of_derivatives(entries: Sequence[LocatedFrame]) -> Iterator[Finding]:
    """Find forces and stresses that are too large, in whole files and in single frames."""
    for label, plural, unit, least_spread in (("forces", "forces", "eV/Å", 3.0), ("stress", "stresses", "eV/Å³", 0.2)):
        labelled = [entry for entry in entries if getattr(entry.frame, label) is not None]
        if not labelled:
            continue
        sizes = np.array([np.abs(getattr(entry.frame, label)).max() for entry in labelled])
        typical = np.array([np.abs(getattr(entry.frame, label)).mean() for entry in labelled])
        large = Finding(
            f"the {plural} of some files are too large for {unit}",
            "Name their unit, as in units=kcal/mol or units=GPa.",
        )
        for name, numbers in _by_file(labelled).items():
            if (size := np.median(typical[numbers])) > IMPLAUSIBLE[label]:
                large.places.append(f"{name}: typically {size:.3g}, from {labelled[numbers[0]].origin} on")
                sizes[numbers] = 0
        outliers = np.flatnonzero(is_outlier(sizes, least_spread) & (sizes > np.median(sizes)))
        places = [
            f"{labelled[each].origin}: {sizes[each]:.3g} {unit}" for each in outliers[np.argsort(-sizes[outliers])]
        ]
        yield from (large, Finding(f"some {plural} are outliers", CONVERGED, places=places))


def _of_signs_and_units(entries: Sequence[LocatedFrame], files: Mapping[str, list[int]]) -> Iterator[Finding]:
    """Find the files whose forces or stresses are not the derivatives of their energies."""
    findings = {
        "forces": Finding(
            "some forces disagree with the energies",
            "Correct them, or say so with units=, as in units=Hartree,Bohr or units=-eV/Ang.",
        ),
        "stress": Finding(
            "some stresses disagree with the energies",
            "Tension is positive. Correct them, or say so with units=, as in units=-eV/Ang^3 or units=-kbar.",
        ),
    }
    for size_rank, (name, numbers) in enumerate(sorted(files.items(), key=lambda item: -len(item[1]))):
        frames = [entries[number].frame for number in numbers]
        if any(frame.relaxed_positions is not None for frame in frames):  # the energy is that of another geometry
            continue
        factors = derivatives.from_nearby_frames(frames)
        wanted = {label for label in findings if any(getattr(frame, label) is not None for frame in frames)}
        if wanted - factors.keys() and size_rank < MAX_FITTED_FILES:
            factors = derivatives.from_pair_potential(frames, factors.get("forces")) | factors
        for label, factor in factors.items():
            if factor.is_wrong:
                shown = " and ".join(entries[numbers[each]].origin for each in factor.frames)
                where = f"as between {shown}" if shown else f"over its frames, from {entries[numbers[0]].origin} on"
                findings[label].places.append(f"{name}: {_in_words(label, factor)}, {where}")
    yield from findings.values()


def _in_words(label: str, factor: derivatives.Factor) -> str:
    size = abs(factor.value)
    words = ["the sign is opposite"] if factor.value < 0 else []
    if factor._replace(value=size).is_wrong:
        amount = f"{1 / size:.2g} times too large" if size < 1 else f"{size:.2g} times too small"
        words.append(f"the unit differs (about {amount}; nearest to {mistaken_for(label, size)})")
    return " and ".join(words) + (" if the forces are right" if factor.against_forces else "")
