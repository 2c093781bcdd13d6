"""Parsed proteins in the cache: made once, in parallel, and in parts, so that a kill loses little.

A part is a line of JSON with each entry's number of residues, or why it has none, and then all the residues.
"""

import hashlib
import json
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from nnet.console import Progress
from nnet.datasets.proteins.entries import Contents, Entry
from nnet.datasets.proteins.files import RESIDUE, parse_residues
from nnet.errors import UserError
from nnet.files import atomic_write, cache_entry, cache_folder, version_of
from nnet.subprocesses import in_parallel

log = logging.getLogger(__name__)

FORMAT = 1
PER_PART = 256


class Parsed:
    """The `entries` that hold a protein, and the others as `faults`, each with its reason."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        groups = [entries[first : first + PER_PART] for first in range(0, len(entries), PER_PART)]
        versions = cache(version_of)
        keys = (
            repr((FORMAT, [(versions(entry.path), entry.member, entry.chain) for entry in group])) for group in groups
        )
        digests = [hashlib.sha256(key.encode(errors="surrogateescape")).hexdigest() for key in keys]
        self.parts = [cache_folder() / "proteins" / digest[:2] / f"{digest[2:32]}.residues" for digest in digests]
        _write_missing(self.parts, groups)

        self.entries: list[Entry] = []
        self.faults: list[str] = []
        places = []
        for number, (part, group) in enumerate(zip(self.parts, groups, strict=True)):
            outcomes, offset = _read_header(part)
            for entry, outcome in zip(group, outcomes, strict=True):
                if isinstance(outcome, str):
                    self.faults.append(f"{entry.origin} {outcome}")
                    continue
                self.entries.append(entry)
                places.append((number, offset, outcome))
                offset += outcome * RESIDUE.itemsize
        self._places = np.array(places, dtype=np.int64)

    def residues(self, index: int) -> np.ndarray:
        part, offset, count = self._places[index]
        return np.fromfile(self.parts[part], RESIDUE, count, offset=offset)


def _write_missing(parts: Sequence[Path], groups: Sequence[Sequence[Entry]]) -> None:
    if pending := {part: group for part, group in zip(parts, groups, strict=True) if not part.exists()}:
        total = sum(map(len, pending.values()))
        log.info("Reading %s structures into %s", f"{total:,}", cache_folder() / "proteins")
        with Progress("reading", total, "file") as progress:
            for count in in_parallel(_write_part, list(pending), list(pending.values())):
                progress.update(count)


def _write_part(part: Path, entries: Sequence[Entry]) -> int:
    with cache_entry(part) as missing, Contents() as contents:
        if missing:
            outcomes, records = list[int | str](), []
            for entry in entries:
                try:
                    records.append(parse_residues(contents.of(entry), entry.chain))
                    outcomes.append(len(records[-1]))
                except UserError as error:
                    outcomes.append(str(error))
            with atomic_write(part) as file:
                file.writelines([json.dumps(outcomes).encode(), b"\n", *(each.tobytes() for each in records)])
    return len(entries)


def _read_header(part: Path) -> tuple[list[int | str], int]:
    with part.open("rb") as file:
        line = file.readline()
    try:
        outcomes = json.loads(line)
        residues = sum(each for each in outcomes if isinstance(each, int))
        if part.stat().st_size == len(line) + residues * RESIDUE.itemsize:
            return outcomes, len(line)
    except ValueError:
        pass
    raise UserError(f"{part}, a part of the cache, is damaged. Delete it, and it is made again.")
