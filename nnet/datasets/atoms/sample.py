"""The samples that models receive."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import ase
import numpy as np
import torch
from torch_geometric.data import Data

from nnet.datasets.atoms.extras import Extras
from nnet.datasets.atoms.fields import HEAD, field_in
from nnet.datasets.atoms.frame import Frame, fixed_atoms, frame_from_atoms
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.metadata import total_in
from nnet.errors import UserError

# What `to_sample` may put on a sample. Any other name is a further field.
CORE_FIELDS = {"pos", "atomic_numbers", "cell", "pbc", "energy", "forces", "stress", "fixed", "tags", "pos_relaxed"}
CORE_FIELDS |= {"label_weights", "origin", "sid", "fid", "other_keys", "energy_name"}


class Sample(Data):
    """A torch-geometric `Data`."""

    # A checkpoint of the first release knows its data by a fingerprint of the other fields.
    FIELDS_SINCE_FIRST_RELEASE = ("label_weights",)


def to_sample(frame: Frame, origin: str, dtype: type = np.float32) -> Data:
    """Make a `Data` of whichever fields the frame has. `origin` says where it came from, for error messages.

    Fields of the whole structure have a leading axis of one, so that torch-geometric can batch them.
    """
    fields: dict[str, tuple[np.ndarray | None, type]] = {
        "pos": (frame.positions, dtype),
        "atomic_numbers": (frame.numbers, np.int64),
        "cell": (frame.cell[None], dtype),
        "pbc": (frame.pbc[None], np.bool_),
        "energy": (None if frame.energy is None else np.array([frame.energy]), np.float64),
        "forces": (frame.forces, dtype),
        "stress": (None if frame.stress is None else frame.stress[None], dtype),
        "fixed": (frame.fixed, np.bool_),
        "tags": (frame.tags, np.int64),
        "target": (None if frame.target is None else np.array([frame.target]), np.float64),
        "label_weights": (np.array([frame.weights]), np.float64),
        "pos_relaxed": (frame.relaxed_positions, dtype),
    }
    sample = Sample()  # filled by key, which is faster than the constructor's keywords
    for name, (value, kind) in fields.items():
        if value is not None:
            sample[name] = torch.from_numpy(np.array(value, kind))
    notes: dict[str, object] = {"origin": origin, "sid": frame.sid, "fid": frame.fid}
    notes |= {name: getattr(frame, name) or None for name in ("other_keys", "energy_name", "config_type", "name")}
    for name, note in notes.items():
        if note is not None:
            sample[name] = note
    sample._frame = frame  # torch-geometric neither lists nor batches a name with an underscore
    return sample


def as_sample(structure: Any, origin: str | None = None, labelled: bool = False) -> Any:
    """Make a sample of `ase.Atoms`, in float64, and pass any other on. With `labelled`, its labels are read."""
    if not isinstance(structure, ase.Atoms):
        if isinstance(structure, torch.utils.data.Dataset | list):
            raise UserError(
                f"{origin or 'a sample'} is itself a dataset. To train on several, give nnet.Mixture([...])."
            )
        if not hasattr(structure, "pos") and not labelled:
            raise UserError(f"{origin} is a {type(structure).__name__}. Give a list of ase.Atoms.")
        return structure
    origin = origin or f"the structure {structure.get_chemical_formula()}"
    if not len(structure):
        raise UserError(f"{origin} has no atoms. Remove it.")
    try:
        frame = _with_labels(structure) if labelled else _without_labels(structure)
    except UserError as error:
        raise UserError(f"{origin}: {error}") from None
    sample = to_sample(frame, origin, np.float64)
    if hasattr(structure, HEAD):  # from a `Mixture`
        sample[HEAD] = getattr(structure, HEAD)
    return sample


def _with_labels(atoms: ase.Atoms) -> Frame:
    if getattr(atoms.calc, "results", None) and {"positions", "numbers", "cell"} & set(atoms.calc.check_state(atoms)):
        raise UserError(
            "its calculator holds the results of another structure, as one that several share does. "
            "Keep each structure's results in a SinglePointCalculator of its own."
        )
    return frame_from_atoms(atoms, LabelKeys())


def _without_labels(atoms: ase.Atoms) -> Frame:
    columns = {name: values for name, values in atoms.arrays.items() if name not in ("numbers", "positions")}
    info = {name: value for name, value in atoms.info.items() if isinstance(name, str)}
    return Frame(
        atoms.numbers,
        atoms.positions,
        atoms.cell.array,
        atoms.pbc,
        fixed=fixed_atoms(atoms),
        tags=atoms.get_tags(),
        charge=total_in(info, "charge"),
        spin=total_in(info, "spin"),
        extras=Extras.pack(info, columns),
    )


def field_names(argument: str, names: str | Iterable[str] | None) -> tuple[str, ...]:
    """Check the names that a user gave, as a list or as a text with commas. In a sweep, + joins them."""
    if isinstance(names, Mapping):
        raise UserError(f"{argument} is a dict. Give a list of names, such as ['charges', 'dipole'].")
    names = tuple(re.findall(r"[^\s,;+]+", names) if isinstance(names, str) else names or ())
    for name in names:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][\w.-]*", name)):  # it becomes a key of extxyz
            raise UserError(f"{argument} has {name!r}. Give names of letters, digits and underscores.")
        if name in CORE_FIELDS:
            raise UserError(f"{argument} has '{name}', which nnet reads by itself. Leave it out.")
    return tuple(dict.fromkeys(names))


def add_fields(sample: Data, names: Iterable[str]) -> None:
    """Put those of its frame's further keys and columns that have these names on the sample."""
    for name in names:
        try:
            value = field_in(sample._frame, name)
        except UserError as error:
            raise UserError(f"{sample.origin}: {error}") from None
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            sample[name] = torch.tensor(value)
        elif value is not None:
            sample[name] = value


def frame_of(sample: Any) -> Frame | None:
    """Return the frame that a sample was made from, which has the file's own digits, keys and columns."""
    return getattr(sample, "_frame", None)


def after_collation(collate_fn: Callable[[list[Any]], Any], samples: Iterable[Any]) -> list[Any]:
    """Return the samples that a user's `collate_fn` makes of these, each with its frame.

    A torch-geometric batch drops the frames. The function may reorder the samples, so their origins identify them.
    """
    frames: dict[str, Frame] = {}
    given = []
    for place, sample in enumerate(samples):
        if (frame := frame_of(sample)) is not None and frames.setdefault(origin_of(sample), frame) is not frame:
            sample = copy.copy(sample)  # `ase.Atoms` of one formula have one origin
            sample.origin = f"{origin_of(sample)} (number {place} of its batch)"
            frames[sample.origin] = frame
        given.append(sample)
    collated = collate_fn(given)
    made = list(collated.to_data_list() if hasattr(collated, "to_data_list") else collated)
    for sample in made:
        if frame_of(sample) is None and origin_of(sample) in frames:
            sample._frame = frames[origin_of(sample)]
    return made


def origin_of(sample: Any) -> str:
    return str(getattr(sample, "origin", "a sample"))
