"""The samples that models receive."""

import numpy as np
import torch
from torch_geometric.data import Data

from nnet.datasets.frame import Frame


def to_sample(frame: Frame, origin: str, dtype: torch.dtype = torch.float32) -> Data:
    """Make a `Data` of whichever fields the frame has. `origin` says where it came from, for error messages.

    Fields of the whole structure have a leading axis of one, so that torch-geometric can batch them.
    """
    fields = {
        "atomic_numbers": (frame.numbers, torch.int64),
        "pos": (frame.positions, dtype),
        "cell": (frame.cell[None], dtype),
        "pbc": (frame.pbc[None], torch.bool),
        "energy": (None if frame.energy is None else np.array([frame.energy]), torch.float64),
        "forces": (frame.forces, dtype),
        "stress": (None if frame.stress is None else frame.stress[None], dtype),
        "fixed": (frame.fixed, torch.bool),
        "tags": (frame.tags, torch.int64),
    }
    tensors = {name: torch.tensor(value).to(kind) for name, (value, kind) in fields.items() if value is not None}
    notes = {"sid": frame.sid, "fid": frame.fid, "other_keys": frame.other_keys or None}
    return Data(**tensors, origin=origin, **{name: value for name, value in notes.items() if value is not None})
