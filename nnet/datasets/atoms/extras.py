"""The keys and columns of a structure that nnet does not read, kept so that predictions can give them back."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import ase
import numpy as np
from ase.io import jsonio
from ase.outputs import all_outputs

from nnet.datasets.atoms.stated_units import states_other_units


class Extras(NamedTuple):
    """They stay encoded until they are needed, which in training is never."""

    data: bytes  # a line of JSON with the keys and the layout of the columns, then the columns

    @classmethod
    def of(cls, atoms: ase.Atoms, labels: Mapping[str, Any]) -> "Extras | None":
        """A calculator's results count too, except those that are the frame's `labels` already."""
        info = dict(atoms.info)
        info |= info.pop("key_value_pairs", {})  # of an ASE database
        columns = {name: values for name, values in atoms.arrays.items() if name not in ("numbers", "positions")}
        for name, value in (atoms.calc.results if atoms.calc is not None else {}).items():
            if name in all_outputs and not (name in labels and np.array_equal(value, labels[name])):
                is_per_atom = getattr(all_outputs[name], "shapespec", ())[:1] == ("natoms",)
                (columns if is_per_atom else info)[name] = value
        return cls.pack(info, columns)

    @classmethod
    def pack(cls, info: Mapping[str, Any], columns: Mapping[str, Any]) -> "Extras | None":
        """Encode the keys of a structure, and its columns with a row for each atom."""
        if not (info or columns):
            return None
        # What is written beside these keys is in eV and Å, whatever the input was in.
        info = {f"input_{name}" if states_other_units(name, value) else name: value for name, value in info.items()}
        arrays = {name: np.asarray(values) for name, values in columns.items()}
        arrays = {name: array.astype(str) if array.dtype == object else array for name, array in arrays.items()}
        layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
        header = json.dumps([info, layout], default=_encode, skipkeys=True)
        return cls(b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())]))

    def decode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the keys and the columns, as for ASE's `info` and `arrays`."""
        header, _, data = self.data.partition(b"\n")
        info, layout = json.loads(header, object_hook=jsonio.object_hook)
        columns = {}
        offset = 0
        for name, dtype, shape in layout:
            columns[name] = np.frombuffer(data, dtype, int(np.prod(shape)), offset).reshape(shape).copy()
            offset += columns[name].nbytes
        return info, columns


def _encode(value: object) -> Any:
    try:
        return jsonio.default(value)
    except TypeError:
        return str(value)
