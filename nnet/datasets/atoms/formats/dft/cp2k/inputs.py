"""What a CP2K input or restart file says, and its outputs may leave out."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase.geometry import cellpar_to_cell

from nnet.datasets.atoms.formats.base import Note, lines_of, open_text, reading
from nnet.datasets.atoms.units import unit
from nnet.errors import UserError

CHANGING_CELL = re.compile("NPT|NPE|NPH|MSST|CELL_OPT", re.IGNORECASE)  # in an ensemble or a run type
_CELL = "FORCE_EVAL/SUBSYS/CELL"
_FIXED = "MOTION/CONSTRAINT/FIXED_ATOMS"
_FALSE = ("F", "FALSE", ".FALSE.", "N", "NO", "OFF", "0")
_LONG_SECTIONS = ("COORD", "VELOCITY")

Keywords = dict[str, list[str]]  # the values of each, by a path such as "GLOBAL/PROJECT"


@dataclass(frozen=True)
class Input:
    """An input's keywords. An empty one stands for a missing file."""

    keywords: Keywords

    def _last(self, *names: str, default: str = "") -> str:
        return next((self.keywords[name][-1] for name in names if name in self.keywords), default)

    @property
    def project(self) -> str:
        return self._last("GLOBAL/PROJECT", "GLOBAL/PROJECT_NAME", default="PROJECT")

    @property
    def coordinate_files(self) -> list[str]:
        """The files that the starting geometry may be in."""
        names = ("FORCE_EVAL/SUBSYS/TOPOLOGY/COORD_FILE_NAME", "MOTION/MD/REFTRAJ/TRAJ_FILE_NAME", "@INCLUDE")
        return [file for name in names for file in self.keywords.get(name, ())]

    @property
    def forces_file(self) -> str:
        """The file that takes a single point's forces in place of the main output, if there is one."""
        name = self._last("FORCE_EVAL/PRINT/FORCES/FILENAME", default="__STD_OUT__")
        if name == "__STD_OUT__":
            return ""
        if name.startswith("="):
            return name[1:]
        return f"{name}-1_0.xyz" if "/" in name else f"{self.project}-{name}-1_0.xyz"

    @property
    def has_line_search(self) -> bool:
        """Whether it is an optimisation by conjugate gradients."""
        return self._last(f"MOTION/{self._last('GLOBAL/RUN_TYPE').upper()}/OPTIMIZER").upper() == "CG"

    @property
    def has_fixed_cell(self) -> bool:
        """Whether the whole run is known to have the cell that this file states."""
        run = self._last("GLOBAL/RUN_TYPE").upper()
        kind = self._last("MOTION/MD/ENSEMBLE") if run in ("MD", "MOLECULAR_DYNAMICS") else run
        if self._last("MOTION/MD/REFTRAJ/VARIABLE_VOLUME", default="F").upper() not in _FALSE:
            return False
        restarts = any(name.startswith("EXT_RESTART/") for name in self.keywords)
        return bool(run) and not (restarts or "@IF" in self.keywords or "$" in kind or CHANGING_CELL.search(kind))

    @property
    def cell(self) -> np.ndarray | None:
        """The cell in Å, or None if it comes from another file or is not in plain numbers."""
        if f"{_CELL}/CELL_FILE_NAME" in self.keywords:
            return None
        with suppress(ValueError, UserError):
            if lengths := self._last(f"{_CELL}/ABC"):
                angles = self._last(f"{_CELL}/ALPHA_BETA_GAMMA", f"{_CELL}/ANGLES", default="90 90 90")
                angles = re.sub(r"(?i)\[deg\]", "", angles)
                cell = cellpar_to_cell([*_lengths(lengths), *map(float, angles.split())])
            else:
                cell = np.array([_lengths(self._last(f"{_CELL}/{name}")) for name in "ABC"])
            repeats = self._last(f"{_CELL}/MULTIPLE_UNIT_CELL", default="1 1 1").split()
            return cell * np.array(repeats, dtype=int).reshape(3, 1)
        return None

    @property
    def periodic(self) -> list[str]:
        """The periodic axes, such as "XY", of the cell and of the Poisson solver."""
        names = (f"{_CELL}/PERIODIC", "FORCE_EVAL/DFT/POISSON/PERIODIC")
        return [self._last(name) for name in names if name in self.keywords]

    def fixed_atoms(self, atoms: int, forces: np.ndarray | None) -> tuple[np.ndarray | None, list[Note]]:
        """Return which atoms are held along any axis, and what to tell of that. CP2K zeroes their forces."""
        fixed = np.zeros(atoms, dtype=bool)
        for first, last in re.findall(r"(\d+)(?:\.\.(\d+))?", " ".join(self.keywords.get(f"{_FIXED}/LIST", ()))):
            fixed[int(first) - 1 : int(last or first)] = True
        notes = []
        if any(axes.upper() != "XYZ" for axes in self.keywords.get(f"{_FIXED}/COMPONENTS_TO_FIX", ())):
            notes.append(Note("atoms that are held along some axes count as fixed, since CP2K zeroes those forces"))
        may_lack_some = not self.keywords or self.keywords.keys() & {"@INCLUDE", f"{_FIXED}/MOLNAME"}
        if may_lack_some and forces is not None and forces.any() and (unlisted := ~forces.any(axis=1) & ~fixed).any():
            fixed |= unlisted
            notes.append(Note("atoms whose force is exactly zero count as fixed. Keep the input beside the output"))
        return fixed if fixed.any() else None, notes

    def printed_unit(self, section: str, default: str) -> float:
        """Return the size of the unit of the TRAJECTORY or the FORCES, whose files do not state it."""
        return size_of(self._last(f"MOTION/PRINT/{section}/UNIT", default=default))


