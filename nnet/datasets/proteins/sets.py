"""Proteins as training, validation and test sets."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Dataset
from torch_geometric.data import Data

from nnet.datasets.proteins import downloads
from nnet.datasets.proteins.cache import Parsed
from nnet.datasets.proteins.entries import Entry, find_entries, without_twins
from nnet.datasets.proteins.files import to_sample
from nnet.datasets.proteins.label_table import find_table, read_table
from nnet.datasets.proteins.layouts import BRANCHES, LAYOUTS, TEST_CUTOFFS, layout_of, read_layout, test_sets
from nnet.datasets.proteins.manifest import Manifest, held_out, take_share
from nnet.errors import UserError, one_of
from nnet.files import cache_folder
from nnet.options import earlier_run, only_help

log = logging.getLogger(__name__)

DOWNLOAD = "download"
OWN_LAYOUT = (
    "a folder of PDB or mmCIF files with a labels.csv. Its columns are file, label (several with ; between them) "
    "and, if you like, split (train, valid or test)"
)


class ProteinSet(Dataset[Data]):
    """Samples as `read_protein` gives them, with a `name`, and `labels` by name and as places `y` in `self.labels`."""

    def __init__(self, title: str, manifest: Callable[[], Manifest], split: str, batch_size: int) -> None:
        self.title, self._manifest, self._split = title, manifest, split
        self.batch_size, self.shuffle = batch_size, split == "train"

    @classmethod
    def at(cls, path: str | Path, batch_size: int) -> "ProteinSet":
        """Return every structure at a path, without labels."""
        return cls(str(path), cache(lambda: Manifest({"input": find_entries(path)})), "input", batch_size)

    @cached_property
    def _parsed(self) -> Parsed:
        entries = self._manifest().sets.get(self._split, ())
        parsed = Parsed(entries)
        faults = [*parsed.faults, *self._manifest().faults.get(self._split, ())]
        if not parsed.entries:
            cause = faults[0] if faults else "Give it PDB or mmCIF files."
            raise UserError(f"{self.title} has no protein{f' in {len(entries):,} files' * bool(entries)}. {cause}")
        if faults:
            log.warning("%s: %s left out:\n  %s", self.title, f"{len(faults):,}", "\n  ".join(faults))
        return parsed

    @cached_property
    def labels(self) -> Mapping[str, int]:
        return {label: place for place, label in enumerate(self._manifest().labels)}

    @property
    def entries(self) -> Sequence[Entry]:
        return self._parsed.entries

    @property
    def stamp(self) -> list[str]:
        """Changes when a file does."""
        return [part.name for part in self._parsed.parts]

    def __len__(self) -> int:
        return len(self.entries)

    @property
    def stored_split(self) -> Mapping[str, Any] | None:
        return self._manifest().drawn

    def labels_of(self, index: int) -> SimpleNamespace:
        """Return a sample without its residues."""
        entry = self.entries[index]
        sample = SimpleNamespace(name=entry.name + f":{entry.chain}" * bool(entry.chain), origin=entry.origin)
        if self.labels:
            sample.labels, sample.y = (
                entry.labels,
                torch.tensor([self.labels[x] for x in entry.labels], dtype=torch.int64),
            )
        return sample

    def __getitem__(self, index: int) -> Data:
        return to_sample(self._parsed.residues(index), **vars(self.labels_of(index)))

    def __repr__(self) -> str:
        return self.title


class Proteins:
    """`data` as the sets `training`, `validation` and `test`. The layout is told from the folder.

    `official` is the data set that `data="download"` fetches: "ec", "go", "fold" or "alphafold". `column` names the
    labels in a labels.csv, `branch` those of GO. `training_share` keeps a seeded part of the training set.
    """

    def __init__(
        self,
        data: str | Path | None,
        *,
        batch_size: int = 8,
        labelled: bool = True,
        official: str | None = None,
        column: str | None = None,
        branch: str = "MF",
        test_cutoff: float = 0.95,
        species: str = "all",
        training_share: float = 1.0,
        split_seed: int = 0,
    ) -> None:
        one_of("official", official, (*LAYOUTS, "alphafold", None))
        one_of("branch", branch.upper(), BRANCHES)
        one_of("test_cutoff", test_cutoff, TEST_CUTOFFS)
        if not 0 < training_share <= 1:
            raise UserError(f"training_share is {training_share}. Give a share above 0, and at most 1.")
        self._data, self._batch_size, self._labelled, self._official = data, batch_size, labelled, official
        self._column, self._branch, self._test_cutoff, self._species = column, branch.upper(), test_cutoff, species
        self._share, self._seed, self._earlier = training_share, split_seed, earlier_run().split
        self.training, self._only_help = self._set("train"), only_help()

    def label_names(self) -> tuple[list[str], bool]:
        """Return the labels, and whether a protein may have several. This reads their table, if there are data."""
        if not self._data or self._only_help:
            return [], False
        return list(self._manifest.labels), self._manifest.multi_label

    @property
    def _is_at_hand(self) -> bool:
        """Labelled data are listed at once, unless they are gone: a trained model predicts without them."""
        return (
            self._labelled and not self._only_help and bool(self._data) and Path(str(self._data)).expanduser().exists()
        )

    @cached_property
    def validation(self) -> ProteinSet | None:
        """None for a table of test rows alone."""
        return None if self._is_at_hand and self._manifest.sets.keys() == {"test"} else self._set("val")

    @cached_property
    def test(self) -> dict[str, ProteinSet]:
        names: Iterable[str] = ()
        if self._data and self._official in LAYOUTS:
            names = test_sets(self._official)
        elif self._is_at_hand:
            names = self._manifest.sets
        return {name: self._set(name) for name in names if name.startswith("test")}

    def _set(self, split: str) -> ProteinSet:
        source = self._official if self._data == DOWNLOAD and self._official else self._data
        return ProteinSet(f"{source} ({split})", lambda: self._manifest, split, self._batch_size)

    @cached_property
    def _manifest(self) -> Manifest:
        manifest = self._find()
        if not manifest.sets.get("train"):
            return manifest
        manifest = held_out(manifest, self._seed, self._earlier)
        if manifest.drawn and not manifest.sets["val"]:
            raise UserError(f"{self._data} has too few structures or clusters to hold some out. Give more.")
        training = manifest.sets["train"]
        if not self._labelled:
            held = {entry.group for name, entries in manifest.sets.items() if name != "train" for entry in entries}
            training = [*training, *(entry for entry in manifest.spare if entry.group not in held)]
        if self._share < 1:
            training = take_share([entry._replace(cluster="") for entry in training], self._share, self._seed)[0]
        return replace(
            manifest, sets={**manifest.sets, "train": training}, labels=manifest.labels if self._labelled else ()
        )

    def _find(self) -> Manifest:
        official = self._official
        if not self._data:
            raise UserError(f"no data. {self._expected()}")
        if self._data == DOWNLOAD and official == "alphafold":
            tars = downloads.downloaded_alphafold(self._species)
            return Manifest({"train": [entry for tar in tars for entry in without_twins(find_entries(tar))]})
        path = downloads.downloaded_layout(official) if self._data == DOWNLOAD and official else Path(self._data)
        path = path.expanduser()
        if official in LAYOUTS and (path / LAYOUTS[official][0]).is_dir():
            path /= LAYOUTS[official][0]
        if layout := layout_of(path):
            if official in LAYOUTS and layout != official:
                raise UserError(f"{path} is the data set {LAYOUTS[layout][0]}. Use configs/proteins/{layout}.py.")
            return read_layout(path, layout, self._branch, self._test_cutoff)
        if table := find_table(path):
            return read_table(table, self._column, self._labelled)
        if self._labelled:
            raise UserError(f"{path} {'has no labels' if path.exists() else 'does not exist'}. {self._expected()}")
        return Manifest({"train": without_twins(find_entries(path))})

    def _expected(self) -> str:
        layout = OWN_LAYOUT if self._labelled else "a folder, zip or tar of PDB or mmCIF files"
        if self._official in LAYOUTS:
            layout = "the folder {}, which holds {}".format(*LAYOUTS[self._official])
        if not self._official:
            return f"Pass data=FOLDER: {layout}."
        what = downloads.what_is_downloaded(self._official, self._species)
        return f"Pass data=FOLDER: {layout}. Or pass data={DOWNLOAD}, which fetches {what} into {cache_folder()}."
