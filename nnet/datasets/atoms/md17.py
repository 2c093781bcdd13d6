"""MD17 (Chmiela et al., Sci. Adv. 2017) and its revision rMD17 (Christensen and von Lilienfeld 2020)."""

import logging
import re
import shutil
import zipfile
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from nnet.datasets.atoms.discovery import find_files
from nnet.datasets.atoms.formats.sgdml import load_trajectory
from nnet.datasets.atoms.splits import SPLITS, equiformer_split
from nnet.datasets.atoms.structures import Structures
from nnet.datasets.download import address, download
from nnet.errors import UserError, one_of
from nnet.files import atomic_write, cache_entry, cache_folder

log = logging.getLogger(__name__)

MD17_URL = "http://www.quantum-machine.org/gdml/data/npz"
RMD17_URL, RMD17_ARCHIVE = "https://figshare.com/ndownloader/articles", "12672038/versions/3"
_ORIGINAL = {
    "aspirin": 211_762,
    "benzene": 627_983,
    "ethanol": 555_092,
    "malonaldehyde": 993_237,
    "naphthalene": 326_250,
    "salicylic": 320_231,
    "toluene": 442_790,
    "uracil": 133_770,
}
FRAMES = {"md17": _ORIGINAL, "rmd17": dict.fromkeys([*_ORIGINAL, "paracetamol"], 100_000) | {"azobenzene": 99_988}}
TRAINING, VALIDATION = 950, 50


class MD17(Structures):
    """The "train", "val" or "test" frames of one molecule. `data` is "md17" or "rmd17" to download, or a path.

    `most` keeps only the first so many of the split. Further arguments are those of `Structures`.
    """

    MOLECULES = tuple(sorted(FRAMES["rmd17"]))

    def __init__(
        self, data: str | Path, split: str, *, molecule: str = "aspirin", most: int | None = None, **arguments: Any
    ) -> None:
        one_of("split", split, SPLITS)
        super().__init__(data, **arguments)
        self.split, self.molecule, self._most = split, molecule, most if most and most > 0 else None
        self._edition = str(data).lower() if str(data).lower() in FRAMES and not Path(data).exists() else None
        if self._edition and molecule not in FRAMES[self._edition]:
            raise UserError(f"{data} has no {molecule}. Choose from {', '.join(FRAMES[self._edition])}.")

    def __repr__(self) -> str:
        return f"{self.path}{f' {self.molecule}' * bool(self._edition)} ({self.split})"

    @cached_property
    def _own_splits(self) -> dict[str, list[Path]]:
        """The files of a folder that are named for training and for testing, if it has both."""
        folder = Path(self.path).expanduser()
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        files = [file for file in files if re.search(r"\.(npz|xyz|extxyz|traj)(\.|$)", file.name, re.IGNORECASE)]
        files = self._of_molecule(files)
        found = {name: [file for file in files if _is_named(file, name)] for name in ("train", "test")}
        return found if all(found.values()) else {}

    def _of_molecule(self, files: list[Path]) -> list[Path]:
        """Of files named for several molecules, keep this one's."""
        named = [molecule for molecule in self.MOLECULES if any(_is_named(file, molecule) for file in files)]
        if len(named) < 2:
            return files
        if self.molecule not in named:
            raise UserError(f"{self.path} has {', '.join(named)}. Choose one with molecule=.")
        return [file for file in files if _is_named(file, self.molecule)]

    def _files(self) -> list[Path]:
        if self._edition:
            return [_downloaded(self._edition, self.molecule)]
        if self._own_splits:
            return self._own_splits["test" if self.split == "test" else "train"]
        arrays = self._of_molecule(sorted(Path(self.path).expanduser().glob("*.npz")))
        if len(arrays) > 1:
            raise UserError(f"{self.path} has {', '.join(file.name for file in arrays)}. Name one file in data=.")
        return arrays or find_files(self.path)

    @cached_property
    def _chosen(self) -> np.ndarray:
        total = int(self._starts[-1])
        if self._own_splits and self.split == "test":
            return np.arange(total)[: self._most]
        validation = min(VALIDATION, -(-total // 20))
        training = min(TRAINING, total - validation * (1 if self._own_splits else 2))
        return equiformer_split(self.path, total, training, validation)[self.split][: self._most]


def _is_named(file: Path, word: str) -> bool:
    return re.search(rf"(?<![a-z]){word}", file.name.lower()) is not None


def _downloaded(edition: str, molecule: str) -> Path:
    name = f"{edition}_{'benzene2017' if (edition, molecule) == ('md17', 'benzene') else molecule}.npz"
    path, frames = cache_folder() / "md17" / name, FRAMES[edition][molecule]
    with cache_entry(path) as missing:
        if missing and edition == "md17":
            log.info(
                "MD17's %s, %s frames, goes to %s. data= takes local files instead.", name, f"{frames:,}", path.parent
            )
            download(address("NNET_MD17_URL", MD17_URL, name), partial(_fault, frames), path)
        elif missing:
            archive = path.with_name("rmd17.zip")
            with cache_entry(archive) as to_fetch:
                if to_fetch:
                    log.info(
                        "rMD17, one archive of ten molecules, goes to %s. data= takes local files instead.", archive
                    )
                fault = partial(_fault_in_archive, name, frames)
                download(address("NNET_RMD17_URL", RMD17_URL, RMD17_ARCHIVE), fault, archive)
            with zipfile.ZipFile(archive) as members, atomic_write(path) as file:
                shutil.copyfileobj(members.open(_members(members)[name]), file)
    return path


def _fault(frames: int, file: Path | IO[bytes]) -> str | None:
    found = len(load_trajectory(file).energies)
    return None if found == frames else f"has {found:,} frames, not {frames:,}"


def _members(archive: zipfile.ZipFile) -> dict[str, str]:
    return {PurePosixPath(name).name: name for name in archive.namelist()}


def _fault_in_archive(name: str, frames: int, path: Path) -> str | None:
    with zipfile.ZipFile(path) as archive:
        members = _members(archive)
        return _fault(frames, archive.open(members[name])) if name in members else f"has no {name}"
