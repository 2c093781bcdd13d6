"""`nnet.ActiveLearning`: what a config says of its loop."""

import math
import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from nnet.batch_size import DEFAULT_BATCH_SIZE, DefaultBatchSize
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError, first_line, whole_number
from nnet.experiments.config import MODULE_NAME
from nnet.simulation.active_learning.store import Store
from nnet.simulation.active_learning.teacher import Teacher
from nnet.training.length import Epochs, checked_epochs

MIN_LABELS = 6
MAX_LABELS = 20_000
ATOMS_PER_BATCH = 64
FIXED = "fixed"
_SET_BY_NNET = ("job-name", "array", "output", "error", "open-mode", "wrap")


class ActiveLearning:
    """Training data that a teacher labels, chosen in rounds by a committee of the config's own model.

    In a config that gives it a name, `--mode training` first runs the rounds, and then trains `model` as usual. The
    rounds and the labels are kept in the run folder.

    Args:
        structures: A file, folder or glob of structures to start from.
        teacher: An ASE calculator, a function that returns one, or the name of either as "MODULE:NAME" or
            "FILE.py:NAME". With None, each round writes its frames and stops, and the next start reads the outputs.
        labels: The most frames to label, the held-out ones included, up to 20,000. A resume may raise it.
        temperatures: The temperatures to explore at, in K, as a list or as a text with commas.
        pressures: The pressures to explore at, in GPa. "fixed" among them stands for dynamics in a fixed cell. The
            default is 0 and "fixed". Only a periodic cell without vacuum or fixed atoms can change.
        rounds: The number of rounds among which the labels are divided, after the first copies.
        committee: The number of models in a committee.
        committee_epochs: The epochs of a member's training, or a function of the steps in an epoch that returns them.
        md_steps: The steps of each trajectory.
        tolerance: A frame is new if the members' forces on one of its atoms spread by more than this, in eV/Å.
            The loop ends early if a round finds no new frame.
        min_atoms: A smaller periodic structure is repeated until it has this many atoms.
        teacher_processes: How many frames are labelled at once on this machine.
        teacher_minutes: The time limit for a frame. The default is 20 times that of the slowest frame so far.
        teacher_python: The Python of another environment, in which a named teacher runs. It needs only ASE.
        teacher_slurm: Options of sbatch, as a dict or as "partition=cpu time=2:00:00". Each frame is then a job.
        batch_size: The number of structures in a global batch. The default gives about 64 atoms.

    Attributes:
        training: The labelled frames that are not held out, a `Structures`.
        held_out: A tenth of the labels, drawn from trajectories of their own in the first exploration.

    Example:
        ```python
        from ase.calculators.emt import EMT

        loop = nnet.ActiveLearning("start.cif", EMT(), labels=150, temperatures=[300, 2000])
        training_dataset = loop.training
        evaluation_dataset = loop.held_out
        ```
    """

    _collects_labels = True  # how the command line finds it, without importing ASE for every config

    def __init__(
        self,
        structures: str | Path | None,
        teacher: Any = None,
        *,
        labels: int = 300,
        temperatures: str | float | Sequence[float] = (300, 1000, 2000),
        pressures: str | float | Sequence[float | str] | None = None,
        rounds: int = 4,
        committee: int = 3,
        committee_epochs: Epochs = 20,
        md_steps: int = 500,
        tolerance: float = 0.01,
        min_atoms: int = 32,
        teacher_processes: int = 1,
        teacher_minutes: float | None = None,
        teacher_python: str | Path | None = None,
        teacher_slurm: str | Mapping[str, Any] | None = None,
        batch_size: int | None = None,
    ) -> None:
        self._structures = structures
        self._labels = whole_number("labels", labels, MIN_LABELS)
        if self._labels > MAX_LABELS:
            raise UserError(f"labels is {labels:,}, and the limit is {MAX_LABELS:,}. Give fewer.")
        self._temperatures = [_number("temperatures", each, "K, such as 300,1000", 0) for each in _listed(temperatures)]
        self._has_own_pressures = pressures is not None
        self._pressures = [
            None if each.lower() == FIXED else _number("pressures", each, f"GPa or the word {FIXED}, such as 0,10")
            for each in _listed([0, FIXED] if pressures is None else pressures)
        ]
        self._rounds = whole_number("rounds", rounds, 1)
        self._committee = whole_number("committee", committee, 2)
        self._committee_epochs = checked_epochs(committee_epochs)
        self._md_steps = whole_number("md_steps", md_steps, 1)
        self._tolerance = _number("tolerance", str(tolerance), "eV/Å, such as 0.01", 0)
        self._min_atoms = whole_number("min_atoms", min_atoms, 1)

        self._teacher = teacher
        self._processes = whole_number("teacher_processes", teacher_processes, 1)
        self._seconds = 60 * _number("teacher_minutes", str(teacher_minutes), "minutes", 0) if teacher_minutes else None
        self._python = teacher_python and os.path.expanduser(teacher_python)
        self._slurm = None if teacher_slurm is None else _sbatch_options(teacher_slurm)
        self._refuse_contradictions()

        batch_size = whole_number("batch_size", batch_size, 1) if batch_size else None
        self.training = _Labels(batch_size, shuffle=True)
        self.held_out = _Labels(batch_size, shuffle=False)

    def _refuse_contradictions(self) -> None:
        given = {
            "teacher_processes": self._processes > 1,
            "teacher_minutes": self._seconds,
            "teacher_python": self._python,
            "teacher_slurm": self._slurm is not None,
        }
        if self._teacher is None and (names := [name for name, is_given in given.items() if is_given]):
            raise UserError(f"{names[0]}= describes a teacher, and there is none. Add teacher=MODULE:NAME.")
        if self._slurm is not None and self._processes > 1:
            raise UserError("with teacher_slurm=, each frame is a job of its own. Leave out teacher_processes=.")
        if self._python and not isinstance(self._teacher, str):
            raise UserError("another Python cannot take this one's calculator. Name the teacher, as FILE.py:NAME.")

    def _keep_in(self, run: Path) -> None:
        store = Store(run)
        self.training.path = store.training
        self.held_out.path = store.held_out

    def _open_teacher(self, folders: Sequence[str]) -> Teacher | None:
        """A teacher's own files are looked for in `folders`."""
        if self._teacher is None:
            return None
        python = shutil.which(self._python or sys.executable)
        if python is None:
            raise UserError(f"teacher_python={self._python} is no program. Give a path such as ENV/bin/python.")
        if self._slurm is not None and not all(map(shutil.which, ("sbatch", "squeue", "srun"))):
            raise UserError("teacher_slurm= needs SLURM, and its commands are not on PATH. Start from a login node.")
        source: str | bytes
        if isinstance(self._teacher, str):
            name = source = self._teacher
            module, _, attribute = name.rpartition(":")
            if module.endswith(".py"):
                file = Path(module).expanduser()
                found = next((Path(each, file) for each in folders if Path(each, file).exists()), file)
                source = f"{found.absolute()}:{attribute}"
        else:
            name = getattr(self._teacher, "__name__", type(self._teacher).__name__)
            source = _pickled(self._teacher, name)
        folders = [*([] if self._python else map(os.path.abspath, sys.path)), *folders]
        return Teacher(name, source, folders, os.path.abspath(python), self._processes, self._seconds)


