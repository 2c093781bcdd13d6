"""The samples that models receive."""

import numpy as np
import torch
from torch_geometric.data import Data

from nnet.datasets.atoms.frame import Frame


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
    return sample
