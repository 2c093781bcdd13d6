"""Any atomistic file, folder or glob as a dataset."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Dataset
from torch_geometric.data import Data

from nnet.datasets.atoms.discovery import find_files, open_files
from nnet.datasets.atoms.formats.base import Reader
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.sample import to_sample

S = TypeVar("S", bound="Structures")


class Structures(Dataset[Data]):
    """Structures with their labels, in eV and Å. Nothing is opened until the first use.

    A key that is not given is looked for. With `target`, a sample's `energy` is that number, in its own unit.
    """

    def __init__(
        self,
        path: str | Path,
        *,
        batch_size: int = 8,
        shuffle: bool = True,
        num_workers: int | None = None,
        collate_fn: Callable[[list[Data]], Any] | None = None,
        persistent_workers: bool = False,
        units: str | None = None,
        energy_key: str | None = None,
        forces_key: str | None = None,
        stress_key: str | None = None,
        virial_key: str | None = None,
        target: str | None = None,
    ) -> None:
        self.path = path
        self.batch_size, self.shuffle, self.num_workers = batch_size, shuffle, num_workers
        self.collate_fn, self.persistent_workers = collate_fn, persistent_workers
        self._keys = LabelKeys(
            *(target or energy_key, forces_key, stress_key, virial_key),
            units=units or None,
            is_property=bool(target),
        )

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: int) -> Data:
        return self._sample_at(self._position(range(len(self))[index]))

    def _sample_at(self, position: int) -> Data:
        return to_sample(*self._frame_at(position))

    def _frame_at(self, position: int) -> tuple[Frame, str]:
        """Return a frame, and where it is in words."""
        file = int(np.searchsorted(self._starts, position, side="right")) - 1
        reader, number = self._readers[file], position - int(self._starts[file])
        frame = self._read(reader, number)
        return frame, f"{reader.path}, {frame.name or f'frame {number}'}"

    def __repr__(self) -> str:
        return str(self.path)

    def inputs_at(self, path: str | Path, to_relax: bool = False) -> Mapping[str, "Structures"]:
        """Return all the structures at another place, read in the same way, as one or more named sets."""
        return {"input": self._as_input(Structures(path, batch_size=self.batch_size))}

    def _as_input(self, other: S) -> S:
        """Let another dataset read labels as this one does, but do without any that are in doubt."""
        other._keys = replace(self._keys, lenient=True)
        return other

    @property
    def stamp(self) -> list[tuple[int, int]]:
        """Changes when a file does."""
        return [((status := reader.path.stat()).st_size, status.st_mtime_ns) for reader in self._readers]

    @cached_property
    def _readers(self) -> list[Reader]:
        return open_files(self._files(), self._keys)

    @cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *map(len, self._readers)])

    # A public data set overrides these.

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        """The places in the files that belong to this dataset, or None for all."""
        return None

    def _files(self) -> list[Path]:
        return find_files(self.path)

    def _position(self, index: int) -> int:
        """Map an index of this dataset to a place in its files, taken end to end."""
        return index if self._chosen is None else int(self._chosen[index])

    def _read(self, reader: Reader, number: int) -> Frame:
        return reader[number]
