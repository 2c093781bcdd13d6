"""A sample and its predictions as `ase.Atoms` and as extxyz, with all that the input held."""

import io
from collections.abc import Mapping, MutableMapping
from typing import Any

import ase
import ase.io
import numpy as np
from ase.calculators.calculator import all_properties
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms
from ase.outputs import all_outputs

from nnet.datasets.atoms.fields import HEAD, is_spelling
from nnet.datasets.atoms.labels import RELAXED_POSITIONS, voigt
from nnet.datasets.atoms.sample import as_sample, frame_of
from nnet.models.atoms.base import AtomModel
from nnet.models.atoms.batch import array_of, free_atoms, periodicity, required
from nnet.models.atoms.fields.values import Layout, differ_in, field_of, head_of

_OF_ASE = ("energy", "forces", "stress")
# Beside a prediction, ASE and other readers would take the input's values of these for the model's.
_LIKE_PREDICTIONS = (*_OF_ASE, "free_energy", "energies", "stresses", "virial", "force")
ASE_DECIMALS = 8
SPREAD = "_std"  # after an output's name: its standard deviation in a committee


def to_atoms(sample: Any, row: Mapping[str, Any], model: AtomModel) -> ase.Atoms:
    """Return a sample with a model's inputs and outputs. `positions` among those replace the sample's."""
    frame = frame_of(sample)
    cell, pbc = periodicity(sample)
    start = required(sample, "pos")
    positions = _unrounded(start, frame.positions if frame else None) + (row.get("positions", start) - start)
    cell = _unrounded(cell, frame.cell if frame else None)
    atoms = ase.Atoms(required(sample, "atomic_numbers"), positions, cell=cell, pbc=pbc, tags=array_of(sample, "tags"))
    if not (free := free_atoms(sample)).all():
        atoms.set_constraint(FixAtoms(mask=~free))
    if frame is not None and frame.extras is not None and len(frame.numbers) == len(atoms):
        info, columns = frame.extras.decode()
        for own, given in ((atoms.info, info), (atoms.arrays, columns)):
            own.update({name: value for name, value in given.items() if name.lower() not in _LIKE_PREDICTIONS})
            for name in (name for name in given if name.lower() in _LIKE_PREDICTIONS):
                _put(own, f"REF_{name.lower()}", given[name])
    for name in ("sid", "fid", "config_type", "name"):
        if hasattr(sample, name):
            atoms.info.setdefault(name, getattr(sample, name))
    if hasattr(sample, HEAD):
        _put(atoms.info, HEAD, head_of(sample))
    for name, layout in model._input_layouts.items():
        if differ_in(name, sample, as_sample(atoms)):  # it came from a dataset, or from a DFT output
            _put_field(atoms, name, field_of(sample, name), layout)
    targets = {name: layout for name, layout in model._target_layouts.items() if name in row}
    results = {name: row[name] for name in _OF_ASE if name in row}
    for name, layout in targets.items():
        label = field_of(sample, name)
        for own in (atoms.info, atoms.arrays):
            for key in [key for key in own if is_spelling(key, name)]:
                del own[key]
        _put_field(atoms, f"REF_{name}", label, layout)
        if is_ase_output(name, layout):
            results[name] = row[name]
        else:
            _put_field(atoms, name, row[name], layout)
    for name, value in row.items():
        if name not in (*_OF_ASE, *targets) and not np.ndim(value):
            _put(atoms.info, name, value)
        elif name.endswith(SPREAD):
            of = name.removesuffix(SPREAD)
            _put(
                atoms.arrays if of == "forces" or (of in targets and targets[of].per_atom) else atoms.info, name, value
            )
    if "displacement" in row:
        _put(atoms.arrays, RELAXED_POSITIONS, atoms.positions + row["displacement"])
    if results:
        atoms.calc = SinglePointCalculator(atoms, **results)
    return atoms


def is_ase_output(name: str, layout: Layout) -> bool:
    """Whether ASE knows an output of this name and shape, as it does `charges`, `magmoms` and `dipole`."""
    shape = getattr(all_outputs.get(name), "shapespec", ())
    return name in all_properties and shape == ("natoms",) * layout.per_atom + layout.shape


def _put_field(atoms: ase.Atoms, name: str, values: np.ndarray | None, layout: Layout) -> None:
    if values is not None and np.size(values) == layout.rows(len(atoms)) * np.prod(layout.shape):
        if layout.per_atom:
            _put(atoms.arrays, name, np.reshape(values, (len(atoms), *layout.shape)))
        else:
            _put(atoms.info, name, np.reshape(values, layout.shape)[()])


def add_labels(atoms: ase.Atoms, sample: Any, target: str) -> None:
    """Add the labels under `REF_*`, in eV and Å. `target` is the name of what the sample's `energy` holds."""
    for name, key in (("energy", f"REF_{target}"), ("stress", "REF_stress")):
        if (label := array_of(sample, name)) is not None:
            _put(atoms.info, key, label.item() if label.size == 1 else label.ravel())
    for name in ("forces", RELAXED_POSITIONS):
        if (label := array_of(sample, name)) is not None:
            _put(atoms.arrays, f"REF_{name}", label.astype(np.float64))


def _unrounded(rounded: np.ndarray, exact: np.ndarray | None) -> np.ndarray:
    """Return the file's own digits, unless a dataset has changed the values since."""
    is_same = exact is not None and np.array_equal(exact.astype(np.float32), rounded)
    return np.asarray(exact if is_same else rounded, dtype=np.float64)


def _put(values: MutableMapping[str, Any], name: str, value: Any) -> None:
    """Set a key. What the input had under that name stays if it agrees, and otherwise becomes `input_NAME`."""
    if name in values:
        old = np.asarray(values[name])
        if old.dtype.kind == "f" and old.size == 9 and name == "REF_stress":
            old = voigt(old)
        if old.dtype.kind == "f" and old.shape == np.shape(value) and np.allclose(old, value, rtol=2e-7, atol=0):
            values[name] = old if old.ndim else old.item()
            return
        values[f"input_{name}"] = values[name]
    values[name] = value


def as_text(*structures: ase.Atoms) -> str:
    return "".join(map(_as_text, structures))


def _as_text(atoms: ase.Atoms) -> str:
    text = io.StringIO()
    ase.io.write(text, atoms, format="extxyz")
    positions = atoms.positions
    if np.array_equal(positions.round(ASE_DECIMALS), positions) or np.array_equal(
        positions.astype(np.float32), positions
    ):
        return text.getvalue()
    count, comment, *rows = text.getvalue().splitlines()
    for number, position in enumerate(positions.tolist()):
        symbol, _, _, _, *rest = rows[number].split(maxsplit=4)
        rows[number] = " ".join([f"{symbol:<2}", *(f"{each!r:>22}" for each in position), *rest])
    return "\n".join([count, comment, *rows, ""])
