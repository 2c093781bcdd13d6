"""From a file, folder or glob to the readers of its files."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from nnet.datasets.atoms.cache import Notes, StoreReader, open_converted
from nnet.datasets.atoms.formats import ase_files, extxyz, id_prop
from nnet.datasets.atoms.formats.aselmdb import AseLmdbReader
from nnet.datasets.atoms.formats.base import COMPRESSED, Format, Reader, ending
from nnet.datasets.atoms.formats.dft.outcar import FORMAT as OUTCAR
from nnet.datasets.atoms.formats.dft.vasprun import FORMAT as VASPRUN
from nnet.datasets.atoms.formats.oc20_lmdb import OC20LmdbReader
from nnet.datasets.atoms.formats.registry import NEWLY_FOUND_FORMATS, format_of
from nnet.datasets.atoms.formats.training_sets import deepmd
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError
from nnet.files import glob_once

log = logging.getLogger(__name__)

# Formats with random access are read in place. All others are converted, once, into the cache.
READ_IN_PLACE: dict[str, Callable[[Path, LabelKeys], Reader]] = {".lmdb": OC20LmdbReader, ".aselmdb": AseLmdbReader}
# What lies beside data without being data. Such a file is still read when it is named on its own.
_COMPANION = re.compile(
    r"^\.|(-lock|^thumbs\.db|\.(lock|txt|md|json|npz|pkl|log|py|csv|ya?ml))(\.(xz|gz|bz2))?$", re.IGNORECASE
)
_HIDDEN_OR_BACKUP = re.compile(r"^\.|(~|\.bak)$")
# ASE's names for the formats that hold results, and for those that hold a bare geometry. Where there are outputs
# of calculations, bare geometries are taken for their inputs.
_RESULTS = re.compile(r"-out(put)?$|^castep-(castep|geom|md)$|^traj$")
_GEOMETRIES = (
    "vasp",
    "vasp-xdatcar",
    "espresso-in",
    "cif",
    "aims",
    "proteindatabank",
    "lammps-dump-text",
    "sdf",
    "mol",
)
MAX_NAMED = 5

OnError = Callable[[UserError], None]  # if it returns, the file is left out


def refuse(error: UserError) -> None:
    """What happens to a file that cannot be read, unless the caller says otherwise."""
    raise error from None


def may_be_data(path: Path) -> bool:
    """Whether an entry of a folder is, or may hold, structures."""
    if not is_companion(path):
        return True
    return path.is_file() and not _HIDDEN_OR_BACKUP.search(path.name) and _is_data(path, format_of(path), False)


def is_companion(path: Path) -> bool:
    """Whether a file is of a kind that lies beside data without being data, such as a lock file or a README.md."""
    return _COMPANION.search(path.name) is not None


def entries_of(folder: str | Path) -> list[Path]:
    """Return the files and folders directly in a folder, sorted, or nothing if it is not a folder."""
    folder = Path(folder).expanduser()
    return sorted(folder.iterdir()) if folder.is_dir() else []


def find_files(
    *locations: str | Path, recursive: bool = True, on_error: OnError = refuse, as_first_release: bool = False
) -> list[Path]:
    """List the structure files, with numbers in their names compared as numbers.

    With `as_first_release`, they are those that the first release took, so that a run which it began keeps its data.
    """
    paths = [Path(location).expanduser() for location in locations]
    searched = ", ".join(map(str, locations))
    if len(paths) == 1 and paths[0].is_file():
        return paths
    visited: set[Path] = set()
    candidates: set[Path] = set()
    for location, path in zip(locations, paths, strict=True):
        matches = [path] if path.exists() else sorted(glob_once(str(path)))
        if not matches:
            raise UserError(f"{location}: no such file or folder, and no file matches it. Check the path.")
        candidates |= {file for match in matches for file in _walk(match, recursive, visited, on_error)}
    files, skipped = _structure_files(_each_once(candidates), on_error, as_first_release)
    if not files:
        deeper = f"To search folders inside it, use a glob such as '{paths[0]}/**/*.traj'."
        raise UserError(
            f"{searched}: no structure files (.extxyz, .traj, OUTCAR or another format of "
            "docs/reference/atomistic-data.md). " + ("Check the path." if recursive else deeper)
        )
    if skipped:
        log.warning(
            "%s: left out %d files of unknown format or without labels, such as %s.", searched, len(skipped), skipped[0]
        )
    return _without_newly_found(files) if as_first_release else files


def _walk(path: Path, recursive: bool, visited: set[Path], on_error: OnError) -> Iterator[Path]:
    """Yield files, and DeePMD's systems whole. Links are followed, but no folder is entered twice."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in visited:
        visited.add(real)
        if deepmd.is_system(path):
            yield path
            return
        try:
            entries = sorted(path.iterdir())
        except OSError as error:
            on_error(UserError(f"{path}: {error.strerror}. Change its permissions, or move it away."))
            return
        for entry in entries:
            if not entry.is_dir() or (recursive and not _holds_no_data(entry)):
                yield from _walk(entry, recursive, visited, on_error)


