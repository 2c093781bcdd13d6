"""The keys and columns of a structure besides its labels, kept for models that ask for one and for predictions."""

import json
from collections.abc import Mapping
from typing import Any

import ase
import numpy as np
from ase.io import jsonio
from ase.outputs import all_outputs

from nnet.datasets.atoms.stated_units import states_other_units


class Extras:
    """They are encoded only for the cache, and decoded only when they are asked for."""

    def __init__(self, content: bytes | tuple[dict[str, Any], dict[str, np.ndarray]]) -> None:
        self._content = content

    def __reduce__(self) -> tuple[Any, ...]:
        return Extras, (self.data,)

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
        """Take the keys of a structure, and its columns with a row for each atom."""
        if not (info or columns):
            return None
        # What is written beside these keys is in eV and Å, whatever the input was in.
        info = {f"input_{name}" if states_other_units(name, value) else name: value for name, value in info.items()}
        arrays = {name: np.asarray(values) for name, values in columns.items()}
        arrays = {name: array.astype(str) if array.dtype == object else array for name, array in arrays.items()}
        return cls((info, arrays))

    @property
    def data(self) -> bytes:
        """A line of JSON with the keys and the layout of the columns, then the columns."""
        if isinstance(self._content, bytes):
            return self._content
        info, arrays = self._content
        layout = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
        header = json.dumps([info, layout], default=_encode, skipkeys=True)
        return b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())])

    def may_have(self, name: str) -> bool:
        """Tell quickly whether decoding could find a name that ends in this one, in any letter case."""
        if not isinstance(self._content, bytes):
            return True
        return json.dumps(name.lower())[1:].encode() in self._content[: self._content.index(b"\n")].lower()

    def decode(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Return the keys and the columns, as for ASE's `info` and `arrays`."""
        if not isinstance(self._content, bytes):
            return dict(self._content[0]), {name: array.copy() for name, array in self._content[1].items()}
        header, _, data = self._content.partition(b"\n")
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
