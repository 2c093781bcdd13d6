"""The files of a loop. They are all its state: each is whole or absent, and a resume makes those that are absent."""

import io
import json
from collections.abc import Iterable, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import ase
import ase.io

from nnet.errors import UserError, first_line
from nnet.files import atomic_write, write_json
from nnet.training.checkpointing.run_folder import ACTIVE_LEARNING, RunFolder


def read_frames(path: Path) -> list[ase.Atoms]:
    try:
        return list(ase.io.read(path, ":", format="extxyz", do_not_split_by_at_sign=True, parallel=False))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Restore it, or delete it.") from None


def write_frames(path: Path, frames: Iterable[ase.Atoms]) -> None:
    """Leave an equal file alone, so that its converted copy in the cache stays valid."""
    text = io.StringIO()
    ase.io.write(text, list(frames), format="extxyz", parallel=False)
    content = text.getvalue().encode()
    if not (path.exists() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            file.write(content)


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except ValueError:
        raise UserError(f"{path} is not valid JSON. Restore it, or delete it.") from None


def name_of(frame: ase.Atoms) -> str:
    return f"{frame.info['frame']:05}"


class Round:
    """Round 0 has rattled copies. Each later one has a committee, its trajectories, and the frames chosen from them."""

    def __init__(self, number: int, folder: Path) -> None:
        self.number = number
        self.path = folder / f"round_{number}"
        self.training = self.path / "training.extxyz"
        self.chosen = self.path / "chosen.extxyz"
        self.scores = self.path / "scores.json"

    def member(self, number: int) -> Path:
        return self.path / f"member_{number}"

    def members(self) -> list[Path]:
        return list(takewhile(Path.exists, map(self.member, count())))

    def trajectory(self, name: str) -> Path:
        return self.path / "trajectories" / f"{name}.extxyz"

    def trajectories(self, pattern: str) -> list[Path]:
        return sorted(self.path.glob(f"trajectories/{pattern}.extxyz"))

    def frames(self) -> list[ase.Atoms]:
        return read_frames(self.chosen) if self.chosen.exists() else []


class Store:
    def __init__(self, run: Path) -> None:
        self.path = run.absolute() / ACTIVE_LEARNING
        self.record = self.path / "loop.json"
        self.structures = self.path / "structures.extxyz"
        self.training = self.path / "training.extxyz"
        self.held_out = self.path / "held_out.extxyz"
        self.to_label = self.path / "to_label"
        self.outputs = self.path / "outputs"
        self.labels = self.path / "labels"
        self.teacher_log = self.path / "teacher.log"
        self.labelled = RunFolder(run.absolute()).results / "labelled.extxyz"

    def round(self, number: int) -> Round:
        return Round(number, self.path)

    def rounds(self) -> list[Round]:
        """List the rounds that have chosen their frames."""
        return list(takewhile(lambda each: each.chosen.exists(), map(self.round, count())))

    def frames(self) -> list[ase.Atoms]:
        return [frame for each in self.rounds() for frame in each.frames()]

    def add(self, round: Round, frames: Sequence[ase.Atoms]) -> None:
        """Number frames, and add them to the latest round."""
        for number, frame in enumerate(frames, len(self.frames())):
            frame.info = {"held_out": False, **frame.info, "round": round.number, "frame": number}
        write_frames(round.chosen, [*round.frames(), *frames])

    def request_of(self, frame: ase.Atoms) -> Path:
        return self.to_label / f"{name_of(frame)}.extxyz"

    def label_of(self, frame: ase.Atoms) -> Path:
        return self.labels / f"{name_of(frame)}.extxyz"

    def failure_of(self, frame: ase.Atoms) -> Path:
        return self.labels / f"{name_of(frame)}.failed"

    def work_folder_of(self, frame: ase.Atoms) -> Path:
        return self.path / "calculations" / name_of(frame)

    def is_settled(self, frame: ase.Atoms) -> bool:
        return self.label_of(frame).exists() or self.failure_of(frame).exists()

    def note_failure(self, frame: ase.Atoms, cause: str) -> None:
        with atomic_write(self.failure_of(frame)) as file:
            file.write(f"{cause}\n".encode(errors="replace"))

    def pending(self) -> list[ase.Atoms]:
        """Return the frames that wait for a label, and leave a file for each of them, and no other, in `to_label`."""
        for folder in (self.to_label, self.labels):
            folder.mkdir(parents=True, exist_ok=True)
        pending = []
        for frame in self.frames():
            if self.is_settled(frame):
                self.request_of(frame).unlink(missing_ok=True)
            else:
                write_frames(self.request_of(frame), [frame])
                pending.append(frame)
        return pending

    def read_labels(self) -> list[ase.Atoms]:
        return [read_frames(path)[0] for path in map(self.label_of, self.frames()) if path.exists()]

    def gather(self) -> list[ase.Atoms]:
        """Join the labels into the files that training and the user read, and return them."""
        labels = self.read_labels()
        for label in labels:
            label.info.pop("seconds", None)
        held_out = [each for each in labels if each.info["held_out"]]
        training = [each for each in labels if not each.info["held_out"]]
        for path, frames in {self.labelled: labels, self.training: training, self.held_out: held_out}.items():
            if frames:
                write_frames(path, frames)
        return labels

    def remember(self, **values: Any) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        write_json(self.record, read_json(self.record) | values)
