"""MD17 (Chmiela et al., Sci. Adv. 2017) and its revision rMD17 (Christensen and von Lilienfeld 2020)."""

import io
import logging
import re
import tarfile
import zipfile
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.datasets.atoms.discovery import entries_of, find_files
from nnet.datasets.atoms.formats.training_sets.sgdml import load_trajectory
from nnet.datasets.atoms.splits import SPLITS, equiformer_split
from nnet.datasets.atoms.structures import Structures
from nnet.datasets.download import address, download, wrong_md5
from nnet.errors import UserError, first_line, one_of
from nnet.files import atomic_write, cache_entry, cache_folder

log = logging.getLogger(__name__)

MD17_URL = "http://www.quantum-machine.org/gdml/data/npz"
RMD17_URL = "https://ndownloader.figshare.com/files"
# Version 4 of figshare's article 12672038: each file's id and MD5. The checksums are second-hand, so a file with
# another one is only warned of.
RMD17_FILES = {
    "aspirin": (62265757, "17fd6fb69066888613f7e16b358a7553"),
    "azobenzene": (62265754, "be79df918468eb3579aa73a0becf7390"),
    "benzene": (62265739, "18c9242bc90fbf28215f6dd81e650f16"),
    "ethanol": (62265733, "eb837fb8deb27d4e0d52f71a03aff776"),
    "malonaldehyde": (62265736, "cdc1d70c0c34062ddde6e5071eb6fe21"),
    "naphthalene": (62265751, "0efba19c9907e3852318b1e6008b3b9e"),
    "paracetamol": (62265760, "ba10784f7b67635427085f6d7ec2dd97"),
    "salicylic": (62265748, "900fedf242da438400fa4293348d7dd1"),
    "toluene": (62265742, "0f2913d51f8149c90ab28d697a076f64"),
    "uracil": (62265745, "992a4479c28a07e0cce6da964805be31"),
}
# Version 3 has all molecules in the tar, and the tar in the zip.
RMD17_ZIP = "rmd17.zip"
RMD17_TAR = "rmd17.tar.bz2"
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
TRAINING = 950
VALIDATION = 50


class MD17(Structures):
    """One split of a molecule's trajectory from MD17 (Chmiela et al. 2017) or its revision rMD17.

    The frames are split at random as Equiformer's authors do: 950 for training, 50 for validation and the rest for
    testing. Of 1,000 frames or fewer, a twentieth is for validation and a twentieth for testing. Samples are in eV
    and Å.

    Args:
        data: "md17" or "rmd17" to download that data set on first use. Otherwise a file, folder or glob. If a folder
            has files named for `train` and for `test`, the first are split into training and validation frames, and
            the second are the test set.
        split: "train", "val" or "test".
        molecule: The molecule to download, one of `MD17.MOLECULES`. It also chooses among local files that are
            named for several molecules.
        most: The maximum number of frames to keep, from the start of the split. None or 0 keeps all.
        **arguments: Keywords of `Structures`, such as `batch_size`, `shuffle` and `units`.

    Attributes:
        MOLECULES: The names of rMD17's ten molecules. MD17 lacks azobenzene and paracetamol.
        split: The name of the split.
        molecule: The name of the molecule.

    Example:
        ```python
        training_dataset = nnet.datasets.MD17("rmd17", "train", molecule="ethanol")
        test_dataset = nnet.datasets.MD17("rmd17", "test", molecule="ethanol", most=1000)
        ```
    """

    MOLECULES = tuple(sorted(FRAMES["rmd17"]))

    def __init__(
        self, data: str | Path, split: str, *, molecule: str = "aspirin", most: int | None = None, **arguments: Any
    ) -> None:
        one_of("split", split, SPLITS)
        super().__init__(data, **arguments)
        self.split = split
        self.molecule = molecule
        self._max_frames = most if most and most > 0 else None
        self._edition = str(data).lower() if str(data).lower() in FRAMES and not Path(data).exists() else None
        if self._edition and molecule not in FRAMES[self._edition]:
            raise UserError(f"{data} has no {molecule}. Choose from {', '.join(FRAMES[self._edition])}.")

    def __repr__(self) -> str:
        source = f"{self.path} {self.molecule}" if self._edition else self.path
        return f"{source} ({self.split})"

    @cached_property
    def _named_splits(self) -> dict[str, list[Path]]:
        """The files of a folder that are named for training and for testing, if it has both."""
        files = entries_of(self.path)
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
        if self._named_splits:
            return self._named_splits["test" if self.split == "test" else "train"]
        arrays = self._of_molecule(sorted(Path(self.path).expanduser().glob("*.npz")))
        if len(arrays) > 1:
            raise UserError(f"{self.path} has {', '.join(file.name for file in arrays)}. Name one file in data=.")
        return arrays or find_files(self.path)

    @cached_property
    def _chosen(self) -> np.ndarray:
        total = int(self._starts[-1])
        if self._named_splits and self.split == "test":
            return np.arange(total)[: self._max_frames]
        validation = min(VALIDATION, ceil_div(total, 20))
        training = min(TRAINING, total - validation * (1 if self._named_splits else 2))
        return equiformer_split(self.path, total, training, validation)[self.split][: self._max_frames]


