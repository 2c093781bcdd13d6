"""The sections of a report on the errors against labelled frames."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase.data import chemical_symbols
from ase.units import GPa

from nnet.inference.html import SEVERITY, Section, Verdict, grade, panels

GOOD_FORCES = 0.15  # of the mean absolute force
POOR_FORCES = 0.3  # of the mean absolute force
GOOD_ENERGY = 0.01  # eV per atom
GOOD_RELATIVE_ENERGY = 0.1  # of the error of the per-element references alone
GOOD_STRESS = 0.003  # eV/Å³, about half a GPa
GOOD_RELATIVE_STRESS = 0.15  # of the mean absolute stress
GOOD_EXTRA = 0.2  # of the error of an extra target's trivial guess
POOR_EXTRA = 0.8
STANDS_OUT = 3  # times the overall error, for an element or a config_type
FAR_OUT = 8  # times the typical error, for a frame
WORST_LISTED = 10
MAX_GROUPS = 120
MAX_POINTS = 20_000
DIVERGED = "Check whether training diverged, and whether those frames have overlapping atoms."


class ComparedFrame(NamedTuple):
    """One frame's labels and predictions. Row 0 of each array is the label, and row 1 the prediction.

    The second axis is empty for a label that the frame lacks.
    """

    dataset: str
    origin: str
    config_type: str
    atoms: int
    numbers: np.ndarray  # of the atoms in `forces`
    energy: np.ndarray  # [2, 1], in eV per atom, less the references
    forces: np.ndarray  # [2, free atoms, 3]
    stress: np.ndarray  # [2, 9]
    fields: Mapping[str, np.ndarray] = {}  # the extra targets that it has, [3, values]. Row 2 is the trivial guess


def _joined(frames: Sequence[ComparedFrame], name: str) -> np.ndarray:
    return np.concatenate([getattr(frame, name) for frame in frames], axis=1)


def _mae(pairs: np.ndarray) -> float:
    """Return NaN for no data. A prediction that is not finite gives infinity, so that it is the worst of any."""
    if not pairs.size:
        return np.nan
    return float(np.abs(pairs[1] - pairs[0]).mean()) if np.isfinite(pairs).all() else np.inf


def _is_finite(frame: ComparedFrame) -> bool:
    return all(np.isfinite(pairs).all() for pairs in (frame.energy, frame.forces, frame.stress))


def _relative_mae(pairs: np.ndarray) -> float:
    """Return the MAE as a fraction of the MAE of predicting zero."""
    return _mae(pairs) / max(float(np.abs(pairs[0]).mean()), 1e-12) if pairs.size else np.nan


def _milli(value: float) -> str:
    """Format a value in thousandths of its unit. NaN, for no data, gives an empty cell."""
    return "" if np.isnan(value) else f"{1000 * value:.{1 if value > 1e-3 else 2}f}"


def _thinned(pairs: np.ndarray) -> np.ndarray:
    """Of very many points, keep all of the worst, and ever fewer of the better ones."""
    if pairs.shape[1] <= MAX_POINTS:
        return pairs
    kept = np.unique(np.geomspace(1, pairs.shape[1], MAX_POINTS).astype(int)) - 1
    return pairs[:, np.argsort(-np.abs(pairs[1] - pairs[0]))[kept]]


def _plot_parity(axes: Any, pairs: np.ndarray, title: str, unit: str) -> None:
    axes.axline((pairs[0, 0],) * 2, slope=1, color="0.6", linewidth=0.8)
    axes.plot(*_thinned(pairs), ".", markersize=3, alpha=0.6)
    axes.set(title=title, xlabel=f"label, {unit}")
    axes.locator_params(nbins=5)


def parity(frames: Sequence[ComparedFrame]) -> Section:
    """Plot the predictions against the labels, and judge the overall errors."""
    units = {"energy": "eV per atom", "forces": "eV/Å", "stress": "eV/Å³"}
    joined = {name: _joined(frames, name) for name in units}
    pairs = {name: each.reshape(2, -1) for name, each in joined.items() if each.size}
    if not pairs:
        return Section("parity", "Accuracy", "skipped", "These frames have no labels.")
    figure, all_axes = panels(len(pairs))
    rows = [["", "MAE", "RMSE", "largest", "unit", "MAE against the trivial guess"]]
    for axes, (name, both) in zip(all_axes, pairs.items(), strict=True):
        _plot_parity(axes, both, "energy, less the references" if name == "energy" else name, units[name])
        for dataset in dict.fromkeys(frame.dataset for frame in frames):
            own = _joined([frame for frame in frames if frame.dataset == dataset], name)
            if own.size:
                figures = _mae(own), np.sqrt(np.mean((own[1] - own[0]) ** 2)), np.abs(own[1] - own[0]).max()
                rows.append(
                    [f"{name}, {dataset}", *map(_milli, figures), f"m{units[name]}", f"{_relative_mae(own):.1%}"]
                )
    all_axes[0].set_ylabel("prediction")

    sentences = []
    verdicts: list[Verdict] = []
    if "forces" in pairs:
        relative = _relative_mae(pairs["forces"])
        sentences.append(f"Forces are off by {_milli(_mae(pairs['forces']))} meV/Å, {relative:.1%} of their size.")
        verdicts.append(grade(relative, GOOD_FORCES, POOR_FORCES))
    if "energy" in pairs:
        energy = pairs["energy"]
        sentences.append(f"Energies are off by {_milli(_mae(energy))} meV per atom.")
        is_good = _mae(energy) < GOOD_ENERGY or _relative_mae(energy) < GOOD_RELATIVE_ENERGY
        verdicts.append("pass" if is_good else "caution")
    if "stress" in pairs:
        stress = pairs["stress"]
        sentences.append(f"Stress is off by {_milli(_mae(stress))} meV/Å³, or {_mae(stress) / GPa:.2g} GPa.")
        is_good = _mae(stress) < GOOD_STRESS or _relative_mae(stress) < GOOD_RELATIVE_STRESS
        verdicts.append("pass" if is_good else "caution")
    verdict: Verdict = max(verdicts, key=SEVERITY.index, default="pass")
    if not all(map(_is_finite, frames)):
        verdict = "fail"
        sentences = ["Some predictions are not finite.", DIVERGED]
    elif verdict != "pass":
        sentences.append("Train longer, at a larger size, or on more frames.")
    rule = (
        f"Passes with forces within {GOOD_FORCES:.0%} (fails beyond {POOR_FORCES:.0%}), energies within "
        f"{1000 * GOOD_ENERGY:.0f} meV per atom or {GOOD_RELATIVE_ENERGY:.0%}, and stress within "
        f"{1000 * GOOD_STRESS:.0f} meV/Å³ or {GOOD_RELATIVE_STRESS:.0%}. The trivial guess is zero forces, zero "
        "stress and an energy per element."
    )
    return Section("parity", "Accuracy", verdict, " ".join(sentences), rule, figure, rows)


def extra_parity(frames: Sequence[ComparedFrame], names: Sequence[str]) -> Section:
    """Plot the extra targets against their labels, and judge each by the error of its trivial guess."""
    title = "Extra targets"
    rows_by_name = {name: [frame.fields[name] for frame in frames if name in frame.fields] for name in names}
    values = {name: np.concatenate(rows, axis=1) for name, rows in rows_by_name.items() if rows}
    if not values:
        return Section("extra_targets", title, "skipped", f"These frames have no {' or '.join(names)}.")
    figure, all_axes = panels(len(values))
    rows = [["", "MAE", "RMSE", "largest", "MAE against the trivial guess"]]
    relative = {}
    for axes, (name, (label, predicted, trivial)) in zip(all_axes, values.items(), strict=True):
        pairs = np.array([label, predicted])
        _plot_parity(axes, pairs, name, "in the files' unit")
        # Where the elements alone give the label, the error is judged against the label's own spread.
        relative[name] = _mae(pairs) / max(_mae(np.array([label, trivial])), 0.01 * label.std(), 1e-12)
        figures = _mae(pairs), np.sqrt(np.mean((predicted - label) ** 2)), np.abs(predicted - label).max()
        rows.append([name, *(f"{each:.3g}" for each in figures), f"{relative[name]:.1%}"])
    all_axes[0].set_ylabel("prediction")
    verdict = grade(max(relative.values()), GOOD_EXTRA, POOR_EXTRA)
    finding = f"Of the trivial guess's error, {', '.join(f'{name} has {x:.1%}' for name, x in relative.items())}."
    if verdict != "pass":
        finding += " Train longer, or raise extra_weight=."
    rule = (
        f"Passes within {GOOD_EXTRA:.0%}, and fails beyond {POOR_EXTRA:.0%}. The trivial guess is an element's mean "
        "for a number per atom, the mean or a sum over elements for a number per structure, and zero for a vector."
    )
    return Section("extra_targets", title, verdict, finding, rule, figure, rows)


def by_element(frames: Sequence[ComparedFrame]) -> Section:
    forces = _joined(frames, "forces")
    numbers = np.concatenate([frame.numbers for frame in frames])
    groups = {chemical_symbols[number]: forces[:, numbers == number] for number in np.unique(numbers)}
    rows = [[name, f"{x.shape[1]:,}", _milli(_mae(x)), f"{_relative_mae(x):.1%}"] for name, x in groups.items()]
    header = ["element", "atoms", "force MAE, meV/Å", "of their size"]
    broken = [name for name, pairs in groups.items() if not np.isfinite(pairs).all()]
    return _of_groups("elements", "element", groups, broken, [header, *rows])


def by_config_type(frames: Sequence[ComparedFrame]) -> Section:
    if not any(frame.config_type for frame in frames):
        return Section("config_types", "Errors by config_type", "skipped", "These frames have no config_type.")
    members = defaultdict(list)
    for frame in frames:
        members[frame.config_type or "(none)"].append(frame)
    groups = {name: _joined(each, "forces") for name, each in members.items()}
    rows = [["config_type", "frames", "energy, meV/atom", "forces, meV/Å", "stress, meV/Å³"]]
    for name in sorted(members, key=lambda name: -np.nan_to_num(_mae(groups[name])))[:MAX_GROUPS]:
        errors = (_milli(_mae(_joined(members[name], label))) for label in ("energy", "forces", "stress"))
        rows.append([name, f"{len(members[name]):,}", *errors])
    broken = [name for name, each in members.items() if not all(map(_is_finite, each))]
    return _of_groups("config_types", "config_type", groups, broken, rows)


def _of_groups(
    name: str, kind: str, groups: Mapping[str, np.ndarray], broken: Sequence[str], rows: Sequence[Sequence[str]]
) -> Section:
    """Judge whether any group's force error stands out from the overall one. `broken` groups fail."""
    groups = {key: forces for key, forces in groups.items() if forces.size}
    title = f"Errors by {kind}"
    if broken:
        finding = f"Predictions are not finite for {', '.join(broken[:WORST_LISTED])}. {DIVERGED}"
        return Section(name, title, "fail", finding, table=rows)
    if not groups:
        return Section(name, title, "skipped", "These frames have no forces.", table=rows if len(rows) > 1 else [])
    worst = max(groups, key=lambda key: _mae(groups[key]))
    overall = _mae(np.concatenate(list(groups.values()), axis=1))
    weak = [key for key, x in groups.items() if _mae(x) > STANDS_OUT * overall and _relative_mae(x) > GOOD_FORCES]
    finding = f"No {kind} stands out. The largest force error is {worst}'s, at {_milli(_mae(groups[worst]))} meV/Å."
    if weak:
        finding = f"Forces are much worse for {', '.join(weak[:WORST_LISTED])}. Add training frames of that kind."
    rule = f"One stands out at {STANDS_OUT} times the overall error, if that is over {GOOD_FORCES:.0%} of its forces."
    return Section(name, title, "caution" if weak else "pass", finding, rule, table=rows)


