"""The npz file that OC20's leaderboard takes for one task."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.oc20.layout import PARTS

log = logging.getLogger(__name__)

# For each task: the identifiers, and the key and type of its per-atom output. Forces are in half precision, as the
# official code writes them.
_TASKS: dict[str, tuple[tuple[str, ...], str | None, type]] = {
    "s2ef": (("sid", "fid"), "forces", np.float16),
    "is2re": (("sid",), None, np.float32),
    "is2rs": (("sid",), "pos", np.float32),
}


class Submission:
    """Collects the predictions for one task, "s2ef", "is2re" or "is2rs", and writes the leaderboard's file."""

    def __init__(self, task: str) -> None:
        self.task = task
        self._obstacle = ""  # the first reason why no file can be written
        self._identifiers, self._per_atom_key, self._dtype = _TASKS[task]
        self._parts: dict[str, dict[str, tuple[float, bytes]]] = defaultdict(dict)

    def add(self, part: str, record: Mapping[str, Any]) -> None:
        """Add one structure's prediction to a part such as "ood_ads". Of records with the same id, the first counts."""
        if missing := [name for name in self._identifiers if record[name] is None]:
            self._obstacle = self._obstacle or f"{record['origin']} has no {missing[0]}"
            return
        if self.task != "s2ef" and record["fid"] is not None:
            self._obstacle = self._obstacle or f"{record['origin']} is a frame of S2EF, not an initial structure"
            return
        per_atom = np.array(record[self._per_atom_key] if self._per_atom_key else [], self._dtype).tobytes()
        identifier = "_".join(str(record[name]) for name in self._identifiers)
        self._parts[part].setdefault(identifier, (record["energy"], per_atom))

    def write(self, path: Path) -> None:
        if self._obstacle:
            log.warning("no file for the %s leaderboard: %s.", self.task.upper(), self._obstacle)
            return
        arrays: dict[str, Any] = {}
        for part in PARTS:
            if part not in self._parts:
                continue
            identifiers = sorted(self._parts[part])
            energies, per_atom = zip(*(self._parts[part][each] for each in identifiers), strict=True)
            arrays[f"{part}_ids"] = np.array(identifiers)
            if self.task != "is2rs":
                arrays[f"{part}_energy"] = np.array(energies, np.float32)
            if self._per_atom_key:
                arrays[f"{part}_{self._per_atom_key}"] = np.frombuffer(b"".join(per_atom), self._dtype).reshape(-1, 3)
                bytes_per_atom = 3 * np.dtype(self._dtype).itemsize
                arrays[f"{part}_chunk_idx"] = np.cumsum(list(map(len, per_atom)))[:-1] // bytes_per_atom
        if absent := [part for part in PARTS if part not in self._parts]:
            log.warning("%s lacks %s. The leaderboard needs all four parts.", path.name, ", ".join(absent))
        np.savez_compressed(path, **arrays)
