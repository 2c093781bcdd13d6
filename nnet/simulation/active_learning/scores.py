"""A committee's errors on the held-out frames, and the report's sections on them."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from nnet.inference.html import Section, grade, panels
from nnet.simulation.active_learning.exploration import Members, force_spreads
from nnet.simulation.active_learning.store import Store, read_frames, read_json

GOOD_CORRELATION = 0.5
POOR_CORRELATION = 0.25
BINS = 10


def score(members: Members, held_out: Path) -> dict[str, Any]:
    """`errors` and `spreads` are lengths of vectors, one for each atom. All is in eV and Å."""
    committee = members.calculator()
    frames = read_frames(held_out)
    errors = np.concatenate([committee.get_forces(each) - each.get_forces() for each in frames])
    energies = [(committee.get_potential_energy(each) - each.get_potential_energy()) / len(each) for each in frames]
    return {
        "energy_mae_per_atom": float(np.abs(energies).mean()),
        "forces_mae": float(np.abs(errors).mean()),
        "errors": np.linalg.norm(errors, axis=1).round(6).tolist(),
        "spreads": np.concatenate([force_spreads(committee, each) for each in frames]).round(6).tolist(),
    }


def sections(store: Store) -> list[Section]:
    rounds = [scores for number in range(len(store.rounds()) + 1) if (scores := read_json(store.round(number).scores))]
    return [_progress(rounds), _calibration(rounds[-1])] if rounds else []


def _progress(rounds: list[dict[str, Any]]) -> Section:
    labels = [each["labels"] for each in rounds]
    errors, spreads = ([1000 * np.mean(each[name]) for each in rounds] for name in ("errors", "spreads"))
    energies = [1000 * each["energy_mae_per_atom"] for each in rounds]
    figure, (forces, energy) = panels(2)
    forces.plot(labels, errors, "o-", label="error")
    forces.plot(labels, spreads, "o--", label="spread")
    forces.set(xlabel="training labels", ylabel="mean per atom, meV/Å", title="forces", ylim=0)
    forces.legend(frameon=False)
    energy.plot(labels, energies, "o-")
    energy.set(xlabel="training labels", ylabel="MAE, meV per atom", title="energy", ylim=0)
    table = [["round", "training labels", "force error, meV/Å", "spread, meV/Å", "trajectories stopped early"]]
    for each, error, spread in zip(rounds, errors, spreads, strict=True):
        stopped = f"{each['stopped']} of {each['trajectories']}"
        table.append([str(each["round"]), str(each["labels"]), f"{error:.1f}", f"{spread:.1f}", stopped])
    finding = f"The committee's force error is {errors[-1]:.1f} meV/Å with {labels[-1]} labels"
    finding += f", and was {errors[0]:.1f} with {labels[0]}." if len(rounds) > 1 else "."
    last = rounds[-1]
    if last["stopped"]:
        finding += f" In its last round, {last['stopped']} of {last['trajectories']} trajectories stopped early."
        finding += " Raise labels=, and go on with --load_last."
    rule = (
        "Each round's committee is scored on the held-out frames, by the length of an atom's force error. Members "
        "train briefly, so the final model's errors, below, are usually lower. "
        "Passes if the last round's trajectories all ran to their end."
    )
    return Section(
        "labels", "Error against labels", "caution" if last["stopped"] else "pass", finding, rule, figure, table
    )


def _calibration(scores: dict[str, Any]) -> Section:
    errors, spreads = (1000 * np.array(scores[name]) for name in ("errors", "spreads"))
    correlation = float(spearmanr(spreads, errors).statistic)
    groups = np.array_split(np.argsort(spreads), min(BINS, len(spreads)))
    figure, (axes,) = panels(1)
    axes.loglog(spreads, errors, ".", alpha=0.3, markersize=3, label="atoms")
    means = [(spreads[group].mean(), errors[group].mean()) for group in groups]
    axes.plot(*zip(*means, strict=True), "o-", color="C1", markersize=4, label="means of tenths")
    axes.axline((1, 1), (10, 10), color="0.6", linewidth=0.8)
    axes.set(xlabel="spread, meV/Å", ylabel="force error, meV/Å")
    axes.legend(frameon=False)
    finding = (
        f"The rank correlation of an atom's spread with its force error is {correlation:.2f}. "
        f"The error is {errors.mean() / spreads.mean():.2g} times the spread on average."
    )
    rule = (
        f"Passes above {GOOD_CORRELATION}. It is measured with the committee of round {scores['round']}, "
        f"on {len(errors):,} held-out atoms. On the grey line, the error equals the spread."
    )
    verdict = grade(-correlation, -GOOD_CORRELATION, -POOR_CORRELATION)
    return Section("spread", "Spread against error", verdict, finding, rule, figure)
