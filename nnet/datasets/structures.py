"""Any atomistic file, folder or glob as a dataset."""

from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import Dataset
from torch_geometric.data import Data

from nnet.datasets.discovery import find_files, open_files
from nnet.datasets.frame import Frame, LabelKeys
from nnet.datasets.reader import Reader
from nnet.datasets.sample import to_sample


class Structures(Dataset[Data]):
    """Structures with their labels as the files hold them. Nothing is opened until the first use."""

    def __init__(
        self,
        path: str | Path,
        *,
        batch_size: int = 8,
        shuffle: bool = True,
        num_workers: int | None = None,
        collate_fn: Callable[[list[Data]], Any] | None = None,
        persistent_workers: bool = False,
        energy_key: str = "energy",
        forces_key: str = "forces",
    ) -> None:
        self.path = path
        self.batch_size, self.shuffle, self.num_workers = batch_size, shuffle, num_workers
        self.collate_fn, self.persistent_workers = collate_fn, persistent_workers
        self._keys = LabelKeys(energy_key, forces_key)

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: int) -> Data:
        return self._sample_at(self._position(range(len(self))[index]))

    def _sample_at(self, position: int) -> Data:
        file = int(np.searchsorted(self._starts, position, side="right")) - 1
        reader, number = self._readers[file], position - int(self._starts[file])
        return to_sample(self._read(reader, number), f"{reader.path}, frame {number}")

    def __repr__(self) -> str:
        return str(self.path)

    def inputs_at(self, path: str | Path, to_relax: bool = False) -> Mapping[str, "Structures"]:
        """Return all the structures at another place, read in the same way, as one or more named sets."""
        keys = {"energy_key": self._keys.energy, "forces_key": self._keys.forces}
        return {"input": Structures(path, batch_size=self.batch_size, **keys)}  # type: ignore[arg-type]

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
