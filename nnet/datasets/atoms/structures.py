"""Any atomistic file, folder or glob as a dataset."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from torch.utils.data import Dataset
from torch_geometric.data import Data

from nnet.arithmetic import ceil_div
from nnet.batch_size import DEFAULT_BATCH_SIZE
from nnet.datasets.atoms.checks import findings
from nnet.datasets.atoms.discovery import OnError, find_files, open_files, refuse
from nnet.datasets.atoms.fields import field_in, head_name, names_in
from nnet.datasets.atoms.formats.base import Reader
from nnet.datasets.atoms.frame import Frame
from nnet.datasets.atoms.labels import LabelKeys
from nnet.datasets.atoms.sample import add_fields, field_names, to_sample
from nnet.errors import UserError, suggestion
from nnet.options import earlier_run

S = TypeVar("S", bound="Structures")
MAX_CHECKED = 2000  # frames
MAX_SEARCHED = 100_000  # frames, for one that has a field


class Structures(Dataset[Data]):
    """Atomic structures with their labels, read from a file, a folder or a glob.

    The formats are extxyz and whatever else ASE reads, the outputs of common DFT codes, the training files of other
    codes that fit potentials, OC20's files, `.aselmdb`, and CIFs with an `id_prop.csv`. The manual lists them all.
    Nothing is opened until the first use. Every format but the LMDBs is then converted, once, into the cache.

    A sample is a torch-geometric `Data` in eV and Å. It has `atomic_numbers`, `pos`, `cell` and `pbc`, and whichever
    of `energy`, `forces`, `stress` (ASE's six components), `fixed`, `tags` and `pos_relaxed` the file has. Its
    `label_weights` weigh the energy, forces and stress in the loss, and its `origin` names the file and the frame.

    Args:
        path: A file, a glob, or a folder, which is searched recursively.
        batch_size: The number of structures in a global batch, over all processes. Left out, it is the config's
            `batch_size` or that of `fit`, and otherwise 8.
        shuffle: Whether training takes the structures in a new random order in each epoch.
        num_workers: The number of loader workers of each process. With None, nnet chooses.
        collate_fn: A function that makes a batch from a list of samples, in place of the default.
        persistent_workers: Whether the loader workers stay alive between epochs.
        units: The units of files that state none, such as "kcal/mol", "Hartree,Bohr" or "-kbar". The units of
            forces and stress follow from those of energy and length unless they are listed. A minus sign reverses
            the forces or the stress. With None, each format has its usual units.
        energy_key: The key of the energy. With None, `energy` and spellings such as `REF_energy` are looked for.
        forces_key: The key of the forces. With None, it is looked for.
        stress_key: The key of the stress. With None, it is looked for.
        virial_key: The key of the virial, which is the stress times minus the volume. With None, it is looked for.
        target: The key or column of a scalar property to read in place of the energy. A sample's `energy` is then
            that number, in its own unit.
        fields: Further keys and columns of the file, to put on each sample under their own names and in the file's
            units. A column has a row per atom. A key gets a leading axis of one, unless it is a text. A `ForceField`
            finds its `extra_targets` and `extra_inputs` without this.
        head: The head of a `ForceField` that these structures belong to, in place of their own `head` key.

    Attributes:
        path: The file, folder or glob, as given.
        batch_size: The number of structures in a global batch.

    Example:
        ```python
        dataset = nnet.datasets.Structures("train.extxyz", batch_size=16)
        print(len(dataset), dataset[0].energy)
        ```
    """

    def __init__(
        self,
        path: str | Path,
        *,
        batch_size: int = DEFAULT_BATCH_SIZE,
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
        fields: Sequence[str] = (),
        head: str | None = None,
    ) -> None:
        self.path = path
        self._of_first_release = earlier_run().of_first_release
        self._fields = field_names("fields", fields)
        self._unconfirmed_fields = self._fields  # those that no frame has been seen to have
        self._head = head_name(head)
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.num_workers = num_workers
        self.collate_fn = collate_fn
        self.persistent_workers = persistent_workers
        self._keys = LabelKeys(
            energy=target or energy_key,
            forces=forces_key,
            stress=stress_key,
            virial=virial_key,
            units=units or None,
            is_property=bool(target),
        )

    def __len__(self) -> int:
        return int(self._starts[-1]) if self._chosen is None else len(self._chosen)

    def __getitem__(self, index: int) -> Data:
        return self._sample_at(self._frame_index(range(len(self))[index]))

    @property
    def _is_constant(self) -> bool:
        """Whether an index always gives the same sample. A user's subclass may augment it."""
        return type(self).__module__.startswith("nnet.")

    def _sample_at(self, frame_index: int) -> Data:
        frame, origin = self._frame_at(frame_index)
        sample = to_sample(frame, origin)
        add_fields(sample, self._fields)
        if self._head is not None:
            sample.head = self._head
        for name in self._unconfirmed_fields:
            if name not in sample:
                self._require_field(name, frame)
        self._unconfirmed_fields = ()
        return sample

    def _require_field(self, name: str, example: Frame) -> None:
        total = int(self._starts[-1])
        indices = range(0, total, ceil_div(total, MAX_SEARCHED))
        if all(field_in(self._frame_at(index)[0], name) is None for index in indices):
            names = names_in(example)
            raise UserError(
                f"no frame of {self.path} has '{name}'. It has {', '.join(names) or 'no further keys or columns'}."
                f"{suggestion(name, names)} Check the name."
            )

    def _frame_at(self, frame_index: int) -> tuple[Frame, str]:
        """Return a frame, and its file and number for messages. A frame index counts through all the files."""
        file = int(np.searchsorted(self._starts, frame_index, side="right")) - 1
        reader = self._readers[file]
        number = frame_index - int(self._starts[file])
        frame = self._read(reader, number)
        return frame, f"{reader.path}, {frame.name or f'frame {number}'}"

    def __repr__(self) -> str:
        return str(self.path)

    def inputs_at(self, path: str | Path, to_relax: bool = False) -> Mapping[str, "Structures"]:
        """Return the structures at `path` as named datasets to predict or relax, read as this one is."""
        return {"input": self._as_input(Structures(path, batch_size=self.batch_size))}

    def check_data(self, required: Collection[str]) -> None:
        """Warn of what is suspect in a training set. `required` labels should be on every frame."""
        if type(self) is not Structures:  # a subclass may choose other frames, and change their labels
            return
        entries = []
        for index in findings.to_check(range(len(self)), MAX_CHECKED, "training").tolist():
            frame, origin = self._frame_at(index)
            reader = self._readers[int(np.searchsorted(self._starts, index, side="right")) - 1]
            entries.append(findings.LocatedFrame(frame, reader.path, origin))
        findings.check({"training": entries}, required, self._keys.is_property, whole_training_set=False, advisory=True)

    def _as_input(self, other: S) -> S:
        """Make `other` read labels as this dataset does, but leave out an ambiguous label rather than refuse it."""
        other._keys = replace(self._keys, lenient=True)
        other._head = self._head
        return other

    @property
    def stamp(self) -> list[tuple[int, int]]:
        """The size and modification time of each file, which show whether the data changed."""
        statuses = [reader.path.stat() for reader in self._readers]
        return [(status.st_size, status.st_mtime_ns) for status in statuses]

    @cached_property
    def _readers(self) -> list[Reader]:
        return open_files(self._files(), self._keys)

    @cached_property
    def _starts(self) -> np.ndarray:
        """The frame index of each file's first frame, followed by the number of frames in all files."""
        return np.cumsum([0, *map(len, self._readers)])

    # Subclasses override these to choose files and frames, and to adjust labels.

    @cached_property
    def _chosen(self) -> np.ndarray | None:
        """The frame indices that belong to this dataset, or None for all."""
        return None

    def _files(self) -> list[Path]:
        return self._find(self.path)

    def _find(self, *locations: str | Path, recursive: bool = True, on_error: OnError = refuse) -> list[Path]:
        as_first_release = self._of_first_release and not self._keys.lenient  # inputs to predict are no part of the run
        return find_files(*locations, recursive=recursive, on_error=on_error, as_first_release=as_first_release)

    def _frame_index(self, index: int) -> int:
        """Map an index of this dataset to a frame index, which counts through all its files."""
        return index if self._chosen is None else int(self._chosen[index])

    def _read(self, reader: Reader, number: int) -> Frame:
        return reader[number]
