"""Labels without a teacher: the outputs of calculations that the user ran."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

import ase
import numpy as np

from nnet.datasets.atoms.discovery import find_files, open_files
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError
from nnet.simulation.active_learning.selection import descriptor
from nnet.simulation.active_learning.store import Store
from nnet.simulation.active_learning.teacher_process import save_label

log = logging.getLogger(__name__)

SAME_GEOMETRY = 2e-3  # between two descriptors: above what positions with four decimals give


def read_outputs(store: Store, on_new_label: Callable[[], None]) -> None:
    """Match outputs to frames by geometry, since a code may sort, wrap or rotate the atoms, and names its own files."""
    store.outputs.mkdir(exist_ok=True)
    asked = defaultdict(list)
    for frame in store.frames():
        asked[frame.get_chemical_formula()].append((frame, descriptor(frame)))
    strangers = []
    for origin, output in _outputs(store.outputs):
        atoms = ase.Atoms(output.numbers, output.positions, cell=output.cell, pbc=output.pbc)
        own = descriptor(atoms)
        frames = asked[atoms.get_chemical_formula()]
        distances = [np.linalg.norm(own - theirs) for _, theirs in frames]
        if not distances or min(distances) > SAME_GEOMETRY:
            strangers.append(origin)
            continue
        frame, _ = frames[np.argmin(distances)]
        if not store.label_of(frame).exists():
            atoms.info = frame.info
            try:
                results = _results(output)
                on_new_label()
                save_label(atoms, results, store.label_of(frame))
            except ValueError as error:
                log.warning("%s is not used: %s. Run it again.", origin, error)
    if strangers:
        log.warning(
            "%d frames, such as %s, have the geometry of no chosen frame, and are not used. Run single points.",
            len(strangers),
            strangers[0],
        )


def _results(output: Frame) -> dict[str, object]:
    if output.unconverged:
        raise ValueError("its electronic steps did not converge")
    if output.energy is None or output.forces is None:
        raise ValueError(f"it has no {'energy' if output.energy is None else 'forces'}")
    stress = {} if output.stress is None else {"stress": output.stress}
    return {"energy": output.energy, "forces": output.forces, **stress}


def _outputs(folder: Path) -> Iterator[tuple[str, Frame]]:
    def leave_out(error: UserError) -> None:
        log.warning("left out %s", error)

    if not any(folder.iterdir()):
        return
    try:
        readers = open_files(find_files(folder, on_error=leave_out), LabelKeys(), leave_out)
    except UserError as error:
        log.warning("%s", error)
        return
    for reader in readers:
        for number in range(len(reader)):
            yield f"{reader.path}, frame {number}", reader[number]
