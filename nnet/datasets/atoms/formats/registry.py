"""The formats that are converted into the cache. A new one is a module, and a row here."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from nnet.datasets.atoms.formats import deepmd, id_prop, oc20_shards, qm9_xyz, sgdml, vasp_and_espresso
from nnet.datasets.atoms.formats.ani import is_hdf5, read_hdf5
from nnet.datasets.atoms.formats.ase_database import read_database
from nnet.datasets.atoms.formats.ase_files import ase_format, is_xyz, read_frames
from nnet.datasets.atoms.formats.base import ending
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys


class Format(NamedTuple):
    """How to recognise a format, and how to read it. `recognises` returns anything true for a path of the format."""

    recognises: Callable[[Path], object]
    read: Callable[[Path, LabelKeys], Iterator[Frame]]
    files: Callable[[Path], list[Path]] = lambda path: [path]  # all that `read` looks at


DFT_OUTPUT = Format(vasp_and_espresso.code_of, vasp_and_espresso.read_output, vasp_and_espresso.files_of)
ANY_ASE_FORMAT = Format(ase_format, read_frames)
# The first that recognises a path reads it.
FORMATS = (
    Format(deepmd.is_system, deepmd.read_system, deepmd.files_of),
    Format(oc20_shards.reference_file, oc20_shards.read_shard, oc20_shards.files_of),
    Format(qm9_xyz.is_original, qm9_xyz.read_original),
    Format(is_xyz, read_frames),
    Format(id_prop.is_table, id_prop.read_table, id_prop.files_of),
    Format(lambda path: ending(path) == ".npz", sgdml.read_npz),
    Format(is_hdf5, read_hdf5),
    Format(lambda path: ending(path) == ".db", read_database),
    DFT_OUTPUT,
    ANY_ASE_FORMAT,
)


def format_of(path: Path) -> Format | None:
    return next((format for format in FORMATS if format.recognises(path)), None)
