"""CP2K's molecular dynamics and optimisations: the positions, joined with what the other files say of each step."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from nnet.datasets.atoms.formats.base import Format, Note, Unfinished, reading
from nnet.datasets.atoms.formats.dft.cp2k.folder import Trajectory, is_trajectory, positions_of, trajectory_of
from nnet.datasets.atoms.formats.dft.cp2k.inputs import read_input
from nnet.datasets.atoms.formats.dft.cp2k.output import Evaluation, Output, Run, pbc_of, refined, values_of
from nnet.datasets.atoms.formats.dft.cp2k.steps import (
    Block,
    Table,
    Title,
    not_replaced,
    parsed,
    read_blocks,
    read_forces,
    titles_of,
)
from nnet.datasets.atoms.formats.dft.text import NOT_CONVERGED, finite, open_lines, row
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.units import EV
from nnet.errors import UserError

_RESOLUTION = 1e-10  # Hartree, of the energy in a title
_MODELS = ("FIST", "NNP")
_NO_CELL = (
    "no file gives the cell of this CP2K trajectory. Keep its .cell file or its main output beside it, "
    "or, if the cell is constant, its input or restart file."
)


class _Outputs:
    """The evaluations in the main outputs, found by the energy that a frame's title repeats."""

    def __init__(self, files: Trajectory, titles: list[Title]) -> None:
        self._by_energy: dict[int, list[Evaluation]] = defaultdict(list)
        self.finished = not files.outputs
        wanted = {key for title in titles for key in self._keys(title.hartrees)}
        for path in files.outputs:
            with open_lines(path) as lines:
                searched: list[int] = []
                for evaluation in Output(lines).evaluations():
                    keys = [key for key in self._keys(evaluation.hartrees)[:1] if key in wanted]
                    if evaluation.run.has_line_search:
                        # A title has the lowest energy of the search, but the positions are those tried last.
                        searched += keys
                        if evaluation.step is not None:
                            keys, searched = searched, []
                    if files.forces:
                        evaluation.forces = None
                    for key in keys:
                        self._by_energy[key].append(evaluation)
        last = self.at(titles[-1]) if titles else None
        self.finished |= last is not None and last.run.finished
        runs = (each.run for evaluations in self._by_energy.values() for each in evaluations)
        self.runs = list({id(run): run for run in runs}.values())
        self.has_forces = any(each.forces is not None for found in self._by_energy.values() for each in found)

    @staticmethod
    def _keys(hartrees: float) -> list[int]:
        return [round(hartrees / _RESOLUTION) + shift for shift in (0, -1, 1)] if np.isfinite(hartrees) else []

    def at(self, title: Title) -> Evaluation | None:
        found = [each for key in self._keys(title.hartrees) for each in self._by_energy.get(key, ())]
        return max(
            found,
            key=lambda each: (each.step == title.step, each.forces is not None, each.stress is not None),
            default=None,
        )


