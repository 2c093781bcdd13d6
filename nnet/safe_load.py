"""Opening a file of tensors without running code from it."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnet.errors import UserError

# Other trainers store their validation metrics as NumPy scalars.
_SCALAR = np.float64(0).__reduce__()[0]
_NUMPY_SCALARS: list[Any] = [
    (_SCALAR, "numpy.core.multiarray.scalar"),
    (_SCALAR, "numpy._core.multiarray.scalar"),
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64", "bool")),
]


def read_weights_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise UserError(f"{path}: no such checkpoint. Check the path.")
    try:
        with torch.serialization.safe_globals(_NUMPY_SCALARS):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise UserError(f"{path}: you may not read this file. Change its permissions.") from None
    except Exception as error:  # a damaged archive fails in many ways
        if isinstance(error, pickle.UnpicklingError) and (named := re.search(r"GLOBAL ([\w.]+)", str(error))):
            raise UserError(
                f"{path} names {named[1]}, and opening it could run code. Save it again as tensors and plain values."
            ) from None
        raise UserError(f"{path} is truncated or is not a checkpoint. Copy it again, or use another one.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} holds a {type(content).__name__}, not a checkpoint. Check the path.")
    return content
