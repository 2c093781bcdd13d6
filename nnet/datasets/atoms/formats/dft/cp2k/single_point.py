"""A CP2K output read on its own. It prints positions only at the start, so each run in it gives one frame."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path

from nnet.datasets.atoms.formats.base import Format, Note, Unfinished, reading
from nnet.datasets.atoms.formats.dft.cp2k.folder import files_of_output, forces_of, input_of, is_output
from nnet.datasets.atoms.formats.dft.cp2k.inputs import Input, read_input
from nnet.datasets.atoms.formats.dft.cp2k.output import Evaluation, Output, pbc_of, refined, values_of
from nnet.datasets.atoms.formats.dft.text import NOT_CONVERGED, finite, open_lines
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_MOVING = ("MD", "GEO_OPT", "CELL_OPT")


def read_single_points(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield the frame of each run."""
    settings = read_input(input_of(path))
    with open_lines(path) as lines:
        output = Output(lines)
        runs = [_first_and_last(each) for _, each in groupby(output.evaluations(), key=lambda each: id(each.run))]
    if forces_file := forces_of(path, settings):
        yield from _join_forces(forces_file, [last for _, last in runs])
    with reading(path):
        for first, last in runs:
            yield from _of_run(first, last, settings, keys)
    if not output.run.finished:
        raise Unfinished
    if len({last.stress is None for _, last in runs}) > 1:
        yield Note("the stress is not printed for every run")
    if output.has_run_without_energy:
        yield Note("a run in it has no line 'ENERGY| Total FORCE_EVAL', and so no labels")


def _first_and_last(evaluations: Iterator[Evaluation]) -> tuple[Evaluation, Evaluation]:
    first = next(evaluations)
    return first, deque(chain([first], evaluations), maxlen=1)[0]


def _join_forces(path: Path, evaluations: list[Evaluation]) -> Iterator[Note]:
    """Give a single point its forces. Their file has no energy to match, and each further run appends to it."""
    if not evaluations or evaluations[0].run.run_type != "ENERGY_FORCE" or evaluations[0].forces is not None:
        return
    with open_lines(path) as lines:
        tables = Output(lines).forces_alone(len(evaluations[0].run.numbers))
    if len(tables) == len(evaluations) == 1 and tables[0] is not None:
        evaluations[0].forces = tables[0]
    else:
        yield Note("left out the file with its forces, which is cut or has those of several runs. Delete it and rerun")


def _of_run(first: Evaluation, last: Evaluation, settings: Input, keys: LabelKeys) -> Iterator[Frame | Note]:
    run = first.run
    is_single_point = run.run_type in ("ENERGY", "ENERGY_FORCE")
    if run.method != "QS" or run.has_ghosts:
        yield Note("left out, since it has ghost atoms, or a method other than Quickstep")
    elif not (is_single_point or run.run_type in _MOVING):
        yield Note(f"left out, since its run type is '{run.run_type}', and not a single point, an optimisation or MD")
    elif is_single_point and first is not last and not run.has_numerical_stress:
        yield Note("left out, since it has several energies for one printed geometry, as when ASE drives CP2K")
    elif run.has_numerical_stress and not is_single_point:
        yield Note("left out, since its steps are in the run's *-pos-1.xyz. Give that file, or the folder")
    elif not run.finished and first is last and (first.forces is None or first.stress is None):
        yield Note("left out a run that stopped before it had printed all its results")
    else:
        if not is_single_point:
            yield Note("only the first geometry is read. For the other steps, give the run's *-pos-1.xyz or its folder")
        yield from _frame(last if is_single_point else first, settings, keys)


def _frame(evaluation: Evaluation, settings: Input, keys: LabelKeys) -> Iterator[Frame | Note]:
    run = evaluation.run
    if run.positions is None or run.cell is None:
        raise UserError(
            "this CP2K output does not print the coordinates and the cell. Run with PRINT_LEVEL MEDIUM, or turn on "
            "ATOMIC_COORDINATES and CELL in SUBSYS/PRINT."
        )
    if evaluation.unconverged and evaluation.forces is None:
        yield NOT_CONVERGED
        return
    pbc = pbc_of(run.periodic or settings.periodic)
    fixed, notes = settings.fixed_atoms(len(run.numbers), evaluation.forces)
    yield from notes
    values = values_of(evaluation.hartrees, evaluation.forces, evaluation.stress if any(pbc) else None, run)
    cell = refined(run.cell, settings.cell)
    frame = make_frame(run.numbers, run.positions, cell, pbc, values, keys, EV, fixed=fixed)
    yield finite(replace(frame, unconverged=evaluation.unconverged))


FORMAT = Format("CP2K output", is_output, read_single_points, files_of_output, is_calculation=True, version=2)
