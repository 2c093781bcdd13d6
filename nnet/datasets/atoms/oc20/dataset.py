"""Open Catalyst 2020: structure to energy and forces (S2EF), and initial structure to relaxed state (IS2RE)."""

import logging
from collections import Counter
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.discovery import find_files
from nnet.datasets.atoms.formats.base import Reader, reading
from nnet.datasets.atoms.formats.oc20_lmdb import OC20LmdbReader
from nnet.datasets.atoms.formats.oc20_shards import is_named_like_a_shard, reference_file
from nnet.datasets.atoms.formats.safe_pickle import load_pickle
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import RELAXED_ENERGY
from nnet.datasets.atoms.oc20 import download, layout
from nnet.datasets.atoms.oc20.layout import SAMPLE, Place
from nnet.datasets.atoms.structures import Structures
from nnet.errors import UserError, one_of

log = logging.getLogger(__name__)

CHOICES = {"split": ("train", "val", "test"), "task": ("s2ef", "is2re"), "energy": ("auto", "adsorption", "total")}
SHORTEST_HOLD_OUT_PERIOD = 5
MAX_HELD_OUT = 10_000
MAX_SEARCHED_FOR_RARE_ELEMENTS = 1000


class OC20(Structures):
    """The "train", "val" or "test" part of `data`; docs/oc20.md lists what `data` and `energy` can be.

    `train`, `val` and `test` replace a part by a file, folder or glob. Further arguments are those of `Structures`.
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
        self.split, self.task, self.energy = split, task, energy
        training = train or layout.split_of(data, task, "train") or data
        # The generated sample's validation set says nothing about a model trained on other data.
        validation = val or (None if train and data == SAMPLE else layout.split_of(data, task, "val"))
        self._holds_out = validation is None and split != "test"
        self._whole_of_data = training == data and (split == "train" or self._holds_out)
        self._unused_data = data if train and val and data != SAMPLE else None
        place = {"train": training, "val": validation or training, "test": test or layout.split_of(data, task, "test")}
        if (path := place[split]) is None:
            raise UserError(f"{data} has no test set. Name one with test=.")
        super().__init__(path, energy_key=energy_key or (RELAXED_ENERGY if task == "is2re" else "energy"), **arguments)

    @classmethod
    def parts(cls, data: Place, split: str, *, task: str = "s2ef", **arguments: Any) -> dict[str, "OC20"]:
        """Return the validation or test sets by name: OC20's four where they are at hand, or else one, or no test set.

        S2EF's validation sets have a million frames each, so all four are taken only if `val` names them.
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
        return self.path == SAMPLE

    @property
    def part(self) -> str | None:
        """The leaderboard's name for this set, such as "ood_ads", if its file or folder is named for one."""
        return layout.part_named_by(self.path)

    @property
    def labelled(self) -> bool:
        if self.split != "test":
            return True
        if layout.is_official_part(self.path):
            return not str(self.path).lower().startswith("test")
        return any(name in self[0] for name in ("energy", "pos_relaxed"))

    def __repr__(self) -> str:
        if self.generated:
            return "the sample (generated with EMT, not DFT)"
        if self._holds_out:
            return f"{self.path} ({'all but ' * (self.split == 'train')}one frame in {self._hold_out_period})"
        return str(self.path)

    def __len__(self) -> int:
        if not self._holds_out:
            return super().__len__()
        return len(self._held_out) if self.split == "val" else int(self._starts[-1]) - len(self._held_out)

    def _position(self, index: int) -> int:
        if not self._holds_out:
            return index
        if self.split == "val":
            return int(self._held_out[index])
        return index + int(np.searchsorted(self._kept_before_held_out, index, side="right"))

    @cached_property
    def _kept_before_held_out(self) -> np.ndarray:
        return self._held_out - np.arange(len(self._held_out))

    @property
    def _hold_out_period(self) -> int:
        return max(SHORTEST_HOLD_OUT_PERIOD, -(-int(self._starts[-1]) // MAX_HELD_OUT))

    @cached_property
    def _held_out(self) -> np.ndarray:
        """Every so many frames. In a small set, an earlier one stands in if training would lack an element."""
        total, period = int(self._starts[-1]), self._hold_out_period
        places = list(range(period - 1, total, period))
        if total <= MAX_SEARCHED_FOR_RARE_ELEMENTS:
            elements = [set(self._sample_at(place).atomic_numbers.tolist()) for place in range(total)]
            trained_on, ends, places = Counter(chain(*elements)), places, []
            for end in ends:
                spare = (
                    each for each in range(end, end - period, -1) if all(trained_on[z] > 1 for z in elements[each])
                )
                for place in islice(spare, 1):
                    places.append(place)
                    trained_on.subtract(elements[place])
        if not places:
            raise UserError(f"{self.path} has {total} structures, too few to hold any out. Give val= as well.")
        return np.array(places)

    def _files(self) -> list[Path]:
        if self._unused_data:
            log.warning(
                "data=%s is not used beside train= and val=. Type those empty to unset them.", self._unused_data
            )
        if self._whole_of_data and (held_back := layout.named(self.path, layout.HELD_BACK)):
            raise UserError(
                f"{self.path} has {held_back[0].name}, which is not for training, and nothing named train. "
                "Name the parts with train= and val=."
            )
        files = find_files(layout.fetch(self.path, self.task, self.split), recursive=False)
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
            frame.energy_name = "relaxed energy" * (self.task == "is2re")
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
