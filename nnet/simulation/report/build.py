"""`--mode report`: whether a potential can be trusted, as one page."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from nnet.console import Progress
from nnet.files import atomic_write, make_folder, write_json
from nnet.models.atoms import batch
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.writer import to_atoms
from nnet.simulation.calculator import Calculator
from nnet.simulation.report import errors as report_errors
from nnet.simulation.report import html, physics
from nnet.simulation.report.errors import Compared
from nnet.simulation.report.html import Section
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.data.sources import describe, open_source
from nnet.training.protocol import Dataset, device_of

log = logging.getLogger(__name__)

MAX_FRAMES = 2000  # of each set
MAX_PAIRS, PROBED = 12, 5
MD_STEPS, MAX_MD_ATOMS = 1000, 200


def write_report(
    model: ForceField,
    datasets: Mapping[str, Dataset],
    training: Section,
    about: Mapping[str, Any],
    folder: Path,
    md_steps: int,
) -> None:
    lines, samples = [f"{about['checkpoint']}, step {about['step']:,}"], list[Any]()
    frames: list[Compared] = []
    best = Path(about["checkpoint"]).with_name("best.ckpt")
    if best.exists() and (step := read_checkpoint(best)["step"]) != about["step"]:
        lines.append(f"nnet.Calculator opens this folder's best checkpoint, of step {step:,}. -i best reports on it.")
        log.info(lines[-1])
    for name, dataset in datasets.items():
        source = open_source(dataset, f"the dataset '{name}'")
        indices = source.subset(MAX_FRAMES).tolist()
        own = list(map(source.read, indices))
        samples += own
        frames += _compare(model, name, own)
        lines.append(f"{name}: {len(indices):,} of {source.size:,} frames from {describe(dataset)}")
    sections = [training, report_errors.parity(frames), report_errors.by_element(frames)]
    sections += [report_errors.by_config_type(frames), report_errors.worst_frames(frames)]
    sections += _probe(model, samples, md_steps)

    make_folder(folder, "Choose another with --callback_path.")
    with atomic_write(folder / "report.html") as file:
        file.write(html.render("Report on a potential", lines, sections).encode(errors="replace"))
    checks = {each.name: {"verdict": each.verdict, "finding": each.finding} for each in sections}
    write_json(folder / "report.json", {**about, "verdict": html.overall(sections), "checks": checks})
    log.info("\n%s\n", "\n".join(f"{each.verdict:8} {each.title}: {each.finding}" for each in sections))
    log.info("Wrote %s", folder / "report.html")


def _compare(model: ForceField, dataset: str, samples: Sequence[Any], batch_size: int = 4) -> Iterator[Compared]:
    references = model.normaliser.references.numpy(force=True)
    with Progress("predicting", len(samples), "frame") as progress:
        for start in range(0, len(samples), 25 * batch_size):
            some = samples[start : start + 25 * batch_size]
            for sample, row in zip(some, model.predict(some, batch_size), strict=True):
                numbers, free = batch.required(sample, "atomic_numbers"), batch.free_atoms(sample)
                labels = (batch.MASKED, "energy", "forces")
                energy, forces = (batch.wanted_label(sample, name, labels) for name in labels[1:])
                stress = batch.stress_of(sample) if "stress" in row else None
                trivial = references[numbers].sum() + float(model.normaliser.energy_shift)
                yield Compared(
                    dataset,
                    batch.origin_of(sample),
                    getattr(sample, "config_type", ""),
                    len(numbers),
                    numbers[free & (forces is not None)],
                    np.zeros((2, 0))
                    if energy is None
                    else (np.array([energy, [row["energy"]]]) - trivial) / len(numbers),
                    np.zeros((2, 0, 3)) if forces is None else np.array([forces[free], row["forces"][free]]),
                    np.zeros((2, 0))
                    if stress is None
                    else np.array([stress, voigt_6_to_full_3x3_stress(row["stress"])]).reshape(2, 9),
                )
            progress.update(len(some))


def _probe(model: ForceField, samples: Sequence[Any], md_steps: int) -> Iterator[Section]:
    pairs = Counter(
        pair
        for sample in samples
        for pair in combinations_with_replacement(np.unique(batch.required(sample, "atomic_numbers")).tolist(), 2)
    )
    precise = Calculator(model, device=device_of(model), dtype="float64")
    yield physics.dimers(precise, [pair for pair, _ in pairs.most_common(MAX_PAIRS)], model.network.cutoff)
    movable = [each for each in samples if batch.free_atoms(each).sum() > 1]
    if not movable:
        yield Section("dynamics", "Energy drift", "skipped", "No frame has two atoms that are free to move.")
        return
    smallest = min(len(each.pos) for each in movable)
    movable = [each for each in movable if len(each.pos) <= max(smallest, MAX_MD_ATOMS)]
    structures = [to_atoms(each, {}) for each in movable[:: -(-len(movable) // PROBED)]]
    yield physics.rotation(precise, structures)
    yield physics.gradient(precise, structures)
    if not md_steps:
        yield Section("dynamics", "Energy drift", "skipped", "--md_steps is 0.")
        return
    # A frame of typical size, and the calmest of those, is the likeliest to stay within what the model has seen.
    typical = np.median([len(each.pos) for each in movable])
    start = min((each for each in movable if len(each.pos) >= typical), key=_agitation)
    as_used = Calculator(model, device=device_of(model))
    yield physics.dynamics(as_used, to_atoms(start, {}), batch.origin_of(start), md_steps)


def _agitation(sample: Any) -> float:
    forces = batch.array_of(sample, "forces")
    return np.inf if forces is None else float(np.abs(forces).mean())
