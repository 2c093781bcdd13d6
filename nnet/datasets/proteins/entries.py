"""Finding structure files in folders and archives, and getting at their bytes."""

import hashlib
import json
import logging
import os
import re
import tarfile
import zipfile
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

from nnet.datasets.proteins.files import read_file, refuse_oversized
from nnet.errors import UserError, first_line
from nnet.files import cache_entry, cache_folder, glob_once, version_of, write_json

log = logging.getLogger(__name__)

# The format is told by the content, so whatever is not plainly something else is tried.
_OTHER_FILE = re.compile(
    r"((^|/)(\.(?!\.?/)|__MACOSX/).*|(^|/)(README|LICEN[CS]E)"
    r"|(?<!\.pdb)(?<!\.cif)\.txt|\.(csv|tsv|md|json|ya?ml|xlsx?|log|fa|fasta|a3m|png|jpe?g|svg|pdf|html|py|sh|ipynb|pkl|npy|npz|pth?|ckpt))"
    r"(\.gz)?$",
    re.IGNORECASE,
)
_EXTENSION = re.compile(r"(\.(pdb\d*|ent|cif|mmcif|hdf5))?(\.gz)?$", re.IGNORECASE)


class ResidueRow(NamedTuple):
    """A row of a table that labels one residue."""

    line: int
    chain: str  # empty if the row names none
    number: str  # with any insertion code
    label: str


class Entry(NamedTuple):
    """One structure: a file or a member of an archive, with what a table says of it."""

    name: str  # as the user knows it
    path: Path  # of the file, or of the archive that holds it
    member: str = ""
    span: tuple[int, int] | None = None  # the offset and size of a tar's member
    labels: tuple[str, ...] = ()
    chain: str = ""  # if only one is meant
    cluster: str = ""
    values: tuple[float | None, ...] = ()  # of the columns of numbers, or of yes or no. None is a gap
    letters: str = ""  # a label for each residue
    residue_rows: tuple[ResidueRow, ...] = ()  # or else labels by number

    @property
    def label(self) -> str:
        """What outputs and messages call it."""
        return f"{self.name}:{self.chain}" if self.chain else self.name

    @property
    def origin(self) -> str:
        return ", ".join(filter(None, [str(self.path), self.member, self.chain and f"chain {self.chain}"]))

    @property
    def group(self) -> str:
        """The cluster, or else the file. A split keeps the entries of a group on one side."""
        return self.cluster or without_extension(self.name)

    @property
    def key(self) -> str:
        """An identifier that stays the same when the file is moved or compressed."""
        return f"{self.stem}:{self.chain}"

    @property
    def stem(self) -> str:
        return without_extension(self.name.rpartition("/")[2])


def without_extension(name: str) -> str:
    return _EXTENSION.sub("", name, count=1)


def find_entries(location: str | Path, with_aliases: bool = False) -> list[Entry]:
    """List a file, a glob, or a folder and all below it. A zip or tar counts as a folder.

    A file that links give several names is listed once. `with_aliases` also lists the links to single files.
    """
    root = Path(location).expanduser()
    if root.is_file():
        return _members(root, "") if _is_archive(root) else [Entry(root.name, root)]
    paths = sorted(_files_below(root) if root.is_dir() else (x for x in glob_once(str(root)) if not x.is_dir()))
    if not paths and not root.is_dir():
        raise UserError(f"{location}: no such file or folder. Check the path.")
    base = root if root.is_dir() else os.path.commonpath([path.parent for path in paths])
    paths = [path for path in paths if not _OTHER_FILE.search(path.relative_to(base).as_posix())]
    entries = []
    for path in paths if with_aliases else _each_once(paths):
        name = path.relative_to(base).as_posix()
        try:
            entries += _members(path, f"{name}/") if _is_archive(path) else [Entry(name, path)]
        except UserError:  # it is then named among the files that cannot be read
            entries.append(Entry(name, path))
    return entries


