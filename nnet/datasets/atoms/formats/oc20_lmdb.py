"""OC20's LMDBs: one pickled torch-geometric `Data` per key, from version 1 or 2 of that library."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import reading
from nnet.datasets.atoms.formats.lmdb_file import count_entries, read_entry, require_entry
from nnet.datasets.atoms.formats.safe_pickle import State, load_pickle
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_ENERGY_NAMES = ("y_relaxed", "y", "energy")  # an IS2RE record's target is its relaxed energy
# What a frame has already, and the graph that some files store.
_NO_EXTRAS = {"atomic_numbers", "natoms", "pos", "cell", "pbc", "fixed", "tags", "sid", "fid", "pos_relaxed"}
_NO_EXTRAS |= {*_ENERGY_NAMES, "force", "forces", "stress", "edge_index", "cell_offsets", "distances", "neighbors"}


class OC20LmdbReader:
    def __init__(self, path: Path, keys: LabelKeys) -> None:
        self.path = path
        self._keys = keys
        with reading(path):
            entries = count_entries(path)
            length = read_entry(path, "length")
            self._length = entries if length is None else int(load_pickle(length))
            if not 0 <= self._length <= entries:
                raise UserError(f"its 'length' is {self._length}, but it has {entries - 1} records. Write it again.")

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Frame:
        with reading(self.path, index):
            fields = _fields(load_pickle(require_entry(self.path, index)))
            if missing := {"atomic_numbers", "pos", "cell"} - fields.keys():
                raise UserError(f"no '{min(missing)}' among {', '.join(fields)}. Write the records as OC20 does.")
            keys = self._keys
            if keys.energy in (None, "energy"):
                keys = replace(keys, energy=next((name for name in _ENERGY_NAMES if name in fields), "energy"))
            frame = make_frame(
                fields["atomic_numbers"],
                fields["pos"],
                fields["cell"],
                fields.get("pbc", True),
                fields,
                keys,
                fixed=np.asarray(fields["fixed"]).astype(bool) if "fixed" in fields else None,
                tags=np.asarray(fields["tags"]).astype(np.int64) if "tags" in fields else None,
            )
            frame.extras = _extras(fields)
        return frame


def _extras(fields: dict[str, Any]) -> Extras | None:
    atoms = np.size(fields["atomic_numbers"])
    arrays = {name: np.asarray(value) for name, value in fields.items() if name.lower() not in _NO_EXTRAS}
    arrays = {name: array for name, array in arrays.items() if array.dtype != object}
    columns = {name: array for name, array in arrays.items() if array.ndim in (1, 2) and len(array) == atoms > 1}
    info = {name: array.item() if array.size == 1 else array.squeeze() for name, array in arrays.items()}
    return Extras.pack({name: value for name, value in info.items() if name not in columns}, columns)


def _fields(record: object) -> dict[str, Any]:
    if not isinstance(record, State) or not isinstance(record.state, dict):
        raise UserError(f"the record is a {type(record).__name__}. Write torch-geometric Data objects, as OC20 does.")
    fields = record.state["_store"].state["_mapping"] if "_store" in record.state else record.state
    return {name: value for name, value in fields.items() if value is not None}
