"""One set of proteins, as samples with their labels."""

import logging
import math
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset
from torch_geometric.data import Data

from nnet.batch_size import DEFAULT_BATCH_SIZE
from nnet.datasets.proteins.cache import ENTRIES_PER_SHARD, ResidueStore
from nnet.datasets.proteins.entries import Entry, EntryReader, find_entries
from nnet.datasets.proteins.files import residue_names, to_sample
from nnet.datasets.proteins.label_table import find_table, read_inputs
from nnet.datasets.proteins.leaks import leaking_pairs, warn_of_leaks
from nnet.datasets.proteins.manifest import Manifest
from nnet.datasets.proteins.residue_labels import aligned_labels
from nnet.errors import DataError, UserError, reading_data
from nnet.options import earlier_run

log = logging.getLogger(__name__)

MAX_INSPECTED = 80 * ENTRIES_PER_SHARD  # training proteins, for their numbers of chains


class LabelColumns(NamedTuple):
    """How a table's labels are read, as in `Proteins`."""

    column: str | None = None
    kind: str = "classes"
    unlisted: str | None = None


class ProteinSet(Dataset[Data]):
    """One split of `Proteins`.

    Samples are those of `read_protein`, with a `name`. With labels they also have `labels`, the names, and `y`, their
    indices by `self.labels`. With numbers, `y` has those and `targets` their names. Residues have `residue_labels`.
    """

    def __init__(
        self,
        title: str,
        manifest: Callable[[], Manifest],
        split: str,
        batch_size: int,
        earlier_split: Mapping[str, Any] | None = None,
        columns: LabelColumns | None = None,
    ) -> None:
        self._columns = columns or LabelColumns()
        # Once the set is open: each protein that is like one of another set, with that one and their identity.
        self.leaks: list[tuple[Entry, Entry, float]] | None = None  # None if there are no training proteins to compare
        self._earlier_split = earlier_split or {}
        self._continues_run = earlier_run().architecture is not None
        self.title = title
        self._manifest = manifest
        self._split = split
        self.batch_size = batch_size
        self.shuffle = split == "train"

    @classmethod
    def at(
        cls, path: str | Path, batch_size: int, columns: LabelColumns | None = None, by_chain: bool = False
    ) -> "ProteinSet":
        """Return every structure at a path, or those that a table lists. With `by_chain`, each chain is one."""

        @cache
        def manifest() -> Manifest:
            location = Path(path).expanduser()
            with reading_data(path):
                if not location.is_dir() and find_table(location):
                    found = read_inputs(location, *(columns or LabelColumns()))
                else:
                    found = Manifest({"input": find_entries(path)})
                return replace(found, sets={"input": _each_chain(found.sets["input"])}) if by_chain else found

        return cls(str(path), manifest, "input", batch_size)

    def inputs_at(self, path: str, to_relax: bool = False) -> dict[str, "ProteinSet"]:
        """Open `--input` as this set's run read its own proteins."""
        by_chain = self._earlier_split.get("single_chains", False)
        return {"input": self.at(path, DEFAULT_BATCH_SIZE, self._columns, by_chain)}

    @cached_property
    def _store(self) -> ResidueStore:
        if error := self._manifest().errors.get(self._split):
            raise DataError(error)
        entries = self._manifest().sets.get(self._split, ())
        store = ResidueStore(entries)
        faults = [*store.faults, *self._manifest().faults.get(self._split, ())]
        if not store.entries:
            cause = faults[0] if faults else "Give it PDB or mmCIF files."
            where = f" in {len(entries):,} files" if entries else ""
            raise UserError(f"{self.title} has no protein{where}. {cause}")
        if faults:
            log.warning("%s: %s left out:\n  %s", self.title, f"{len(faults):,}", "\n  ".join(faults))
        self._warn_of_new_proteins(store)
        training = self._manifest().sets.get("train")
        if self._split != "train" and self._manifest().table and training:
            validation = () if self._split == "val" else self._manifest().sets.get("val", ())
            self.leaks = leaking_pairs(store, [ResidueStore(training), ResidueStore(validation)])
            warn_of_leaks(self.title, self.leaks)
        return store

    def _warn_of_new_proteins(self, store: ResidueStore) -> None:
        """Name the proteins of a held-out set that the continued run did not hold out."""
        held_out = {each for contents in self._earlier_split.get("contents", {}).values() for each in contents}
        if self._split == "train" or not held_out:
            return
        if new := [entry for entry, content in store.fingerprints().items() if ":".join(content) not in held_out]:
            log.warning(
                "%s: the run did not hold out %d of these %d proteins, such as %s, or their files have changed. "
                "If it trained on them, the scores are too high.",
                self.title,
                len(new),
                len(store.entries),
                new[0].origin,
            )

    @cached_property
    def _residue_labels(self) -> dict[Entry, Sequence[str | None]]:
        manifest = self._manifest()
        assert manifest.table is not None
        pairs = zip(self.entries, self._store.lengths, strict=True)
        lengths = {entry: length for entry, length in pairs if entry.letters or entry.residue_rows}
        aligned = aligned_labels(manifest.table, list(lengths), list(lengths.values()), manifest.unlisted)
        return dict(zip(lengths, aligned, strict=True))

    @cached_property
    def labels(self) -> Mapping[str, int]:
        return {label: index for index, label in enumerate(self._manifest().labels)}

    @property
    def entries(self) -> Sequence[Entry]:
        return self._store.entries

    @property
    def stamp(self) -> list[str]:
        """The names of the cache's shards, which change when a file does."""
        return [shard.name for shard in self._store.shards]

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def stored_split(self) -> Mapping[str, Any]:
        """What the run remembers of its held-out sets: the names if they were drawn, and the contents.

        It also remembers whether each of these proteins is one chain, so that it predicts files in the same way.
        """
        manifest = self._manifest()
        contents = {
            name: list(map(":".join, ResidueStore(entries).fingerprints().values()))
            for name, entries in manifest.sets.items()
            if name != "train"
        }
        return {**(manifest.drawn or {}), "contents": contents, "single_chains": self._has_single_chains}

    @property
    def _has_single_chains(self) -> bool:
        if self._continues_run:  # a run keeps the way that it began with
            return self._earlier_split.get("single_chains", False)
        store = ResidueStore(self._manifest().sets.get(self._split, ())[:MAX_INSPECTED])
        return all(store.has_one_chain(index) for index in range(len(store.entries)))

    def labels_of(self, index: int) -> SimpleNamespace:
        """Return a sample without its residues."""
        entry = self.entries[index]
        manifest = self._manifest()
        sample = SimpleNamespace(name=entry.label, origin=entry.origin)
        if self._split == "input" or manifest.kind == "residues":  # predictions of residues are written into its file
            sample.entry = entry
        is_blank = self._split == "input" and not (entry.labels or entry.values or entry.letters or entry.residue_rows)
        if not self.labels or is_blank:
            return sample
        if manifest.kind == "residues":
            if entry in self._residue_labels:
                sample.residue_labels = labels = self._residue_labels[entry]
                sample.label_checksum = zlib.crc32(repr(labels).encode())  # a resume compares only samples' numbers
        elif manifest.kind == "numbers":
            values = [math.nan if value is None else value for value in entry.values]
            sample.y = torch.tensor(values, dtype=torch.float64)
            sample.targets = tuple(self.labels)
        else:
            sample.labels = entry.labels
            sample.y = torch.tensor([self.labels[label] for label in entry.labels], dtype=torch.int64)
            if None in entry.values:
                sample.unknown_labels = [x for x, value in zip(self.labels, entry.values, strict=True) if value is None]
        return sample

    def __getitem__(self, index: int) -> Data:
        return to_sample(self._store.residues(index), **vars(self.labels_of(index)))

    def __repr__(self) -> str:
        return self.title


def _each_chain(entries: Sequence[Entry]) -> list[Entry]:
    """Part the files that have several chains. A row that names its chain, or that has labels, stays as it is."""
    store = ResidueStore([entry for entry in entries if entry == Entry(*entry[:4])])
    several = [entry for index, entry in enumerate(store.entries) if not store.has_one_chain(index)]
    with EntryReader() as reader:
        chains = {each: dict.fromkeys(chain for chain, _ in residue_names(reader.read(each))) for each in several}
    chains = {entry: names for entry, names in chains.items() if len(names) > 1 and all(names)}
    if chains:
        log.info("The model was trained on single chains, so each chain of %d files is predicted alone.", len(chains))
    return [entry._replace(chain=chain) for entry in entries for chain in chains.get(entry, [entry.chain])]
