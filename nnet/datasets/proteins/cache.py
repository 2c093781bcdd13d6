"""Parsed proteins in the cache: made once, in parallel, and in shards, so that a kill loses little.

A shard is a line of JSON with each entry's number of residues, or why it has none, and then all the residues.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnet.console import Progress
from nnet.datasets.proteins.entries import Entry, EntryReader
from nnet.datasets.proteins.files import RESIDUE, parse_residues
from nnet.errors import UserError
from nnet.files import atomic_write, cache_entry, cache_folder, version_of
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)

FORMAT = 2
ENTRIES_PER_SHARD = 256


class Fingerprint(NamedTuple):
    """Digests of a protein's content."""

    sequence: str
    positions: str


class ResidueStore:
    """The residues of many entries, read from the cache. Entries that it lacks are parsed first.

    `entries` are those that hold a protein. `faults` names each of the others, with the reason.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        groups = [entries[first : first + ENTRIES_PER_SHARD] for first in range(0, len(entries), ENTRIES_PER_SHARD)]
        versions = cache(version_of)
        keys = (
            repr((FORMAT, [(versions(entry.path), entry.member, entry.chain) for entry in group])) for group in groups
        )
        digests = [hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest() for key in keys]
        self.shards = [cache_folder() / "proteins" / digest[:2] / f"{digest[2:32]}.residues" for digest in digests]
        _write_missing(self.shards, groups)

        self.entries: list[Entry] = []
        self.faults: list[str] = []
        locations = []
        for number, (shard, group) in enumerate(zip(self.shards, groups, strict=True)):
            outcomes, offset = _read_header(shard)
            for entry, outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, str):
                    self.faults.append(f"{entry.origin} {outcome}")
                    continue
                self.entries.append(entry)
                locations.append((number, offset, outcome))
                offset += outcome * RESIDUE.itemsize
        self._locations = np.array(locations, dtype=np.int64)

    def residues(self, index: int) -> np.ndarray:
        shard, offset, count = self._locations[index]
        return np.fromfile(self.shards[shard], RESIDUE, count, offset=offset)

    @property
    def lengths(self) -> list[int]:
        return [int(count) for _, _, count in self._locations]

    def sequences(self) -> list[str]:
        return [self.residues(index)["letter"].tobytes().decode() for index in range(len(self.entries))]

    def has_one_chain(self, index: int) -> bool:
        return len(np.unique(self.residues(index)["chain"])) == 1

    def fingerprints(self) -> dict[Entry, Fingerprint]:
        """Identify each entry by its residues, whatever the name or format of its file."""
        found = {}
        for index, entry in enumerate(self.entries):
            residues = self.residues(index)
            digests = (hashlib.sha256(residues[name].tobytes()).hexdigest()[:12] for name in ("letter", "pos"))
            found[entry] = Fingerprint(*digests)
        return found


def _write_missing(shards: Sequence[Path], groups: Sequence[Sequence[Entry]]) -> None:
    if pending := {shard: group for shard, group in zip(shards, groups, strict=True) if not shard.exists()}:
        total = sum(map(len, pending.values()))
        log.info("Reading %s structures into %s", f"{total:,}", cache_folder() / "proteins")
        with Progress("reading", total, "file") as progress:
            for count in in_parallel(_write_shard, list(pending), list(pending.values())):
                progress.update(count)


def _write_shard(shard: Path, entries: Sequence[Entry]) -> int:
    with cache_entry(shard) as missing, EntryReader() as reader:
        if missing:
            outcomes: list[int | str] = []
            records = []
            for entry in entries:
                try:
                    records.append(parse_residues(reader.read(entry), entry.chain))
                    outcomes.append(len(records[-1]))
                except UserError as error:
                    outcomes.append(str(error))
            with atomic_write(shard) as file:
                file.writelines([json.dumps(outcomes).encode(), b"\n", *(each.tobytes() for each in records)])
    return len(entries)


def _read_header(shard: Path) -> tuple[list[int | str], int]:
    """Return each entry's number of residues or its fault, and the offset at which the residues start."""
    with shard.open("rb") as file:
        line = file.readline()
    try:
        outcomes = json.loads(line)
        residues = sum(each for each in outcomes if isinstance(each, int))
        if shard.stat().st_size == len(line) + residues * RESIDUE.itemsize:
            return outcomes, len(line)
    except ValueError:
        pass
    raise UserError(f"{shard}, a part of the cache, is damaged. Delete it, and it is made again.")