class _Labels(Structures):
    """A file of the run folder, which is known only once the config has run."""

    def __init__(self, batch_size: int | None, shuffle: bool) -> None:
        super().__init__("", batch_size=batch_size or 1, shuffle=shuffle)
        if batch_size is None:
            del self.batch_size  # left to the property below

    @cached_property
    def batch_size(self) -> int:  # type: ignore[override]
        if not os.path.isfile(self.path):  # a model may predict without its labels
            return DEFAULT_BATCH_SIZE
        atoms = np.mean([len(self[index].pos) for index in range(min(len(self), 200))])
        return DefaultBatchSize(min(max(round(ATOMS_PER_BATCH / atoms), 1), len(self)))

    def _files(self) -> list[Path]:
        if not self.path:
            raise UserError(
                "the labels of an ActiveLearning are in its run folder. Give it a name in a config, as in "
                "loop = nnet.ActiveLearning(...), and train that with the command line."
            )
        return super()._files()


def _listed(values: Any) -> list[str]:
    """In a sweep, + joins the values."""
    if isinstance(values, str):
        return re.split(r"(?:[\s,;]|(?<![eE])\+)+", values.strip(" ,;[]()"))
    return [str(each) for each in np.ravel(np.array(values, dtype=object))] or [""]


def _number(name: str, text: str, unit: str, above: float = -math.inf) -> float:
    try:
        if above < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UserError(f"{name} has '{text}'. Give {'positive ' if above == 0 else ''}numbers in {unit}.")


def _sbatch_options(options: str | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(options, str):
        parts = [word.partition("=") for word in shlex.split(options)]
        options = {name: value if equals else True for name, equals, value in parts}
    options = {name.lstrip("-").replace("_", "-"): value for name, value in options.items()}
    for name, value in options.items():
        if not (re.fullmatch(r"[a-z][a-z-]+", name) and str(value).isprintable()):
            raise UserError(f"teacher_slurm has {name!r}. Give sbatch's long options, as in 'partition=cpu ntasks=32'.")
        if name in _SET_BY_NNET:
            raise UserError(f"teacher_slurm has {name}, which nnet sets itself. Leave it out.")
    return options


def _pickled(teacher: Any, name: str) -> bytes:
    """What the config itself defines travels as code, since no other process can import a config."""
    config = sys.modules[MODULE_NAME]
    cloudpickle.register_pickle_by_value(config)
    try:
        return bytes(cloudpickle.dumps(teacher))
    except Exception as error:
        raise UserError(
            f"the teacher {name} cannot be sent to another process ({first_line(error)}). "
            "Give a function that builds it, in place of the calculator."
        ) from None
    finally:
        cloudpickle.unregister_pickle_by_value(config)