def _files_below(root: Path) -> Iterator[Path]:
    """Enter each folder once, under its own name rather than a link's, and follow no link to a folder above `root`."""
    visited = set(root.resolve().parents)
    folders = deque([root])
    while folders:
        folder = folders.popleft()
        if (real := folder.resolve()) in visited:
            continue
        visited.add(real)
        try:
            with os.scandir(folder) as listing:
                children = sorted(Path(each) for each in listing if not each.name.startswith("."))
            subfolders = set(filter(Path.is_dir, children))
        except PermissionError as error:
            if folder == root:
                raise
            log.warning("%s cannot be read (%s), so its files are left out.", folder, error.strerror)
            continue
        for child in children:
            if child in subfolders:
                (folders.append if child.is_symlink() else folders.appendleft)(child)
            elif not child.is_fifo():  # reading a pipe would wait for ever
                yield child


def _each_once(paths: Sequence[Path]) -> list[Path]:
    """Of the paths that lead to one file, keep the file's own, or else the first."""
    real_folder = cache(os.path.realpath)
    links = set(filter(Path.is_symlink, paths))
    kept: dict[str, Path] = {}
    for path in sorted(paths, key=links.__contains__):
        real = os.path.realpath(path) if path in links else os.path.join(real_folder(path.parent), path.name)
        kept.setdefault(real, path)
    return list(filter(set(kept.values()).__contains__, paths))


def without_duplicates(entries: Sequence[Entry]) -> list[Entry]:
    """AlphaFold DB gives each prediction as PDB and as mmCIF. Keep the PDB file, which is read faster."""
    names = {entry.name for entry in entries}

    def is_duplicate(name: str) -> bool:
        return name.rpartition("/")[2].startswith("AF-") and ".cif" in name and name.replace(".cif", ".pdb") in names

    return [entry for entry in entries if not is_duplicate(entry.name)]


def _is_archive(path: Path) -> bool:
    return path.suffix.lower() in (".zip", ".tar")


def _members(path: Path, prefix: str) -> list[Entry]:
    members: Sequence[tuple[str, tuple[int, int] | None]]
    try:
        if path.suffix.lower() == ".zip":
            with zipfile.ZipFile(path) as archive:
                members = [(each.filename, None) for each in archive.infolist() if not each.is_dir()]
        else:
            members = [(name, (offset, size)) for name, offset, size in _tar_index(path)]
    except (OSError, zipfile.BadZipFile, tarfile.TarError) as error:
        raise UserError(f"{path} cannot be read ({first_line(error)}). Copy it again, or unpack it.") from None
    entries = [Entry(prefix + name.removeprefix("./"), path, name, span) for name, span in dict(members).items()]
    return sorted(entry for entry in entries if not _OTHER_FILE.search(entry.name))


def _tar_index(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, offset and size of each member. It is cached: listing AlphaFold's largest tar takes minutes."""
    index = cache_folder() / "proteins" / f"{hashlib.sha256(repr(version_of(path)).encode()).hexdigest()[:32]}.json"
    with cache_entry(index) as missing:
        if missing:
            with tarfile.open(path, "r:") as archive:
                write_json(index, [(each.name, each.offset_data, each.size) for each in archive if each.isfile()])
    return json.loads(index.read_bytes())


class EntryReader(ExitStack):
    """Reads entries, and opens each zip only once."""

    def __init__(self) -> None:
        super().__init__()
        self._zips: dict[Path, zipfile.ZipFile] = {}

    def read(self, entry: Entry) -> bytes:
        if not entry.member:
            return read_file(entry.path)
        with _damage_explained():
            if entry.span:
                refuse_oversized(entry.span[1])
                with entry.path.open("rb") as file:
                    file.seek(entry.span[0])
                    return file.read(entry.span[1])
            if entry.path not in self._zips:
                self._zips[entry.path] = self.enter_context(zipfile.ZipFile(entry.path))
            info = self._zips[entry.path].getinfo(entry.member)
            refuse_oversized(info.file_size)
            with self._zips[entry.path].open(info) as member:
                return member.read(info.file_size + 1)  # a bare read() unpacks all before it checks the stated size


@contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"cannot be unpacked ({first_line(error)}). Copy the archive again.") from None
