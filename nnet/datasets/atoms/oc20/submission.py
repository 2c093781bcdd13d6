"""The npz files that OC20's two leaderboards take: the current one on Hugging Face, and the earlier one on EvalAI."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnet.datasets.atoms.oc20.layout import PARTS

log = logging.getLogger(__name__)

PER_ATOM_KEYS = {"s2ef": "forces", "is2rs": "pos"}


class Entry(NamedTuple):
    identifier: int | str
    energy: float
    per_atom: np.ndarray  # [atoms, 3], or empty


class Submission:
    """Collects one task's predictions in the layout of the current leaderboard, which has "s2ef" and "is2re".

    That is fairchem's example (docs/leaderboard/oc20.md there): each structure in input order under its `sid`, with
    the forces of all atoms, as ASE's `get_forces` returns them.
    """

    leaderboard = "the current leaderboard, on Hugging Face"

    def __init__(self, task: str) -> None:
        self.task = task
        self._obstacle = ""  # the first reason why no file can be written
        self._parts: dict[str, list[Entry]] = defaultdict(list)

    @property
    def prefix(self) -> str:
        """The start of the file's name."""
        return f"oc20_{self.task}"

    def _identifiers(self) -> Sequence[str]:
        return ("sid",)

    def _entry(self, record: Mapping[str, Any]) -> Entry:
        forces = np.array(record.get("forces", []) if self.task == "s2ef" else [], np.float32).reshape(-1, 3)
        if len(forces):
            forces[~np.array(record["free"])] = 0
        return Entry(record["sid"], record["energy"], forces)

    def _arranged(self, entries: list[Entry]) -> list[Entry]:
        return entries

    def add(self, part: str, record: Mapping[str, Any]) -> None:
        """Add one structure's prediction to a part such as "ood_ads"."""
        if missing := [name for name in self._identifiers() if record[name] is None]:
            self._obstacle = self._obstacle or f"{record['origin']} has no {missing[0]}"
        elif self.task != "s2ef" and record["fid"] is not None:
            self._obstacle = self._obstacle or f"{record['origin']} is a frame of S2EF, not an initial structure"
        else:
            self._parts[part].append(self._entry(record))

    def write(self, path: Path) -> None:
        if self._obstacle:
            log.warning("no %s file for %s: %s.", self.task.upper(), self.leaderboard, self._obstacle)
            return
        arrays: dict[str, Any] = {}
        for part in (part for part in PARTS if part in self._parts):
            entries = self._arranged(self._parts[part])
            arrays[f"{part}_ids"] = np.array([entry.identifier for entry in entries])
            if self.task != "is2rs":
                arrays[f"{part}_energy"] = np.array([entry.energy for entry in entries], np.float32)
            if self.task in PER_ATOM_KEYS:
                arrays[f"{part}_{PER_ATOM_KEYS[self.task]}"] = np.concatenate([entry.per_atom for entry in entries])
                arrays[f"{part}_chunk_idx"] = np.cumsum([len(entry.per_atom) for entry in entries])[:-1]
        log.info("%s is for %s.", path.name, self.leaderboard)
        if absent := [part for part in PARTS if part not in self._parts]:
            log.warning("%s lacks %s. The leaderboard needs all four parts.", path.name, ", ".join(absent))
        np.savez_compressed(path, **arrays)


class EvalAISubmission(Submission):
    """The earlier layout, also of "is2rs": identifiers as sorted text, and the free atoms' forces in half precision."""

    leaderboard = "the earlier leaderboard, on EvalAI"

    @property
    def prefix(self) -> str:
        return self.task

    def _identifiers(self) -> Sequence[str]:
        return ("sid", "fid") if self.task == "s2ef" else ("sid",)

    def _entry(self, record: Mapping[str, Any]) -> Entry:
        if self.task == "s2ef":
            per_atom = np.array(record["forces"], np.float16)[record["free"]]
        else:
            per_atom = np.array(record["pos"] if self.task == "is2rs" else [], np.float32)
        return Entry("_".join(str(record[name]) for name in self._identifiers()), record["energy"], per_atom)

    def _arranged(self, entries: list[Entry]) -> list[Entry]:
        """Of entries with one identifier, the first counts."""
        first = {entry.identifier: entry for entry in reversed(entries)}
        return [first[identifier] for identifier in sorted(first, key=str)]


def submissions_for(tasks: Sequence[str]) -> list[Submission]:
    return [*(Submission(task) for task in tasks if task != "is2rs"), *(EvalAISubmission(task) for task in tasks)]
