"""Finding structure files in folders and archives, and getting at their bytes."""

import glob
import hashlib
import json
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from nnet.datasets.proteins.files import MAX_BYTES, read_file
from nnet.errors import UserError, first_line
from nnet.files import cache_entry, cache_folder, version_of, write_json

# The format is told by the content, so whatever is not plainly something else is tried.
_OTHER_FILE = re.compile(
    r"((^|/)(\.|__MACOSX/).*|(^|/)(README|LICEN[CS]E)"
    r"|(?<!\.pdb)(?<!\.cif)\.txt|\.(csv|tsv|md|json|ya?ml|xlsx?|log|fa|fasta|a3m|png|jpe?g|svg|pdf|html|py|sh|ipynb|pkl|npy|npz|pth?|ckpt))"
    r"(\.gz)?$",
    re.IGNORECASE,
)
_EXTENSION = re.compile(r"(\.(pdb\d*|ent|cif|mmcif|hdf5))?(\.gz)?$", re.IGNORECASE)


class Entry(NamedTuple):
    """One structure: a file or a member of an archive, with what a table says of it."""

    name: str  # as the user knows it
    path: Path  # of the file, or of the archive that holds it
    member: str = ""
    span: tuple[int, int] | None = None  # the offset and size of a tar's member
    labels: tuple[str, ...] = ()
    chain: str = ""  # if only one is meant
    cluster: str = ""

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


def find_entries(location: str | Path) -> list[Entry]:
    """List a file, a glob, or a folder and all below it. A zip or tar counts as a folder."""
    root = Path(location).expanduser()
    if root.is_file():
        return _members(root, "") if _is_archive(root) else [Entry(root.name, root)]
    pattern = os.path.join(glob.escape(str(root)), "**") if root.is_dir() else str(root)
    paths = sorted(path for path in map(Path, glob.iglob(pattern, recursive=True)) if not path.is_dir())
    if not paths and not root.is_dir():
        raise UserError(f"{location}: no such file or folder. Check the path.")
    base = root if root.is_dir() else os.path.commonpath([path.parent for path in paths])
    entries = []
    for path in paths:
        name = path.relative_to(base).as_posix()
        if not _OTHER_FILE.search(name):
            try:
                entries += _members(path, f"{name}/") if _is_archive(path) else [Entry(name, path)]
            except UserError:  # it is then named among the files that cannot be read
                entries.append(Entry(name, path))
    return entries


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
                with entry.path.open("rb") as file:
                    file.seek(entry.span[0])
                    return file.read(min(entry.span[1], MAX_BYTES + 1))
            if entry.path not in self._zips:
                self._zips[entry.path] = self.enter_context(zipfile.ZipFile(entry.path))
            with self._zips[entry.path].open(entry.member) as member:
                return member.read(MAX_BYTES + 1)


@contextmanager
def _damage_explained() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise UserError(f"cannot be unpacked ({first_line(error)}). Copy the archive again.") from None
