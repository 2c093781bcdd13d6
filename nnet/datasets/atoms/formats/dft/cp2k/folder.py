"""Which of the files in a folder belong to one CP2K calculation."""

import re
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from nnet.datasets.atoms.formats.base import COMPRESSED, ending, head
from nnet.datasets.atoms.formats.dft.cp2k.inputs import Input, read_input
from nnet.datasets.atoms.formats.dft.text import is_bare_geometry
from nnet.errors import UserError
from nnet.files import version_of

# The second line of a frame: CP2K's own, or that of FORMAT EXTXYZ, whose energy is in Hartree too.
TITLE = re.compile(
    r" *i = *(?P<step>\d+)(?P<time>, time = *\S+)?, E = *(?P<energy>[^\s,]+)"
    r'|Lattice="(?P<cell>[^"]*)" Properties=species:S:1:(?:pos|force|velo):R:3 pbc="(?P<pbc>[^"]*)"'
    r" Step=(?P<extended_step>\d+) Time=(?P<extended_time>\S+) Energy=(?P<extended_energy>\S+)"
)
_NAME = re.compile(r"(?P<start>(?:.*[-_.])?)(?P<kind>pos|frc|vel)(?P<end>(?:-.+)?)\.xyz")


class Trajectory(NamedTuple):
    """The files of a run that moves atoms."""

    positions: Path
    forces: Path | None
    cells: Path | None
    stresses: Path | None
    input: Path | None
    outputs: list[Path]
    unread: list[Path]  # velocities and the starting geometry, which look like data

    def files(self) -> list[Path]:
        return [*filter(None, self[:5]), *self.outputs, *self.unread]


class _Folder(NamedTuple):
    """A folder's files, by the project that they name."""

    outputs: dict[str, list[Path]]
    inputs: dict[str, list[Path]]
    positions: list[Path]
    forces: list[Path]


def is_output(path: Path) -> bool:
    return re.search(r"(?m)^ CP2K\| version string:", head(path)) is not None


def is_trajectory(path: Path) -> bool:
    """Whether it holds positions, forces or velocities, which all look the same."""
    return ending(path) == ".xyz" and any(map(TITLE.match, head(path).splitlines()))


def _stated(output: Path, name: str) -> str:
    found = re.search(rf"\| {name} +(\S.*)", head(output))
    return found[1].strip() if found else ""


def _existing(folder: Path, *names: str) -> Path | None:
    files = (folder / (Path(name).name + packed) for name in names if name for packed in ("", *COMPRESSED))
    return next(filter(Path.is_file, files), None)


def _name_of(path: Path) -> re.Match[str] | None:
    return _NAME.fullmatch(path.stem if path.suffix in COMPRESSED else path.name)


def input_of(output: Path) -> Path | None:
    """Return the input that an output names, if it lies beside it."""
    name = _stated(output, "Input file name")
    return _existing(output.parent, name) if name == Path(name).name else None


def _starting_geometry(folder: Path, *names: str) -> list[Path]:
    files = [_existing(folder, name) for name in names if Path(name).parent == Path()]
    return [file for file in files if file and is_bare_geometry(file) and not _name_of(file)]


def forces_of(output: Path, settings: Input) -> Path | None:
    """Return the file with a single point's forces, if it lies beside the output."""
    return _existing(output.parent, settings.forces_file) if Path(settings.forces_file).parent == Path() else None


def files_of_output(output: Path) -> list[Path]:
    """Return an output, its input, its forces and its starting geometry."""
    input_file = input_of(output)
    names = [_stated(output, "Coordinate file name")]
    forces = None
    with suppress(UserError):  # reading the output reports it
        settings = read_input(input_file)
        names += settings.coordinate_files
        forces = forces_of(output, settings)
    return [output, *filter(None, [input_file, forces]), *_starting_geometry(output.parent, *names)]


@lru_cache(maxsize=4)  # each trajectory of a folder asks in turn
def _listed(folder: Path, version: object) -> _Folder:
    listed = _Folder({}, {}, [], [])
    files = {file for file in folder.iterdir() if file.is_file() and not file.name.startswith(".")}
    for file in sorted(file for file in files if not (file.suffix in COMPRESSED and file.with_suffix("") in files)):
        if name := _name_of(file):
            {"pos": listed.positions, "frc": listed.forces}.get(name["kind"], []).append(file)
        elif ending(file) in (".inp", ".in"):
            with suppress(UserError):
                if (found := read_input(file)).keywords:
                    listed.inputs.setdefault(found.project, []).append(file)
        elif is_output(file) and not _stated(file, "Run type").startswith("ENERGY"):
            listed.outputs.setdefault(_stated(file, "Project name"), []).append(file)
    return listed


def _title(path: Path) -> list[str]:
    return head(path).lstrip().splitlines()[1:2]


def positions_of(path: Path) -> Path | None:
    """Return the file of positions that a trajectory's file belongs to, or None if there is none."""
    if not (name := _name_of(path)):
        return None
    if name["kind"] == "pos":
        return path
    if named := _existing(path.parent, f"{name['start']}pos{name['end']}.xyz"):
        return named
    # FILENAME gave the forces another name.
    others = _listed(path.parent, version_of(path.parent)).positions
    return next((file for file in others if _title(file) == _title(path) and not _sibling(file, name["kind"])), None)


def _sibling(positions: Path, kind: str) -> Path | None:
    name = _name_of(positions)
    return name and _existing(positions.parent, f"{name['start']}{kind}{name['end']}.xyz")


def trajectory_of(positions: Path) -> Trajectory:
    """Find the other files by the project's name, or by being the only ones in the folder."""
    folder = positions.parent
    listed = _listed(folder, version_of(folder))
    name = _name_of(positions)
    assert name is not None
    project = name["start"][:-1]
    is_alone = len(listed.positions) == 1
    outputs = listed.outputs.get(project, [])
    if not outputs and is_alone and len(listed.outputs) == 1:
        [(project, outputs)] = listed.outputs.items()
    inputs = listed.inputs.get(project, [])
    named = [file for output in outputs if (file := input_of(output))]
    input_file = _existing(folder, f"{project}-1.restart") or next(iter(named or inputs * (len(inputs) == 1)), None)
    forces = _sibling(positions, "frc") or next((file for file in listed.forces if _is_of(file, positions)), None)
    geometries = [_stated(output, "Coordinate file name") for output in outputs]
    for file in inputs:
        geometries += read_input(file).coordinate_files
    return Trajectory(
        positions,
        forces,
        _existing(folder, f"{name['start'][:-1]}{name['end']}.cell", f"{project}-1.cell"),
        _existing(folder, f"{name['start'][:-1]}{name['end']}.stress", f"{project}-1.stress"),
        input_file,
        outputs,
        [*filter(None, [_sibling(positions, "vel")]), *_starting_geometry(folder, *geometries)],
    )


def _is_of(forces: Path, positions: Path) -> bool:
    return not _sibling(forces, "pos") and positions_of(forces) == positions
