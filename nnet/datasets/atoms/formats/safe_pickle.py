"""Reading OC20's pickles without running them.

No class that a pickle names is imported. Each known name maps to a stand-in that only keeps data, and tensors
become NumPy arrays. Any other name is an error.
"""

import io
import math
import pickle
import re
from collections import OrderedDict
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from nnet.errors import UserError


class State:
    """Stands in for an object, keeping its constructor's arguments and its state."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _numeric_type(stand_in: State) -> np.dtype:
    kind = np.dtype(str(stand_in.arguments[0]))
    if kind.kind not in "biufUS":
        raise UserError(f"it holds NumPy values of type {kind}. Only numbers and text are read.")
    return kind.newbyteorder(stand_in.state[1])


def _numpy_scalar(kind: State, data: bytes) -> Any:
    return np.frombuffer(data, _numeric_type(kind))[0].item()


def _numpy_from_buffer(
    data: bytes, kind: State, shape: tuple[int, ...], order: Literal["C", "F"], *_: object
) -> np.ndarray:
    return np.frombuffer(data, _numeric_type(kind)).reshape(shape, order=order)


class _NumpyArray(State):
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        _, shape, kind, fortran, data = self.state
        return np.asarray(_numpy_from_buffer(data, kind, shape, "F" if fortran else "C"), dtype)


def _storage(data: bytes) -> np.ndarray:
    header = _STORAGE_HEADER.search(data, endpos=512)
    if header is None or header[1] not in _STORAGES:
        load_pickle(data)  # names the class, if there is one
        raise UserError("it holds something else in place of a tensor of real numbers.")
    return np.frombuffer(data, _STORAGES[header[1]], int.from_bytes(header[2], "little"), offset=header.end())


def _tensor(
    storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object
) -> np.ndarray:
    size = storage.itemsize
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    if offset < 0 or math.prod(map(int, shape)) > _MAX_VALUES:
        raise UserError(f"it holds a tensor of shape {shape} at offset {offset}, which no structure needs.")
    # NumPy checks that the view stays inside the storage.
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


_MAX_VALUES = 10**8
# torch pickles a storage in its old file format: pickles that name its type and list its key, a length, the values.
_STORAGE_HEADER = re.compile(rb"ctorch\n(\w+)Storage\n.*?\]q\x00X.{4}\d+q\x01a\.(.{8})", re.DOTALL)
_STORAGES = {
    b"Double": "<f8",
    b"Float": "<f4",
    b"Half": "<f2",
    b"Long": "<i8",
    b"Int": "<i4",
    b"Short": "<i2",
    b"Char": "i1",
    b"Byte": "u1",
    b"Bool": "?",
}
_KNOWN: dict[str, Any] = {
    "torch_geometric.data.data.Data": State,
    "torch_geometric.data.data.DataTensorAttr": State,
    "torch_geometric.data.data.DataEdgeAttr": State,
    "torch_geometric.data.storage.GlobalStorage": State,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _storage,
    "collections.OrderedDict": OrderedDict,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # how protocol 2 writes bytes
    "numpy.dtype": State,
    "numpy.ndarray": State,
    **{f"numpy.{core}.multiarray.scalar": _numpy_scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _NumpyArray for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _numpy_from_buffer for core in ("core", "_core")},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" not in _KNOWN:
            raise UserError(
                f"the pickle names {module}.{name}, and opening it could run code. "
                "Write the records again with only tensors and numbers."
            )
        return _KNOWN[f"{module}.{name}"]


def load_pickle(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