def _holds_no_data(folder: Path) -> bool:
    """Whether it is hidden, Quantum ESPRESSO's scratch, or a run folder of ours, whose predictions look like labels."""
    is_run = os.path.exists(folder / "metrics.jsonl") and os.path.exists(folder / "run.json")
    return folder.name.startswith(".") or folder.suffix == ".save" or is_run


def _each_once(files: set[Path]) -> set[Path]:
    """Of the paths that reach one file through links to its folder, keep the shortest."""
    real_folders = {folder: folder.resolve() for folder in {file.parent for file in files}}
    longest_first = sorted(files, key=lambda file: (len(file.parts), file), reverse=True)
    return set({real_folders[file.parent] / file.name: file for file in longest_first}.values())


def _structure_files(candidates: set[Path], on_error: OnError, as_first_release: bool) -> tuple[list[Path], list[Path]]:
    """Return the files to read, and the skipped files that the user may have expected to be read."""
    visible = [file for file in candidates if not _HIDDEN_OR_BACKUP.search(file.name)]
    formats = dict(map(_main_file, sorted(filter(Path.exists, visible))))
    found = formats.keys() | {file for file in visible if not file.exists()}
    unique = [file for file in found if not (file.suffix in COMPRESSED and file.with_suffix("") in found)]
    unique.sort(key=_natural_order)
    formats = {file: formats[file] for file in unique if file in formats}
    calculations = {file.parent for file, format in formats.items() if format and format.is_calculation}
    calculations |= {folder.parent for folder in calculations if folder.name.startswith("OUT.")}  # ABACUS's inputs
    tables = {file.parent for file in formats if id_prop.is_table(file)}
    taken = {file for file, format in formats.items() if _is_data(file, format, among_outputs=bool(calculations))}
    parts_of_others = {part for file in taken if (format := formats[file]) for part in format.files(file)[1:]}
    xyz = {file for file in taken if formats[file] is extxyz.FORMAT}
    if as_first_release:
        parts_of_others -= xyz | {file for file in taken if formats[file] is ase_files.ANY_FORMAT}
    else:
        parts_of_others |= {file for file in xyz if file.parent in calculations and extxyz.has_no_keys(file)}
    files: list[Path] = []
    skipped: list[Path] = []
    for file in unique:
        if file not in formats and not (file.parent in calculations or is_companion(file)):
            on_error(UserError(f"{file} is a link to a missing file. Restore the file, or remove the link."))
        if file not in formats or file in parts_of_others or (file.parent in tables and id_prop.is_cif(file)):
            continue
        if file in taken:
            files.append(file)
        elif not (file.parent in calculations or is_companion(file)):  # inputs, potentials, densities and so on
            skipped.append(file)
    return files, skipped


def _main_file(file: Path) -> tuple[Path, Format | None]:
    """Return the file from which this one's frames are read, which mostly is itself, with its format."""
    format = format_of(file)
    main = format.main_file(file) if format else file
    return main, format if main == file else format_of(main)


def _is_data(file: Path, format: Format | None, among_outputs: bool) -> bool:
    """Whether to read a file that was found in a folder or by a glob. ASE alone would accept many a .dat or .out."""
    if ending(file) in (".traj", *READ_IN_PLACE):
        return True
    if format is ase_files.ANY_FORMAT:
        name = ase_files.ase_format(file) or ""
        return not is_companion(file) and bool(_RESULTS.search(name) or (name in _GEOMETRIES and not among_outputs))
    return format is not None and bool(format.taken_from_folder(file))


def open_files(files: Sequence[Path], keys: LabelKeys, on_error: OnError = refuse) -> list[Reader]:
    """Open each file, but only one output of a VASP calculation, and none that crashed before its first frame."""
    outcar_beside = _outcars_beside_vaspruns(files)
    duplicates = set(outcar_beside.values())
    files = [file for file in files if file not in duplicates]
    converted = open_converted([file for file in files if file.suffix.lower() not in READ_IN_PLACE], keys, on_error)
    # vasprun.xml has more digits, but a crash may leave it behind the OUTCAR, or unreadable.
    fallbacks = {
        path: outcar
        for path, outcar in outcar_beside.items()
        if path not in converted or converted[path].notes.unfinished
    }
    outcars = open_converted(list(fallbacks.values()), keys, on_error)
    for path, outcar in fallbacks.items():
        if outcar in outcars and len(outcars[outcar]) > len(converted.get(path, ())):
            converted[path] = outcars[outcar]
    notes = {reader.path: reader.notes for reader in converted.values()}
    for text in (text for each in notes.values() for text in each.errors):
        on_error(UserError(text))
    readers: list[Reader] = []
    for file in files:
        try:
            if (reader := _with_frames(file, converted, keys)) is not None:
                readers.append(reader)
        except UserError as error:
            on_error(error)
    _announce(notes | {each.path: _notes_of_first_frame(each) for each in readers if each.path not in notes})
    if not readers:
        raise UserError(_why_no_frames(files, converted))
    return readers


