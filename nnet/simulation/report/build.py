"""`--mode report`: whether a potential can be trusted, as one page."""

import logging
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations_with_replacement
from pathlib import Path
from typing import Any

import ase
import numpy as np
import torch
from ase.stress import voigt_6_to_full_3x3_stress
from torch_geometric.data import Data

from nnet.arithmetic import ceil_div
from nnet.console import Progress
from nnet.datasets.atoms.fields import HEAD
from nnet.datasets.atoms.sample import as_sample, origin_of
from nnet.errors import first_line
from nnet.inference.html import Section, write_page
from nnet.models.atoms import batch
from nnet.models.atoms.fields.values import head_of
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.output_atoms import to_atoms
from nnet.simulation.calculator import Calculator
from nnet.simulation.report import errors, physics
from nnet.simulation.report.errors import ComparedFrame
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.collate import to_device
from nnet.training.data.sources import describe, open_source
from nnet.training.protocol import Dataset, device_of

log = logging.getLogger(__name__)

MAX_FRAMES = 2000  # of each set
MAX_PAIRS = 12  # of elements, for dimer curves
MAX_PROBED_FRAMES = 5  # for the checks of rotations and gradients
MD_STEPS = 20_000
MD_SECONDS = 300.0  # after which a run of the default length stops
MAX_MD_ATOMS = 200


def write_report(
    model: ForceField,
    datasets: Mapping[str, Dataset],
    training: Sequence[Section],
    about: Mapping[str, Any],
    folder: Path,
    md_steps: int | None,
) -> None:
    """Write `report.html` and `report.json` into `folder`, and log the verdicts.

    Args:
        model: The potential, with the checkpoint's weights.
        datasets: The frames to score it on, by name.
        training: The sections on how it was trained.
        about: What identifies the weights, with at least `checkpoint` and `step`. The JSON repeats it.
        folder: Where the files go.
        md_steps: The length of the molecular dynamics run. With 0 it is skipped, and with None it has the default.
    """
    lines = [f"{about['checkpoint']}, step {about['step']:,}"]
    samples: list[Data] = []
    frames: list[ComparedFrame] = []
    best = Path(about["checkpoint"]).with_name("best.ckpt")
    if best.exists() and (step := read_checkpoint(best)["step"]) != about["step"]:
        lines.append(f"nnet.Calculator opens this folder's best checkpoint, of step {step:,}. -i best reports on it.")
        log.info(lines[-1])
    for name, dataset in datasets.items():
        source = open_source(dataset, f"the dataset '{name}'")
        indices = source.subset(MAX_FRAMES).tolist()
        own = [as_sample(source.read(index), f"structure {index} of {name}", labelled=True) for index in indices]
        samples += own
        frames += _compare(model, name, own)
        lines.append(f"{name}: {len(indices):,} of {source.size:,} frames from {describe(dataset)}")
    if unanchored := _without_isolated_atom(model):
        lines.append(
            f"Training had no isolated atom of {batch.symbols(unanchored)}, so cohesive and atomisation energies with "
            "them mean nothing. Add a frame with each atom alone if you need those."
        )
        log.info(lines[-1])
    sections = [
        *training,
        errors.parity(frames),
        *([errors.extra_parity(frames, model.extra_targets)] if model.extra_targets else []),
        errors.by_element(frames),
        errors.by_config_type(frames),
        errors.worst_frames(frames),
        *_probe(model, samples, md_steps),
    ]
    write_page("Report on a potential", lines, sections, about, folder)


def _without_isolated_atom(model: ForceField) -> list[int]:
    """List the trained elements whose isolated atom is known to have no energy of its own in some head."""
    if model.limits is None:
        return []
    is_unset = (torch.atleast_2d(model.limits.lone_offsets) == 0).any(dim=0)
    return (model.normaliser.seen & is_unset).nonzero().flatten().tolist()


def _compare(model: ForceField, dataset: str, samples: Sequence[Data], batch_size: int = 4) -> Iterator[ComparedFrame]:
    with Progress("predicting", len(samples), "frame") as progress:
        for start in range(0, len(samples), 25 * batch_size):
            chunk = samples[start : start + 25 * batch_size]
            for sample, predicted in zip(chunk, model.predict(chunk, batch_size), strict=True):
                yield _compare_frame(model, dataset, sample, predicted)
            progress.update(len(chunk))


