"""Open Catalyst 2020: structure to energy and forces (S2EF), and initial structure to relaxed state (IS2RE)."""

import logging
from collections import Counter
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.datasets.atoms.formats.base import Reader, reading
from nnet.datasets.atoms.formats.oc20_lmdb import OC20LmdbReader
from nnet.datasets.atoms.formats.oc20_shards import is_named_like_a_shard, reference_file
from nnet.datasets.atoms.formats.safe_pickle import load_pickle
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import RELAXED_ENERGY
from nnet.datasets.atoms.oc20 import download, layout
from nnet.datasets.atoms.oc20.layout import SAMPLE, Place
from nnet.datasets.atoms.splits import geometry_key
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError, one_of
from nnet.options import earlier_run

log = logging.getLogger(__name__)

CHOICES = {"split": ("train", "val", "test"), "task": ("s2ef", "is2re"), "energy": ("auto", "adsorption", "total")}
MIN_HOLD_OUT_PERIOD = 5
MAX_REMEMBERED = 64  # held-out frames by which a later command tells that the files have changed
MAX_HELD_OUT = 10_000
MAX_SEARCHED_FOR_RARE_ELEMENTS = 1000  # frames in the set


class OC20(Structures):
    """One split of Open Catalyst 2020 (Chanussot et al., ACS Catal. 2021), or of other files in its manner.

    Official sets are downloaded into the cache on first use. If `data` has no validation set, every fifth frame is
    held out for validation, or fewer where that would exceed 10,000. Samples are those of `Structures`. For IS2RE,
    `energy` is the relaxed energy, and `pos_relaxed` holds the relaxed positions.

    Args:
        data: "sample" for a small generated set, labelled by EMT and not by DFT. An official size: "200k", "2M",
            "20M" or "all" for S2EF, and "10k", "100k" or "all" for IS2RE. A folder with `train/` and `val/`. Or any
            other file, folder or glob. Folders are not searched recursively.
        split: "train", "val" or "test".
        task: "s2ef" (structure to energy and forces) or "is2re" (initial structure to relaxed energy or positions).
        train: A file, folder or glob that replaces the training set of `data`.
        val: A file, folder, glob or official name, such as "val_ood_ads", that replaces the validation set.
        test: A file, folder, glob or official name, such as "test_id", that replaces the test set.
        energy: "auto" gives adsorption energies for raw shards, and the stored energies for other files.
            "adsorption" does the same, but refuses files other than LMDBs that have no reference energies. "total"
            gives total energies, for which it adds to an LMDB's energies those of `oc20_ref.pkl`.
        energy_key: The key of the energy. With None, it is "energy" for S2EF and "y_relaxed" for IS2RE.
        **arguments: Keywords of `Structures`, such as `batch_size`, `shuffle` and `num_workers`.

    Attributes:
        split: The name of the split.
        task: The name of the task.

    Example:
        ```python
        training_dataset = nnet.datasets.OC20("sample", "train", batch_size=8)
        evaluation_dataset = nnet.datasets.OC20("sample", "val", batch_size=8)
        ```
    """

    def __init__(
        self,
        data: Place,
        split: str,
        *,
        task: str = "s2ef",
        train: Place | None = None,
        val: Place | None = None,
        test: Place | None = None,
        energy: str = "auto",
        energy_key: str | None = None,
        **arguments: Any,
    ) -> None:
        for name, value in {"split": split, "task": task, "energy": energy}.items():
            one_of(name, value, CHOICES[name])
        self.split = split
        self.task = task
        self.energy = energy
        training = train or layout.split_of(data, task, "train") or data
        # The generated sample's validation set says nothing about a model trained on other data.
        validation = val or (None if train and data == SAMPLE else layout.split_of(data, task, "val"))
        self._earlier_split = earlier_run().split
        self._holds_out = validation is None and split != "test"
        self._trains_on_all_of_data = training == data and (split == "train" or self._holds_out)
        self._unused_data = data if train and val and data != SAMPLE else None
        paths = {"train": training, "val": validation or training, "test": test or layout.split_of(data, task, "test")}
        path = paths[split]
        if path is None:
            raise UserError(f"{data} has no test set. Name one with test=.")
        super().__init__(path, energy_key=energy_key or (RELAXED_ENERGY if task == "is2re" else "energy"), **arguments)

    @classmethod
    def parts(cls, data: Place, split: str, *, task: str = "s2ef", **arguments: Any) -> dict[str, "OC20"]:
        """Return all the validation sets, or all the test sets, by name.

        OC20 has four of each: in domain, and out of domain in adsorbates, in catalysts and in both. S2EF's validation
        sets have a million frames each, so all four are taken only if `val` names them, as `val="official"` does.

        Args:
            data: The data, as for `OC20`.
            split: "val" or "test".
            task: "s2ef" or "is2re".
            **arguments: The other keywords of `OC20`, such as `val`, `test`, `energy` and `batch_size`.

        Returns:
            The sets under names such as "val_id" and "val_ood_ads" if there are several, or one set under the name
            of the split. The dict is empty if there is no test set.
        """
        given = arguments.get(split)
        found = layout.parts_in(given or data, task, split) if given or (task, split) != ("s2ef", "val") else {}
        if found:
            chosen: dict[str, dict[str, Any]] = {name: arguments | {split: place} for name, place in found.items()}
            sets = {name: cls(data, split, task=task, **each) for name, each in chosen.items()}
            return sets if len(sets) > 1 else {split: sets.popitem()[1]}
        if split == "test" and not (given or layout.split_of(data, task, split)):
            return {}
        return {split: cls(data, split, task=task, **arguments)}

    def inputs_at(self, path: Place, to_relax: bool = False) -> dict[str, "OC20"]:
        task = "is2re" if to_relax else self.task  # which decides what an official name means
        arguments: dict[str, Any] = {"task": task, "energy": self.energy, "batch_size": self.batch_size}
        places = layout.parts_in(path, task, "test") or layout.parts_in(path, task, "val") or {"input": path}
        return {name: self._as_input(OC20(place, "test", test=place, **arguments)) for name, place in places.items()}

    @property
    def generated(self) -> bool:
        """Whether this is the generated sample, whose labels are not from DFT."""
        return self.path == SAMPLE

    @property
    def part(self) -> str | None:
        """The leaderboard's name for this set, such as "ood_ads", if its file or folder is named for one."""
        return layout.part_named_by(self.path)

    @property
    def labelled(self) -> bool:
        """Whether the set has labels to score. The official test sets have none."""
        if self.split != "test":
            return True
        if layout.is_official_part(self.path):
            return not str(self.path).lower().startswith("test")
        return any(name in self[0] for name in ("energy", "pos_relaxed"))

    def __repr__(self) -> str:
        if self.generated:
            return "the sample (generated with EMT, not DFT)"
        if self._holds_out:
            frames = "all but one frame" if self.split == "train" else "one frame"
            return f"{self.path} ({frames} in {self._hold_out_period})"
        return str(self.path)

    def __len__(self) -> int:
        if not self._holds_out:
            return super().__len__()
        return len(self._held_out) if self.split == "val" else int(self._starts[-1]) - len(self._held_out)

    def _frame_index(self, index: int) -> int:
        if not self._holds_out:
            return index
        if self.split == "val":
            return int(self._held_out[index])
        return index + int(np.searchsorted(self._kept_before_held_out, index, side="right"))

    @cached_property
    def _kept_before_held_out(self) -> np.ndarray:
        """The number of training frames that come before each held-out frame."""
        return self._held_out - np.arange(len(self._held_out))

    @property
    def _hold_out_period(self) -> int:
        return max(MIN_HOLD_OUT_PERIOD, ceil_div(int(self._starts[-1]), MAX_HELD_OUT))

    @cached_property
    def _held_out(self) -> np.ndarray:
        """The index of the last frame of each period."""
        total = int(self._starts[-1])
        period = self._hold_out_period
        frame_indices = list(range(period - 1, total, period))
        if total <= MAX_SEARCHED_FOR_RARE_ELEMENTS:
            frame_indices = self._sparing_rare_elements(frame_indices, period, total)
        if not frame_indices:
            raise UserError(f"{self.path} has {total} structures, too few to hold any out. Give val= as well.")
        earlier = (self._earlier_split or {}).get("held_out")
        if earlier and self.split == "val" and earlier != self._some_geometries(frame_indices):
            log.warning(
                "%s has changed since the run, so the frames that are held out now may have been trained on. "
                "Restore it, or name other frames with val=.",
                self.path,
            )
        return np.array(frame_indices)

    @property
    def stored_split(self) -> dict[str, str] | None:
        return {"held_out": self._some_geometries(self._held_out.tolist())} if self._holds_out else None

    def _some_geometries(self, frame_indices: list[int]) -> str:
        spread = frame_indices[:: ceil_div(len(frame_indices), MAX_REMEMBERED)]
        return " ".join(f"{geometry_key(self._frame_at(index)[0]):x}" for index in spread)

    def _sparing_rare_elements(self, ends: list[int], period: int, total: int) -> list[int]:
        """From each period, choose the latest frame without which training still has every element, if any."""
        elements = [set(self._sample_at(frame_index).atomic_numbers.tolist()) for frame_index in range(total)]
        frames_with_element = Counter(chain.from_iterable(elements))
        frame_indices = []
        for end in ends:
            for frame_index in range(end, end - period, -1):
                if all(frames_with_element[element] > 1 for element in elements[frame_index]):
                    frame_indices.append(frame_index)
                    frames_with_element.subtract(elements[frame_index])
                    break
        return frame_indices

    def _files(self) -> list[Path]:
        if self._unused_data:
            log.warning(
                "data=%s is not used beside train= and val=. Type those empty to unset them.", self._unused_data
            )
        if self._trains_on_all_of_data and (held_back := layout.named(self.path, layout.HELD_BACK)):
            raise UserError(
                f"{self.path} has {held_back[0].name}, which is not for training, and nothing named train. "
                "Name the parts with train= and val=."
            )
        files = self._find(layout.fetch(self.path, self.task, self.split), recursive=False)
        for file in files:
            # An input may well be called 0.extxyz, as a relaxation's trajectories are.
            is_shard = is_named_like_a_shard(file) and (self.split != "test" or file.suffix == ".xz")
            if self.energy != "total" and is_shard and not reference_file(file):
                raise UserError(
                    f"{file}: its reference energies, {file.name.split('.')[0]}.txt.xz, are missing. "
                    "Put that file beside it, or pass energy=total."
                )
        if self.energy == "total" and any(file.suffix.lower() == ".lmdb" for file in files):
            beside = files[0].with_name("oc20_ref.pkl")
            self._references = _read_references(beside if beside.exists() else download.reference_energies_file())
        return files

    def _read(self, reader: Reader, number: int) -> Frame:
        frame = reader[number]
        if frame.energy is None:
            frame.energy_name = "relaxed energy" if self.task == "is2re" else ""
            return frame
        if isinstance(reader, OC20LmdbReader):  # the official ones hold adsorption energies
            if self.energy == "total":
                if f"random{frame.sid}" not in self._references:
                    raise UserError(
                        f"{reader.path}, frame {number}: system {frame.sid} has no reference energy in oc20_ref.pkl. "
                        "If the file holds total energies already, pass energy=auto."
                    )
                frame.energy += self._references[f"random{frame.sid}"]
        elif frame.reference_energy is None:
            if self.energy == "adsorption" and not self.generated:
                raise UserError(
                    f"{reader.path} has no reference energies to make adsorption energies from. "
                    "Pass energy=auto to use its energies as they are."
                )
        elif self.energy != "total":
            frame.energy -= frame.reference_energy
        return frame


def _read_references(path: Path) -> dict[str, float]:
    with reading(path):
        return {system: float(energy) for system, energy in load_pickle(path.read_bytes()).items()}
