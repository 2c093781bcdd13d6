"""The npz file that OC20's leaderboard takes for one task."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.oc20.layout import PARTS

log = logging.getLogger(__name__)

# The identifiers, and the vectors per atom with their type. Forces are halved, as the official code writes them.
_TASKS: dict[str, tuple[tuple[str, ...], str | None, type]] = {
    "s2ef": (("sid", "fid"), "forces", np.float16),
    "is2re": (("sid",), None, np.float32),
    "is2rs": (("sid",), "pos", np.float32),
}


class Submission:
    def __init__(self, task: str) -> None:
        self.task, self._obstacle = task, ""
        self._identifiers, self._vectors, self._dtype = _TASKS[task]
        self._parts: dict[str, dict[str, tuple[float, bytes]]] = defaultdict(dict)

    def add(self, part: str, record: Mapping[str, Any]) -> None:
        """Of records with one id, the first counts."""
        if missing := [name for name in self._identifiers if record[name] is None]:
            self._obstacle = self._obstacle or f"{record['origin']} has no {missing[0]}"
            return
        if self.task != "s2ef" and record["fid"] is not None:
            self._obstacle = self._obstacle or f"{record['origin']} is a frame of S2EF, not an initial structure"
            return
        vectors = np.array(record[self._vectors] if self._vectors else [], self._dtype).tobytes()
        identifier = "_".join(str(record[name]) for name in self._identifiers)
        self._parts[part].setdefault(identifier, (record["energy"], vectors))

    def write(self, path: Path) -> None:
        if self._obstacle:
            log.warning("no file for the %s leaderboard: %s.", self.task.upper(), self._obstacle)
            return
        arrays: dict[str, Any] = {}
        for part in filter(self._parts.__contains__, PARTS):
            identifiers = sorted(self._parts[part])
            energies, vectors = zip(*map(self._parts[part].__getitem__, identifiers), strict=True)
            arrays[f"{part}_ids"] = np.array(identifiers)
            if self.task != "is2rs":
                arrays[f"{part}_energy"] = np.array(energies, np.float32)
            if self._vectors:
                arrays[f"{part}_{self._vectors}"] = np.frombuffer(b"".join(vectors), self._dtype).reshape(-1, 3)
                arrays[f"{part}_chunk_idx"] = np.cumsum(list(map(len, vectors)))[:-1] // (
                    3 * np.dtype(self._dtype).itemsize
                )
        if absent := [part for part in PARTS if part not in self._parts]:
            log.warning("%s lacks %s. The leaderboard needs all four parts.", path.name, ", ".join(absent))
        np.savez_compressed(path, **arrays)