def _is_named(file: Path, word: str) -> bool:
    """Whether a word of the file's name starts with `word`."""
    return re.search(rf"(?<![a-z]){word}", file.name.lower()) is not None


def _downloaded(edition: str, molecule: str) -> Path:
    name = f"{edition}_{'benzene2017' if (edition, molecule) == ('md17', 'benzene') else molecule}.npz"
    path = cache_folder() / "md17" / name
    frames = FRAMES[edition][molecule]
    with cache_entry(path) as missing:
        if missing and not (edition == "rmd17" and _take_from_archive(path, frames)):
            title = "MD17" if edition == "md17" else "rMD17"
            log.info(
                "%s's %s, %s frames, goes to %s. data= takes local files instead.",
                title,
                name,
                f"{frames:,}",
                path.parent,
            )
            if edition == "md17":
                download(address("NNET_MD17_URL", MD17_URL, name), partial(_check_trajectory, frames), path)
            else:
                _download_rmd17(molecule, frames, path)
    return path


def _check_trajectory(frames: int, file: Path | IO[bytes]) -> str | None:
    found = len(load_trajectory(file).energies)
    return None if found == frames else f"has {found:,} frames, not {frames:,}"


def _download_rmd17(molecule: str, frames: int, path: Path) -> None:
    number, md5 = RMD17_FILES[molecule]
    url = address("NNET_RMD17_URL", RMD17_URL, str(number))
    download(url, lambda file: None if _is_archive(file) else _check_trajectory(frames, file), path)
    if _is_archive(path):  # a mirror of version 3
        path.replace(path.with_name(RMD17_ZIP))
        if not _take_from_archive(path, frames):
            raise UserError(f"{url} is an archive without a usable {path.name}. Download the file yourself to {path}.")
    elif fault := wrong_md5(md5)(path):
        log.warning("%s %s. It has the expected %s frames, and is used.", path, fault, f"{frames:,}")


def _is_archive(path: Path) -> bool:
    """Whether a zip holds trajectories. A single npz is a zip too, of arrays."""
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith((".npz", RMD17_TAR)) for name in archive.namelist())


def _take_from_archive(path: Path, frames: int) -> bool:
    """Write a molecule's file from an archive of version 3 beside it. Return whether there was one that has it."""
    for archive in filter(Path.is_file, (path.with_name(RMD17_ZIP), path.with_name(RMD17_TAR))):
        log.info("Unpacking %s from %s", path.name, archive)
        try:
            with archive.open("rb") as packed:
                content = (_from_zip if archive.name == RMD17_ZIP else _from_tar)(packed, path.name)
            fault = _check_trajectory(frames, io.BytesIO(content)) if content else "is absent"
        except Exception as error:  # parsers raise anything on damaged input
            content, fault = None, f"cannot be read ({first_line(error)})"
        if content and not fault:
            with atomic_write(path) as file:
                file.write(content)
            return True
        log.warning("%s is not used: its %s %s.", archive, path.name, fault)
    return False


def _from_zip(packed: IO[bytes], name: str) -> bytes | None:
    with zipfile.ZipFile(packed) as archive:
        members = {PurePosixPath(member).name: member for member in archive.namelist()}
        if name in members:
            return archive.read(members[name])
        return _from_tar(archive.open(members[RMD17_TAR]), name) if RMD17_TAR in members else None


def _from_tar(packed: IO[bytes], name: str) -> bytes | None:
    with tarfile.open(fileobj=packed, mode="r|bz2") as archive:
        for member in archive:
            if PurePosixPath(member.name).name == name and (content := archive.extractfile(member)):
                return content.read()
    return None