class _Joiner:
    """Gives each frame of positions its cell and labels."""

    def __init__(self, files: Trajectory, titles: list[Title], keys: LabelKeys) -> None:
        self.files = files
        self.keys = keys
        self.settings = read_input(files.input)
        self.outputs = _Outputs(files, titles)
        self.cells = Table(files.cells, 12, "angstrom", titles)
        self.stresses = Table(files.stresses, 11, "bar", titles)
        self.run = self.outputs.runs[-1] if self.outputs.runs else Run()
        with reading(files.input or files.positions):
            self.length_unit = self.settings.printed_unit("TRAJECTORY", "angstrom")
            self.force_unit = self.settings.printed_unit("FORCES", "hartree/bohr")
        self.input_cell = self.settings.cell
        self.fixed_cell = self._fixed_cell()
        self.has_stress = False
        self.lacks_stress = False
        self.has_cell = False
        self.lacks_cell = False
        self._previous: tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None] | None = None

    def _fixed_cell(self) -> np.ndarray | None:
        """Return the cell if it is known to be the same in all steps."""
        runs = self.outputs.runs
        # The output of REFTRAJ does not say whether the cells were read too.
        telling = [run for run in runs if run.ensemble != "REFTRAJ"]
        is_fixed = all(run.has_fixed_cell for run in telling) if telling else self.settings.has_fixed_cell
        if self.files.cells:
            return self.cells.constant(min_steps=1 if is_fixed else 2)
        printed = [run.cell for run in runs if run.cell is not None]
        if is_fixed and printed:
            return refined(printed[0], self.input_cell) if np.ptp(printed, axis=0).max() == 0 else None
        return self.input_cell if is_fixed and self.settings.has_fixed_cell else None

    def _cell(self, block: Block, repeat: int, evaluation: Evaluation | None) -> np.ndarray | None:
        if block.lattice:
            return np.reshape(row(block.lattice[0], 9), (3, 3))
        printed = evaluation.cell if evaluation else None
        return _first(self.cells.at(block.title.step, repeat), self.fixed_cell, printed)

    def _stress(self, title: Title, repeat: int, evaluation: Evaluation | None) -> np.ndarray | None:
        if evaluation and evaluation.stress is not None:
            return evaluation.stress
        pressure = None if title.is_md else self.stresses.at(title.step, repeat)
        return None if pressure is None else -pressure

    def _reason_to_leave_out(self, title: Title, run: Run, evaluation: Evaluation | None) -> str:
        if run.method in _MODELS or run.has_ghosts:
            return "steps with ghost atoms, or with the labels of a force field"
        if title.hartrees == 0:
            return "steps with an energy of 0, as REFTRAJ writes them without EVAL"
        if evaluation is None and (run.has_line_search or self.settings.has_line_search):
            return "steps of conjugate gradients that are not in the main output, which alone has their energy"
        return ""

    def frame(self, block: Block, repeat: int, forces: np.ndarray | None) -> Iterator[Frame | Note]:
        """Yield a step's frame, and notes on what it lacks. `forces` are those of the forces file."""
        title = block.title
        numbers, positions = parsed(block)
        evaluation = self.outputs.at(title)
        run = evaluation.run if evaluation else self.run
        if reason := self._reason_to_leave_out(title, run, evaluation):
            yield Note(f"left out {reason}")
            return
        hartrees = title.hartrees
        if evaluation and run.has_line_search:
            hartrees = evaluation.hartrees
            forces = None if evaluation.step is None else forces  # the closing evaluation computes none
        if self.files.outputs and evaluation is None:
            yield Note("some steps are not in the main output, so it is unknown whether their SCF converged")
        cell = self._cell(block, repeat, evaluation)
        stress = self._stress(title, repeat, evaluation)
        forces = _first(None if forces is None else forces * self.force_unit, evaluation.forces if evaluation else None)
        # An optimisation ends by evaluating its last geometry again, and prints less of it.
        if self._previous and np.array_equal(positions, self._previous[0]) and not title.is_md:
            cell, forces, stress = map(_first, (cell, forces, stress), self._previous[1:])
        if cell is None:
            self.lacks_cell = True
            yield Note("left out steps whose cell is not printed")
            return
        self.has_cell = True
        self._previous = positions, cell, forces, stress
        if forces is None and (self.outputs.has_forces or self.files.forces):
            yield Note("left out steps whose forces are not printed")
            return
        unconverged = evaluation is not None and evaluation.unconverged
        if unconverged and forces is None:
            yield NOT_CONVERGED
            return
        if forces is not None and forces.shape != positions.shape:
            raise UserError("the forces are of another number of atoms. Keep only one run's files under these names.")
        fixed, notes = self.settings.fixed_atoms(len(numbers), forces)
        yield from notes
        pbc = pbc_of(run.periodic or self.settings.periodic)
        if block.lattice and not run.periodic:
            pbc = [word == "T" for word in block.lattice[1].split()]
        self.has_stress |= stress is not None
        self.lacks_stress |= stress is None
        values = values_of(hartrees, forces, stress if any(pbc) else None, run)
        positions = positions * self.length_unit
        frame = make_frame(numbers, positions, cell, pbc, values, self.keys, EV, fixed)
        yield finite(replace(frame, unconverged=unconverged))


def _first(*arrays: np.ndarray | None) -> np.ndarray | None:
    return next((array for array in arrays if array is not None), None)


def read_trajectory(path: Path, keys: LabelKeys) -> Iterator[Frame | Note]:
    """Yield the frames of the run that a file of positions, forces or velocities belongs to."""
    if (positions := positions_of(path)) is None:
        raise UserError(
            f"{path}: CP2K writes positions, forces and velocities alike, and no file here is named as the positions "
            "of this run. Keep the names NAME-pos-1.xyz and NAME-frc-1.xyz, in one folder."
        )
    files = trajectory_of(positions)
    titles, is_whole = titles_of(positions)
    force_titles, forces_are_whole = titles_of(files.forces)
    current = not_replaced(titles)
    with_forces = set(force_titles)
    wanted = [title for index, title in enumerate(titles) if index in current and title in with_forces]
    forces = read_forces(files.forces, wanted)
    joiner = _Joiner(files, titles, keys)
    repeats: Counter[int] = Counter()
    for index, block in enumerate(read_blocks(positions, len(titles))):
        repeats[block.title.step] += 1
        if index not in current:
            continue
        printed = next(forces) if block.title in with_forces else None
        with reading(positions, index):
            items = list(joiner.frame(block, repeats[block.title.step] - 1, printed))
        yield from items
    if joiner.lacks_cell and not joiner.has_cell:
        raise UserError(f"{path}: {_NO_CELL}")
    if len(current) < len(titles):
        yield Note("a restart repeats steps, and the last of each is read")
    if with_forces - set(titles) and len(force_titles) <= len(titles) + 1:
        yield Note("left out steps whose positions are not printed")
    if joiner.lacks_stress and files.stresses and titles[-1].is_md:
        yield Note(
            "left out the .stress file, which in molecular dynamics includes the atoms' kinetic pressure. "
            "STRESS_TENSOR in FORCE_EVAL/PRINT puts the potential's stress into the main output"
        )
    elif joiner.lacks_stress and (joiner.has_stress or files.stresses):
        yield Note("the stress is not printed for every step")
    if not (is_whole and forces_are_whole and joiner.outputs.finished):
        raise Unfinished


def files_of(path: Path) -> list[Path]:
    """Return all the files of the run, this one first."""
    positions = positions_of(path)
    return list(dict.fromkeys([path, *(trajectory_of(positions).files() if positions else ())]))


FORMAT = Format(
    "CP2K trajectory",
    is_trajectory,
    read_trajectory,
    files_of,
    main_file=lambda path: positions_of(path) or path,
    is_calculation=True,
)
