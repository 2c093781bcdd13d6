"""Reading OC20's pickles without running them.

No class that a pickle names is imported. Each known name maps to a stand-in that only keeps data, and tensors
become NumPy arrays. Any other name is an error.
"""

import io
import pickle
from collections import OrderedDict
from typing import Any

import numpy as np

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


def _numpy_from_buffer(data: bytes, kind: State, shape: tuple[int, ...], order: Any, *_: Any) -> np.ndarray:
    return np.frombuffer(data, _numeric_type(kind)).reshape(shape, order=order)


class _NumpyArray(State):
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        _, shape, kind, fortran, data = self.state
        return np.asarray(_numpy_from_buffer(data, kind, shape, "F" if fortran else "C"), dtype)


def _storage(data: bytes) -> np.ndarray:
    """Read torch's old file format: five pickles, of which the fourth names the type, then a length and the values."""
    stream = io.BytesIO(data)
    kind = [_Unpickler(stream).load() for _ in range(5)][3]
    if kind not in _STORAGES.values():
        raise UserError("it holds something else in place of a tensor.")
    return np.frombuffer(data, kind, count=int.from_bytes(stream.read(8), "little"), offset=stream.tell())


def _tensor(storage: np.ndarray, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> np.ndarray:
    size = storage.itemsize
    if 0 in shape:
        return np.empty(shape, storage.dtype)
    if offset < 0 or np.prod(shape, dtype=float) > _MOST_VALUES:
        raise UserError(f"it holds a tensor of shape {shape} at offset {offset}, which no structure needs.")
    # NumPy checks that the view stays inside the storage.
    return np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])


_MOST_VALUES = 10**8
_STORAGES = {
    "Double": "<f8",
    "Float": "<f4",
    "Half": "<f2",
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}
_KNOWN: dict[str, Any] = {
    "torch_geometric.data.data.Data": State,
    "torch_geometric.data.data.DataTensorAttr": State,
    "torch_geometric.data.data.DataEdgeAttr": State,
    "torch_geometric.data.storage.GlobalStorage": State,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _storage,
    **{f"torch.{name}Storage": kind for name, kind in _STORAGES.items()},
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

    def persistent_load(self, identity: Any) -> Any:
        return identity[1]  # a storage's type


def load_pickle(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()