def worst_frames(frames: Sequence[ComparedFrame]) -> Section:
    label = "forces" if any(frame.forces.size for frame in frames) else "energy"
    labelled = [frame for frame in frames if getattr(frame, label).size or not _is_finite(frame)]
    frames = sorted(labelled, key=lambda frame: -_mae(getattr(frame, label)) if _is_finite(frame) else -np.inf)
    if not frames:
        return Section("worst", "Worst frames", "skipped", "These frames have no labels.")
    errors = np.array([_mae(getattr(frame, label)) for frame in frames])
    rows = [["frame", "config_type", "atoms", "energy, meV/atom", "forces, meV/Å"]]
    rows += [
        [each.origin, each.config_type, str(each.atoms), _milli(_mae(each.energy)), _milli(_mae(each.forces))]
        for each in frames[:WORST_LISTED]
    ]
    if broken := sum(not _is_finite(frame) for frame in frames):
        finding = f"Predictions are not finite for {broken:,} of {len(frames):,} frames. {DIVERGED}"
        return Section("worst", "Worst frames", "fail", finding, table=rows)
    typical = max(float(np.quantile(errors, 0.75, method="lower")), 1e-6)
    finding = f"The worst frame has {errors[0] / typical:.1f} times the typical error."
    far = int((errors > FAR_OUT * typical).sum())
    if far:
        finding += f" {far} lie far out: check those calculations, or train on more like them."
    rule = f"A frame is far out at {FAR_OUT} times the typical error, which is the upper quartile."
    return Section("worst", "Worst frames", "caution" if far else "pass", finding, rule, table=rows)