def _with_frames(file: Path, converted: Mapping[Path, StoreReader], keys: LabelKeys) -> Reader | None:
    """Return the file's reader, or None if the user has been told why it gives no frames."""
    reader: Reader
    if file.suffix.lower() in READ_IN_PLACE:
        reader = READ_IN_PLACE[file.suffix.lower()](file, keys)
    elif file not in converted:
        return None
    else:
        reader = converted[file]
        if not len(reader) and (reader.notes.unfinished or reader.notes.warnings or reader.notes.errors):
            return None
    if not len(reader):
        raise UserError(f"{file} holds no structures. It may be truncated: copy it again, or leave it out.")
    return reader


def _notes_of_first_frame(reader: Reader) -> Notes:
    """Let one frame speak for a file that is read in place. A fault in it is reported when it is used."""
    with suppress(UserError):
        frame = reader[0]
        return Notes(list(frame.spellings), "", frame.warnings)
    return Notes([], "")


def _why_no_frames(files: Sequence[Path], converted: Mapping[Path, StoreReader]) -> str:
    first = next(iter(converted.values()), None)
    if first is not None and first.notes.unfinished:
        return f"{first.path} has no complete frame, and there are no other structures. Run it again."
    if first is not None and first.notes.warnings:
        return f"{first.path}: {first.notes.warnings[0].rstrip('.')}. There are no other structures."
    return f"{files[0]} cannot be read, and there are no other structures. The warnings above say why."


def _outcars_beside_vaspruns(files: Sequence[Path]) -> dict[Path, Path]:
    """Pair vasprun.xml with OUTCAR, and vasprun.xml.relax1 with OUTCAR.relax1."""
    by_run: dict[tuple[Path, str], dict[Format | None, Path]] = {}
    for file in files:
        name = file.name.lower()
        if re.search("outcar|vasprun", name):
            run = re.sub(r"outcar|vasprun|\.(xml|gz|bz2|xz)\b", "", name)
            by_run.setdefault((file.parent, run), {})[format_of(file)] = file
    return {run[VASPRUN]: run[OUTCAR] for run in by_run.values() if VASPRUN in run and OUTCAR in run}


def _announce(notes: Mapping[Path, Notes]) -> None:
    """Log which labels were found under other names, the warnings, and which calculations did not finish."""
    messages: dict[tuple[int, str], list[Path]] = {}
    for path, each in notes.items():
        if each.spellings:
            messages.setdefault((logging.INFO, f"reading {', '.join(each.spellings)}"), []).append(path)
        for text in each.warnings:
            messages.setdefault((logging.WARNING, text.rstrip(".")), []).append(path)
    for (level, text), paths in messages.items():
        log.log(level, "%s%s: %s.", paths[0], f" and {len(paths) - 1} more" if len(paths) > 1 else "", text)
    unfinished = {path: each.unfinished for path, each in notes.items() if each.unfinished}
    for number, (path, text) in enumerate(unfinished.items()):
        log.log(logging.WARNING if number < MAX_NAMED else logging.DEBUG, "%s: %s.", path, text)
    if len(unfinished) > MAX_NAMED:
        log.warning("%d more calculations did not finish. log.txt names them.", len(unfinished) - MAX_NAMED)


def _natural_order(path: Path) -> list[tuple[str, int, str]]:
    return [(text, int(digits or 0), digits) for text, digits in re.findall(r"(\D*)(\d*)", str(path))]


def _without_newly_found(files: Sequence[Path]) -> list[Path]:
    found = list(filter(_first_release_took, files))
    if found and len(found) < len(files):
        log.warning(
            "this run began with an earlier nnet, which passed over %d files such as %s. It goes on without them.",
            len(files) - len(found),
            min(set(files) - set(found)),
        )
    return found or list(files)


def _first_release_took(file: Path) -> bool:
    if format_of(file) not in NEWLY_FOUND_FORMATS or ending(file) in (".xyz", ".extxyz"):
        return True
    return not is_companion(file) and bool(_RESULTS.search(ase_files.ase_format(file) or ""))
