"""Further fields of samples, as arrays with a row for each atom, or one row for the structure."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from nnet.datasets.atoms.fields import HEAD, field_in, head_in, head_name, names_in
from nnet.datasets.atoms.sample import CORE_FIELDS, frame_of, origin_of
from nnet.errors import UserError, suggestion

MAX_AXES = 4  # of one row of an extra target or input

M = TypeVar("M", bound=nn.Module)


class Layout(NamedTuple):
    """The shape of a field."""

    per_atom: bool
    shape: tuple[int, ...]  # of one row

    @classmethod
    def of(cls, examples: Iterable[tuple[np.ndarray, int]]) -> "Layout":
        """Take values, each with its structure's number of atoms. A single atom cannot tell the two kinds apart."""
        values, atoms = max(examples, key=lambda each: each[1])
        if len(values) == 1 or len(values) == atoms:
            return cls(len(values) > 1, values.shape[1:])
        return cls(False, values.shape)

    def rows(self, atoms: int) -> int:
        return atoms if self.per_atom else 1

    def fitted(self, values: np.ndarray, name: str, atoms: int, origin: str) -> np.ndarray:
        """Return a structure's values in this layout, or refuse them."""
        shape = (self.rows(atoms), *self.shape)
        if values.squeeze().shape != tuple(size for size in shape if size != 1):
            raise UserError(
                f"{origin}: '{name}' has the shape {list(values.shape)}, but elsewhere it is {self}. "
                "Correct or remove the frame."
            )
        return values.reshape(shape)

    def __str__(self) -> str:
        row = {(): "a number", (3,): "a vector"}.get(self.shape, f"an array of shape {list(self.shape)}")
        return f"{row} per {'atom' if self.per_atom else 'structure'}"


def pack_state(layout: Layout | None, *numbers: float) -> Tensor:
    """Return a module's extra state as a tensor of one size, since scripts expect only tensors in a state dict."""
    encoded = [] if layout is None else [layout.per_atom, *layout.shape]
    return torch.tensor([*encoded, *[-1] * (1 + MAX_AXES - len(encoded)), *numbers], dtype=torch.float64)


def unpack_state(state: Tensor) -> tuple[Layout | None, list[float]]:
    encoded = [int(each) for each in state[: 1 + MAX_AXES].tolist() if each >= 0]
    return Layout(bool(encoded[0]), tuple(encoded[1:])) if encoded else None, state[1 + MAX_AXES :].tolist()


class Example(NamedTuple):
    """One structure's values of a field."""

    values: np.ndarray
    numbers: np.ndarray  # the atomic numbers
    origin: str


def in_one_layout(examples: Sequence[Example], name: str) -> tuple[Layout, list[np.ndarray]]:
    layout = Layout.of((each.values, len(each.numbers)) for each in examples)
    if len(layout.shape) > MAX_AXES:
        raise UserError(f"{examples[0].origin}: '{name}' is {layout}. Give it at most {MAX_AXES} axes.")
    return layout, [layout.fitted(each.values, name, len(each.numbers), each.origin) for each in examples]


def _attributes(sample: Any) -> Mapping[str, Any]:
    if hasattr(sample, "to_dict"):
        return dict(sample.to_dict())
    return sample._asdict() if hasattr(sample, "_asdict") else getattr(sample, "__dict__", {})


def _as_rows(value: Any) -> np.ndarray:
    array = np.atleast_1d(value.numpy(force=True) if isinstance(value, Tensor) else value)
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def fields_on(sample: Any) -> dict[str, np.ndarray]:
    """Return the numbers that a dataset has put on a sample, besides those that nnet reads by itself."""
    kinds = Tensor, np.ndarray, np.number, int, float
    values = {name: x for name, x in _attributes(sample).items() if name not in CORE_FIELDS and isinstance(x, kinds)}
    arrays = {name: _as_rows(x) for name, x in values.items() if getattr(x, "layout", torch.strided) == torch.strided}
    return {name: array for name, array in arrays.items() if array.dtype.kind in "biuf"}


def field_of(sample: Any, name: str) -> np.ndarray | None:
    """Return a field in float64, from the sample or else from the frame that it was read from."""
    value = _attributes(sample).get(name)
    try:
        if value is None and (frame := frame_of(sample)) is not None:
            value = field_in(frame, name)
        return None if value is None else _as_rows(value).astype(np.float64)
    except (TypeError, ValueError):
        raise UserError(f"{origin_of(sample)}: '{name}' is {str(value)[:40]!r}. Give numbers.") from None
    except UserError as error:
        raise UserError(f"{origin_of(sample)}: {error}") from None


def differ_in(name: str, one: Any, other: Any) -> bool:
    """Whether two samples have different values of a field, or only one has it."""
    first, second = field_of(one, name), field_of(other, name)
    return first is not second if first is None or second is None else not np.array_equal(first, second)


def finite(values: np.ndarray, name: str, sample: Any) -> np.ndarray:
    if not np.isfinite(values).all():
        raise UserError(f"{origin_of(sample)}: a value of '{name}' is not finite. Correct or remove the frame.")
    return values


def other_names(sample: Any, wanted: str) -> str:
    """Say what a sample has in place of a field that it lacks."""
    frame = frame_of(sample)
    names = list(dict.fromkeys([*fields_on(sample), *(names_in(frame) if frame else ())]))
    return f" It has {', '.join(names)}.{suggestion(wanted, names)}" if names else ""


def head_of(sample: Any) -> str | None:
    """Return the head that the sample's dataset names, or else the one that its frame does."""
    if (given := getattr(sample, HEAD, None)) is not None:
        return head_name(given)
    frame = frame_of(sample)
    return None if frame is None else head_in(frame)


def join_fields(fields: Sequence[Mapping[str, np.ndarray]], sizes: Sequence[int]) -> dict[str, Tensor]:
    """Join the fields of structures of these sizes. A structure that lacks one gets NaN.

    What has no row per atom or per structure, such as a list of bonds, cannot be joined and is left out.
    """
    joined = {}
    for name in dict.fromkeys(name for each in fields for name in each):
        present = [(each[name], size) for each, size in zip(fields, sizes, strict=True) if name in each]
        layout = Layout.of(present)
        shapes = [(layout.rows(size), *layout.shape) for size in sizes]
        parts = [
            each[name] if name in each else np.full(shape, np.nan) for each, shape in zip(fields, shapes, strict=True)
        ]
        if all(part.size == np.prod(shape) for part, shape in zip(parts, shapes, strict=True)):
            joined[name] = torch.from_numpy(np.concatenate(list(map(np.reshape, parts, shapes))))
    return joined


class ByName(nn.Module, Generic[M]):
    """A module for each field. The names of their weights hold the field's, so that fine-tuning can match them."""

    def __init__(self, modules: Mapping[str, M]) -> None:
        super().__init__()
        self.names = tuple(modules)
        for name, module in modules.items():
            self.add_module(f"of_{name.replace('.', '/')}", module)

    def __iter__(self) -> Iterator[M]:
        return cast(Iterator[M], self.children())
