"""Open Catalyst 2020, structure to energy and forces (S2EF)."""

import glob
import logging
import re
from pathlib import Path
from typing import Any

from nnet.datasets import oc20_download
from nnet.datasets.discovery import find_files, is_companion
from nnet.datasets.frame import Frame
from nnet.datasets.oc20_lmdb import OC20LmdbReader
from nnet.datasets.oc20_sample import sample_folder
from nnet.datasets.oc20_shards import is_named_like_a_shard, reference_file
from nnet.datasets.pickles import load_pickle
from nnet.datasets.reader import Reader, reading
from nnet.datasets.structures import Structures
from nnet.errors import UserError

log = logging.getLogger(__name__)

ENERGIES = ("auto", "adsorption", "total")
SHORTEST_HOLD_OUT_PERIOD = 5
MOST_HELD_OUT = 10_000
_TRAINING = re.compile(r"train(ing)?($|[._-])")
_VALIDATION = re.compile(r"val(id|idation)?($|\.)")
_HELD_BACK = re.compile(r"(val|valid|validation|test)($|[._-])", re.IGNORECASE)


class OC20(Structures):
    """The "train" or "val" part of `data`; docs/oc20.md lists what `data` and `energy` can be.

    `train` and `val` replace a part by a file, folder or glob. Further arguments are those of `Structures`.
    """

    def __init__(
        self,
        data: str | Path,
        split: str,
        *,
        train: str | Path | None = None,
        val: str | Path | None = None,
        energy: str = "auto",
        **arguments: Any,
    ) -> None:
        if split not in ("train", "val"):
            raise UserError(f"split must be 'train' or 'val', not {split!r}.")
        if energy not in ENERGIES:
            raise UserError(f"energy must be one of {', '.join(ENERGIES)}, not {energy!r}.")
        self.split, self.energy = split, energy
        training = train or _part_of(data, "train") or data
        # The generated sample's validation set says nothing about a model trained on other data.
        validation = val or (None if train and data == "sample" else _part_of(data, "val"))
        self._holds_out = validation is None
        self._whole_of_data = training == data and (split == "train" or validation is None)
        self._unused_data = data if train and val and data != "sample" else None
        super().__init__(training if split == "train" or validation is None else validation, **arguments)

    @property
    def generated(self) -> bool:
        return self.path == "sample"

    def __repr__(self) -> str:
        if self.generated:
            return "the sample (generated with EMT, not DFT)"
        if self._holds_out:
            return f"{self.path} ({'all but ' * (self.split == 'train')}one frame in {self._hold_out_period})"
        return str(self.path)

    def __len__(self) -> int:
        total = super().__len__()
        if not self._holds_out:
            return total
        if total < SHORTEST_HOLD_OUT_PERIOD:
            raise UserError(f"{self.path} has {total} structures, too few to hold any out. Give val= as well.")
        held_out = total // self._hold_out_period
        return held_out if self.split == "val" else total - held_out

    @property
    def _hold_out_period(self) -> int:
        return max(SHORTEST_HOLD_OUT_PERIOD, -(-super().__len__() // MOST_HELD_OUT))

    def _position(self, index: int) -> int:
        if not self._holds_out:
            return index
        period = self._hold_out_period
        return (index + 1) * period - 1 if self.split == "val" else index + index // (period - 1)

    def _files(self) -> list[Path]:
        if self.generated:
            return find_files(sample_folder(self.split))
        if self._unused_data:
            log.warning(
                "data=%s is not used beside train= and val=. Type those empty to unset them.", self._unused_data
            )
        if self._whole_of_data and (held_back := _named(self.path, _HELD_BACK)):
            raise UserError(
                f"{self.path} has {held_back[0].name}, which is not for training, and nothing named train. "
                "Name the parts with train= and val=."
            )
        archive = _official(self.path, oc20_download.TRAINING | oc20_download.VALIDATION)
        files = find_files(oc20_download.shards_of(archive) if archive else self.path)
        for file in files:
            if self.energy != "total" and is_named_like_a_shard(file) and not reference_file(file):
                raise UserError(
                    f"{file}: its reference energies, {file.name.split('.')[0]}.txt.xz, are missing. "
                    "Put that file beside it, or pass energy=total."
                )
        if self.energy == "total" and any(file.suffix.lower() == ".lmdb" for file in files):
            beside = files[0].with_name("oc20_ref.pkl")
            self._references = _read_references(beside if beside.exists() else oc20_download.reference_energies_file())
        return files

    def _read(self, reader: Reader, number: int) -> Frame:
        frame = reader[number]
        if frame.energy is None:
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
            if self.energy == "adsorption":
                raise UserError(
                    f"{reader.path} has no reference energies to make adsorption energies from. "
                    "Pass energy=auto to use its energies as they are."
                )
        elif self.energy != "total":
            frame.energy -= frame.reference_energy
        return frame


def _official(name: str | Path, archives: dict[str, oc20_download.Archive]) -> oc20_download.Archive | None:
    """Look up an official name. A file or folder of that name wins."""
    return None if Path(name).exists() else archives.get(str(name).lower())


def _part_of(data: str | Path, split: str) -> str | Path | None:
    if data == "sample":
        return data
    if _official(data, oc20_download.TRAINING):
        return data if split == "train" else "val_id"
    folder = Path(data).expanduser()
    # In the official layout, s2ef/2M/train goes with s2ef/all/val_id.
    places = ["train"] if split == "train" else ["val", "val_id", "train/../../all/val_id"]
    if standard := next((folder / place for place in places if (folder / place).is_dir()), None):
        return standard
    if not (named := _named(folder, _TRAINING if split == "train" else _VALIDATION)):
        return None
    if len(named) == 1:
        return named[0]
    return f"{glob.escape(str(folder))}/{'train' if split == 'train' else named[0].name.split('.')[0] + '.'}*"


def _named(folder: str | Path, pattern: re.Pattern[str]) -> list[Path]:
    folder = Path(folder).expanduser()
    entries = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in entries if pattern.match(path.name) and not is_companion(path)]


def _read_references(path: Path) -> dict[str, float]:
    with reading(path):
        return {system: float(energy) for system, energy in load_pickle(path.read_bytes()).items()}