def _compare_frame(model: ForceField, dataset: str, sample: Data, predicted: Mapping[str, np.ndarray]) -> ComparedFrame:
    numbers = batch.required(sample, "atomic_numbers")
    free = batch.free_atoms(sample)
    labels = (batch.MASKED, "energy", "forces")
    energy = batch.wanted_label(sample, "energy", labels)
    forces = batch.wanted_label(sample, "forces", labels)
    stress = batch.stress_of(sample) if "stress" in predicted else None
    structure = model._with_inputs(batch.to_structure(sample, model.network))
    trivial = model._baseline(to_device(batch.make_batch([structure]), device_of(model)))

    energy_pair, force_pair, stress_pair = np.zeros((2, 0)), np.zeros((2, 0, 3)), np.zeros((2, 0))
    if energy is not None:
        energy_pair = (np.array([energy, [predicted["energy"]]]) - trivial.energy.item()) / len(numbers)
    if forces is not None:
        force_pair = np.array([forces[free], predicted["forces"][free]])
    if stress is not None:
        stress_pair = np.array([stress, voigt_6_to_full_3x3_stress(predicted["stress"])]).reshape(2, 9)
    return ComparedFrame(
        dataset=dataset,
        origin=origin_of(sample),
        config_type=getattr(sample, "config_type", ""),
        atoms=len(numbers),
        numbers=numbers[:0] if forces is None else numbers[free],
        energy=energy_pair,
        forces=force_pair,
        stress=stress_pair,
        fields={
            name: np.array([label.ravel(), np.ravel(predicted[name]), trivial.fields[name].numpy(force=True).ravel()])
            for name, label in model.target_readouts.labels(sample).items()
        },
    )


def _probe(model: ForceField, samples: Sequence[Data], md_steps: int | None) -> Iterator[Section]:
    """Run the physical checks, which need no labels."""
    pairs = Counter(
        pair
        for sample in samples
        for pair in combinations_with_replacement(np.unique(batch.required(sample, "atomic_numbers")).tolist(), 2)
    )
    precise, dtype = _most_precise(model, to_atoms(min(samples, key=lambda each: len(each.pos)), {}, model))
    if any(layout.per_atom for layout in model._input_layouts.values()):
        yield Section("dimers", "Dimer curves", "skipped", "The model needs an input for each atom.")
    else:  # a dimer gets the head and the inputs of the first frame
        state = {name: values[0] for name, values in model.input_embeddings.read(samples[0]).items()}
        state[HEAD] = head_of(samples[0])
        yield physics.dimers(precise, [pair for pair, _ in pairs.most_common(MAX_PAIRS)], model.network.cutoff, state)
    movable = [each for each in samples if batch.free_atoms(each).sum() > 1]
    if not movable:
        yield Section("dynamics", "Energy drift", "skipped", "No frame has two atoms that are free to move.")
        return
    smallest = min(len(each.pos) for each in movable)
    movable = [each for each in movable if len(each.pos) <= max(smallest, MAX_MD_ATOMS)]
    structures = [to_atoms(each, {}, model) for each in movable[:: ceil_div(len(movable), MAX_PROBED_FRAMES)]]
    yield physics.rotation(precise, structures, dtype)
    yield physics.gradient(precise, structures, dtype)
    if md_steps == 0:
        yield Section("dynamics", "Energy drift", "skipped", "--md_steps is 0.")
        return
    # A frame of typical size, with the smallest forces, is the likeliest to stay within what the model has seen.
    typical = np.median([len(each.pos) for each in movable])
    start = min((each for each in movable if len(each.pos) >= typical), key=_mean_force)
    steps, seconds = (MD_STEPS, MD_SECONDS) if md_steps is None else (md_steps, math.inf)
    as_used = Calculator(model, device=device_of(model), compile="off")
    yield physics.dynamics(as_used, to_atoms(start, {}, model), origin_of(start), steps, seconds)


def _most_precise(model: ForceField, trial: ase.Atoms) -> tuple[Calculator, str]:
    """Return a calculator in float64, unless a user's network makes float32 tensors of its own, and its type."""
    calculator = Calculator(model, device=device_of(model), compile="off", dtype="float64")
    try:
        calculator.get_forces(trial)
    except RuntimeError as error:
        log.info("The network does not run in float64 (%s), so the checks use float32.", first_line(error))
        return Calculator(model, device=device_of(model), compile="off"), "float32"
    return calculator, "float64"


def _mean_force(sample: Data) -> float:
    forces = batch.wanted_label(sample, "forces", (batch.MASKED, "forces"))
    return np.inf if forces is None else float(np.abs(forces).mean())
