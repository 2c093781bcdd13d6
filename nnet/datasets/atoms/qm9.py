"""QM9 (Ramakrishnan et al., Sci. Data 2014; CC0): twelve properties of small organic molecules."""

import hashlib
import logging
import math
import re
import tarfile
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from nnet.arithmetic import ceil_div
from nnet.console import Progress
from nnet.datasets.atoms.cache import FORMAT, StoreReader, write_store
from nnet.datasets.atoms.discovery import find_files, open_files
from nnet.datasets.atoms.formats.base import Reader, reading
from nnet.datasets.atoms.formats.qm9_xyz import is_original, parse_original, read_original
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.splits import SPLITS, equiformer_split
from nnet.datasets.atoms.structures import Structures
from nnet.datasets.atoms.units import parse_units
from nnet.datasets.download import address, download
from nnet.errors import UserError, one_of
from nnet.files import cache_entry, cache_folder

log = logging.getLogger(__name__)

URL = "https://ndownloader.figshare.com/files"
ARCHIVE = "dsgdb9nsd.xyz.tar.bz2"
LEFT_OUT = "uncharacterized.txt"
# Numbers of molecules.
IN_ARCHIVE = 133_885
UNCHARACTERISED = 3054
KEPT = 130_831
TRAINING = 110_000
VALIDATION = 10_000
HARTREE = 27.211386246  # eV
# Subtracted per atom of H, C, N, O and F, in eV.
ATOM_ENERGIES = {
    "U0": (-13.61312172, -1029.86312267, -1485.30251237, -2042.61123593, -2713.48485589),
    "U": (-13.5745904, -1029.82456413, -1485.26398105, -2042.5727046, -2713.44632457),
    "H": (-13.54887564, -1029.79887659, -1485.2382935, -2042.54701705, -2713.42063702),
    "G": (-13.90303183, -1030.25891228, -1485.71166277, -2043.01812778, -2713.88796536),
}
ELEMENTS = (1, 6, 7, 8, 9)
_MOLECULE = re.compile(r"dsgdb9nsd_(\d+)\.xyz$")


