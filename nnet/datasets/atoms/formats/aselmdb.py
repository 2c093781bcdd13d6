"""`.aselmdb`, the format of fairchem's newer data sets: one ASE row per key, as compressed JSON."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.formats.base import reading
from nnet.datasets.atoms.formats.lmdb_file import count_entries, read_entry, require_entry
from nnet.datasets.atoms.frame import PARTLY_HELD, Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_MAX_ROW_BYTES = 2**28  # of JSON: about a million atoms
# What a row may have besides its geometry, labels and keys.
_RESULTS = ("free_energy", "magmom", "dipole")
_COLUMNS = ("initial_magmoms", "initial_charges", "masses", "momenta", "magmoms", "charges")


class AseLmdbReader:
    """Reads rows in place. Their ids count from 1, and skip those of deleted rows."""

    def __init__(self, path: Path, keys: LabelKeys) -> None:
        self.path = path
        self._keys = keys
        with reading(path):
            entries = count_entries(path)
            next_id = read_entry(path, "nextid")
            deleted = read_entry(path, "deleted_ids")
            if next_id is None and entries:
                raise UserError("it has no 'nextid', so it is not an ASE database. Is it an OC20 .lmdb?")
            deleted_ids = np.unique(np.array(_decode(deleted) if deleted else [], dtype=np.int64))
            self._length = (int(_decode(next_id)) - 1 if next_id else 0) - len(deleted_ids)
            self._rows_before_deleted = deleted_ids - 1 - np.arange(len(deleted_ids))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Frame:
        row_id = index + 1 + int(np.searchsorted(self._rows_before_deleted, index, side="right"))
        with reading(self.path, index):
            row = _decode(require_entry(self.path, row_id))
            results = {name: row[name] for name in ("energy", "free_energy", "forces", "stress") if name in row}
            fixed = np.zeros(len(row["numbers"]), dtype=bool)
            held = [_held_atoms(**constraint) for constraint in row.get("constraints", [])]
            for indices in held:
                fixed[indices if indices is not None else []] = True
            frame = make_frame(
                row["numbers"],
                row["positions"],
                row["cell"],
                row["pbc"],
                _keys_of(row) | results,
                self._keys,
                fixed=fixed if row.get("constraints") else None,
                tags=np.asarray(row["tags"], dtype=np.int64) if "tags" in row else None,
            )
        info = _keys_of(row) | {name: row[name] for name in _RESULTS if name in row}
        frame.extras = Extras.pack(info, {name: row[name] for name in _COLUMNS if name in row})
        if any(indices is None for indices in held):
            frame.warnings += (PARTLY_HELD,)
        return frame


def _held_atoms(name: str, kwargs: dict[str, Any]) -> np.ndarray | None:
    """Return the atoms that a constraint holds along all axes, or None if it is of another kind."""
    if name == "FixAtoms" or (name in ("FixCartesian", "FixScaled") and all(kwargs["mask"])):
        return np.asarray(kwargs["indices" if name == "FixAtoms" else "a"], dtype=np.int64)
    return None


def _keys_of(row: dict[str, Any]) -> dict[str, Any]:
    return {**row.get("data", {}), **row.get("key_value_pairs", {})}


def _decode(value: bytes) -> Any:
    stream = zlib.decompressobj()
    text = stream.decompress(value, _MAX_ROW_BYTES)
    if stream.unconsumed_tail:
        raise UserError(f"the row is over {_MAX_ROW_BYTES // 2**20} MiB, the most that is read. Remove it.")
    return json.loads(text, object_hook=_array_or_dict)


def _array_or_dict(content: dict[str, Any]) -> Any:
    if "__ndarray__" in content:
        shape, _, values = content["__ndarray__"]
        return np.array(values).reshape(shape)
    return content["array"] if content.get("__ase_objtype__") == "cell" else content
