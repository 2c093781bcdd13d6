"""Features of the elements: learned, or a linear map of a table such as CGCNN's `atom_init.json`."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from nnet.errors import UserError, first_line
from nnet.networks.atoms.base import ELEMENTS

Features = str | Path | Mapping[Any, Sequence[float]] | None


class ElementFeatures(nn.Module):
    """Maps atomic numbers [atoms] to [atoms, channels]."""

    table: Tensor

    def __init__(self, features: Features, channels: int) -> None:
        super().__init__()
        self.given = None if features is None else _read_table(features)  # a checkpoint holds this, not the path
        self.elements: Sequence[int] = range(ELEMENTS) if self.given is None else sorted(self.given)
        table = torch.eye(ELEMENTS)
        if self.given is not None:
            rows = torch.tensor([self.given[number] for number in self.elements])
            table = rows.new_zeros(ELEMENTS, rows.shape[1]).index_copy(0, torch.tensor(self.elements), rows)
        self.register_buffer("table", table, persistent=False)
        self.linear = nn.Linear(table.shape[1], channels)
        if self.given is None:
            nn.init.normal_(self.linear.weight)

    def forward(self, numbers: Tensor) -> Tensor:
        return self.linear(self.table).to(self.table.dtype).index_select(0, numbers)


def _read_table(features: Features) -> dict[int, list[float]]:
    """Read the table if it is a path, and check that its rows are finite and of one length."""
    place = "element_features" if isinstance(features, Mapping) else str(features)
    cure = 'Give a list of numbers per atomic number, all of one length, as in {"1": [0, 1], "2": [1, 0]}.'
    try:
        content: Any = features if isinstance(features, Mapping) else json.loads(Path(place).expanduser().read_bytes())
        table = {int(number): [float(value) for value in row] for number, row in content.items()}
    except OSError as error:
        raise UserError(f"{place}: {error.strerror}. Check the path.") from None
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{place} is not a table of element features ({first_line(error)}). {cure}") from None
    width = len(next(iter(table.values()), []))
    if not width:
        raise UserError(f"{place} holds no features. {cure}")
    for number, row in table.items():
        if not (0 <= number < ELEMENTS and len(row) == width and all(map(math.isfinite, row))):
            raise UserError(f"{place}: the entry {number} does not fit. {cure}")
    return table
