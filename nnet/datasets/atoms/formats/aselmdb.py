"""`.aselmdb`, the format of fairchem's newer data sets: one ASE row per key, as compressed JSON."""

import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from nnet.datasets.atoms.formats.base import reading
from nnet.datasets.atoms.formats.lmdb_file import count_entries, read_entry, require_entry
from nnet.datasets.atoms.frame import Frame, make_frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.errors import UserError

_MAX_ROW_BYTES = 2**28  # of JSON: about a million atoms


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
            extras = {**row.get("data", {}), **row.get("key_value_pairs", {})}
            results = {name: row[name] for name in ("energy", "free_energy", "forces", "stress") if name in row}
            fixed = np.zeros(len(row["numbers"]), dtype=bool)
            for constraint in row.get("constraints", []):
                if constraint["name"] == "FixAtoms":
                    fixed[np.asarray(constraint["kwargs"]["indices"], dtype=np.int64)] = True
            return make_frame(
                row["numbers"],
                row["positions"],
                row["cell"],
                row["pbc"],
                extras | results,
                self._keys,
                fixed=fixed if row.get("constraints") else None,
                tags=np.asarray(row["tags"], dtype=np.int64) if "tags" in row else None,
            )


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