def size_of(name: str) -> float:
    """Return the size, in eV and Å, of a unit as CP2K writes it: "eV/angstrom" or "bohr^-1*hartree"."""
    factors = sorted(name.strip("[]").split("*"), key=lambda factor: "^-" in factor)
    return unit("/".join(factors))[1]


def _lengths(text: str) -> list[float]:
    """Return three lengths in Å. A unit in brackets holds for the numbers after it."""
    size = 1.0
    lengths = []
    for word in text.split():
        if word.startswith("["):
            size = size_of(word)
        else:
            lengths.append(float(word.lower().replace("d", "e")) * size)
    if len(lengths) != 3:
        raise ValueError(text)
    return lengths


def read_input(path: Path | None) -> Input:
    """Read the keywords, with the variables of @SET filled in. Included files are not followed."""
    keywords: Keywords = {}
    if path is not None:
        with reading(path), open_text(path) as file:
            for name, value in _keywords(lines_of(file)):
                keywords.setdefault(name, []).append(value)
    return Input(keywords)


def _keywords(lines: Iterator[str]) -> Iterator[tuple[str, str]]:
    sections: list[str] = []
    variables: dict[str, str] = {}
    continued = ""
    for line in lines:
        if sections and sections[-1] in _LONG_SECTIONS and "&" not in line and "@" not in line:
            continue
        line = continued + re.split("[#!]", line)[0].strip()
        continued = line[:-1] + " " if line.endswith("\\") else ""
        if continued or not line:
            continue
        line = re.sub(r"\$\{?(\w+)\}?", lambda found: variables.get(found[1].upper(), found[0]), line)
        name, value = [*line.split(None, 1), "", ""][:2]
        name = name.upper()
        if name == "@SET":
            variable, text = [*value.split(None, 1), "", ""][:2]
            variables[variable.upper()] = text
        elif name.startswith("&END"):
            del sections[-1:]
        elif name.startswith("&"):
            sections.append(name[1:])
        else:
            yield name if name.startswith("@") else "/".join([*sections, name]), value.strip("\"'")