class QM9(Structures):
    """One split of QM9 (Ramakrishnan et al., Sci. Data 2014): small organic molecules with twelve properties.

    The 3,054 uncharacterised molecules are left out of the full data set. The other 130,831 are split at random as
    Equiformer's authors do: 110,000 for training, 10,000 for validation and the rest for testing. Other data are
    split in the same proportions. A sample's `energy` is the target, in the unit `QM9.UNITS[target]`.

    Args:
        data: "qm9" to download the data set on first use. Otherwise the original archive, a folder of its files, or
            any file, folder or glob that has the targets as keys in QM9's own units (energies in Hartree).
        split: "train", "val", "test" or "all".
        target: The property to learn: "mu", "alpha", "homo", "lumo", "gap", "r2", "zpve", "U0", "U", "H", "G" or
            "Cv". The values of the free atoms are subtracted from "U0", "U", "H" and "G".
        **arguments: Keywords of `Structures`: `batch_size`, `shuffle`, `num_workers`, `collate_fn` and
            `persistent_workers`. For files of your own, `units` gives their units if those are not Hartree and Å, and
            `energy_key` the key that holds the target if it is not the target's name.

    Attributes:
        UNITS: The unit of each target. Energies are in meV.
        split: The name of the split.
        target: The name of the target.

    Example:
        ```python
        training_dataset = nnet.datasets.QM9("qm9", "train", target="gap", batch_size=128)
        evaluation_dataset = nnet.datasets.QM9("qm9", "val", target="gap", batch_size=128)
        ```
    """

    UNITS = {"mu": "D", "alpha": "bohr³", "r2": "bohr²", "Cv": "cal/(mol K)"} | dict.fromkeys(
        ("homo", "lumo", "gap", "zpve", "U0", "U", "H", "G"), "meV"
    )

    def __init__(self, data: str | Path, split: str, *, target: str = "U0", **arguments: Any) -> None:
        one_of("split", split, (*SPLITS, "all"))
        one_of("target", target, self.UNITS)
        key = arguments.pop("energy_key", None) or target
        if key != target and key in self.UNITS:
            raise UserError(
                f"energy_key is {key}, and target is {target}. Choose the property with target={key} alone."
            )
        super().__init__(data, target=key, **arguments)  # as a property, it keeps the file's unit until `_read`
        units = parse_units(self._keys.units or "", HARTREE)
        # ASE's Hartree differs from that of `ATOM_ENERGIES` in the ninth digit.
        self._energy_unit = HARTREE if math.isclose(units.energy, HARTREE, rel_tol=1e-6) else units.energy
        self._has_own_units = (self._energy_unit, units.length) != (HARTREE, 1.0)
        self.split = split
        self.target = target

    def __repr__(self) -> str:
        return f"{self.path} ({self.split})"

    def inputs_at(self, path: str | Path, to_relax: bool = False) -> dict[str, "QM9"]:
        labels = {"units": self._keys.units, "energy_key": self._keys.energy}
        return {"input": QM9(path, "all", target=self.target, batch_size=self.batch_size, **labels)}

    @cached_property
    def _readers(self) -> list[Reader]:
        path = Path(self.path).expanduser()
        if str(self.path).lower() == "qm9" and not path.exists():
            self._refuse_own_units()
            return [_convert_originals(_downloaded_archive(), [], self._keys)]
        if path.name.endswith(".tar.bz2") and path.is_file():
            self._refuse_own_units()
            return [_convert_originals(path, [], self._keys)]
        originals = sorted(path.glob("dsgdb9nsd_*.xyz"))  # looking into each of so many would take minutes
        if originals and is_original(originals[0]):
            self._refuse_own_units()
            return [_convert_originals(path, originals, self._keys)]
        files = find_files(self.path)
        if self._has_own_units and any(map(is_original, files)):
            self._refuse_own_units()
        return open_files(files, self._keys)

    def _refuse_own_units(self) -> None:
        if self._has_own_units:
            raise UserError(
                f"{self.path}: QM9's original files are in Hartree and Å, not {self._keys.units}. Leave out units=."
            )

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        total = int(self._starts[-1])
        if self.split == "all":
            return None
        validation = ceil_div(total * VALIDATION, KEPT)
        training = min(total * TRAINING // KEPT, total - validation - 1)
        return equiformer_split(self.path, total, training, validation)[self.split]

    def _read(self, reader: Reader, number: int) -> Frame:
        frame = reader[number]
        value = frame.scalar_label
        if value is None:
            frame.energy_name = self.target
        elif self.UNITS[self.target] == "meV":
            self._refuse_other_unit(frame, f"{reader.path}, frame {number}")
            per_atom = dict(zip(ELEMENTS, ATOM_ENERGIES.get(self.target, [0.0] * len(ELEMENTS)), strict=True))
            if not per_atom.keys() >= set(frame.numbers.tolist()):
                raise UserError(f"{reader.path}, frame {number}: QM9 has only H, C, N, O and F. Remove the molecule.")
            frame.energy = 1000 * (value * self._energy_unit - sum(per_atom[each] for each in frame.numbers.tolist()))
        return frame

    def _refuse_other_unit(self, frame: Frame, place: str) -> None:
        """Refuse a frame whose keys, such as `energy_unit=eV`, state another unit than the one in use."""
        if frame.extras is None or b"unit" not in frame.extras.data.lower():
            return
        pattern = rf"(?:input_)?((?:(?:{re.escape(self._keys.energy or '')}|energy)_)?units?)"
        for name, text in frame.extras.decode()[0].items():
            if not (match := re.fullmatch(pattern, name, re.IGNORECASE)):
                continue
            try:
                size = parse_units(str(text), self._energy_unit).energy
            except UserError:  # no unit that we know
                continue
            if not math.isclose(size, self._energy_unit, rel_tol=1e-6):
                raise UserError(
                    f"{place} has {match[1]}={text}, but its energies are read in {self._keys.units or 'Hartree'}. "
                    f"Use QM9(units='{text}'), or correct the key."
                )


def _convert_originals(source: Path, files: list[Path], keys: LabelKeys) -> Reader:
    """Convert an archive, or a folder's original files, into one file of the cache."""
    statuses = [(file.name, file.stat()) for file in files or [source]]
    stamps = [(name, status.st_size, status.st_mtime_ns) for name, status in statuses]
    digest = hashlib.sha256(repr((FORMAT, stamps, keys)).encode()).hexdigest()
    path = cache_folder() / "converted" / "qm9" / f"{digest[:30]}.frames"
    with cache_entry(path) as missing:
        if missing:
            molecules = (next(read_original(file, keys)) for file in files) if files else _read_archive(source, keys)
            frames = []
            with Progress("converting", len(files) or IN_ARCHIVE, "molecule") as progress:
                for frame in molecules:
                    frames.append(frame)
                    progress.update()
            left_out = _uncharacterised(source) if len(frames) == IN_ARCHIVE else set()
            frames.sort(key=lambda frame: frame.sid or 0)
            write_store(path, (frame for frame in frames if frame.sid not in left_out))
    return StoreReader(source, path)


def _read_archive(archive: Path, keys: LabelKeys) -> Iterator[Frame]:
    with reading(archive), tarfile.open(archive) as members:
        for member in members:
            if _MOLECULE.search(member.name) and (content := members.extractfile(member)):
                with reading(Path(member.name)):
                    yield parse_original(content.read(), keys)


def _downloaded_archive() -> Path:
    def fault(path: Path) -> str | None:
        with tarfile.open(path) as members:
            found = sum(_MOLECULE.search(member.name) is not None for member in members)
        return None if found == IN_ARCHIVE else f"has {found:,} molecules, not {IN_ARCHIVE:,}"

    path = cache_folder() / "qm9" / ARCHIVE
    with cache_entry(path) as missing:
        if missing:
            log.info(
                "QM9 is two downloads into %s: %s, with %s molecules, and %s. data= takes local files instead.",
                path.parent,
                ARCHIVE,
                f"{IN_ARCHIVE:,}",
                LEFT_OUT,
            )
            download(address("NNET_QM9_URL", URL, "3195389"), fault, path)
    return path


def _uncharacterised(source: Path) -> set[int]:
    """Return the molecules that failed the authors' consistency check, from a list beside them or downloaded."""

    def listed(path: Path) -> set[int]:
        rows = b"\n".join(path.read_bytes().splitlines()[9:])  # below the header
        return {int(number) for number in re.findall(rb"(?m)^\s*(\d+)\s+\S", rows)}

    def fault(path: Path) -> str | None:
        found = len(listed(path))
        return None if found == UNCHARACTERISED else f"lists {found:,} molecules, not {UNCHARACTERISED:,}"

    beside = source / LEFT_OUT, source.absolute().parent / LEFT_OUT
    path = next(filter(Path.is_file, beside), cache_folder() / "qm9" / LEFT_OUT)
    with cache_entry(path) as missing:
        if missing:
            download(address("NNET_QM9_URL", URL, "3195404"), fault, path)
    if wrong := fault(path):
        raise UserError(f"{path} {wrong}. Replace it, or delete it to have it downloaded.")
    return listed(path)
