"""What a data set holds, and a seeded split of one that states none."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from nnet.datasets.proteins.cache import Fingerprint, ResidueStore
from nnet.datasets.proteins.entries import Entry
from nnet.datasets.proteins.leaks import family_names

log = logging.getLogger(__name__)

HELD_OUT = 0.1  # for validation, and as much for testing, where the data state no split
MAX_HELD_OUT = 2000  # of structures without labels


@dataclass(frozen=True)
class Manifest:
    """The entries of each split of a data set, and the names of its labels."""

    sets: Mapping[str, Sequence[Entry]]  # "train", and any of "val", "test" and "test_*"
    labels: Sequence[str] = ()
    multi_label: bool = False
    states_split: bool = True  # if not, a test set is drawn as well as a validation set
    faults: Mapping[str, Sequence[str]] = field(default_factory=dict)  # what was left out of each set, and why
    errors: Mapping[str, str] = field(default_factory=dict)  # why a set cannot be used at all
    unlabelled: Sequence[Entry] = ()  # structures without a label, which only pre-training can use
    drawn: Mapping[str, Any] | None = None  # the seed of a split that was drawn, and the names that it held out
    table: Path | None = None  # a user's, if the entries come from one
    kind: str = "classes"  # of the labels: one of `KINDS`
    unlisted: str | None = None  # the label of a residue that the table has no row for


def with_splits(manifest: Manifest, seed: int, earlier: Mapping[str, Any] | None, by_family: bool = False) -> Manifest:
    """Draw the validation and test sets that the data do not state.

    `earlier` is the draw of the run that is continued. It is kept, even if files were added, moved or renamed, as long
    as more than half of a set's entries are still there. With `by_family`, a new draw keeps similar sequences together.
    """
    sets = dict(manifest.sets)
    pool = manifest.sets["train"]
    wanted = [name for name in (["val"] if manifest.states_split else ["test", "val"]) if name not in sets]
    share = HELD_OUT if manifest.labels else min(HELD_OUT, MAX_HELD_OUT / max(len(pool), 1))
    earlier = earlier if earlier and earlier.get("seed") == seed else {}
    key_counts = Counter(entry.key for entry in pool)

    def key(entry: Entry) -> str:
        return entry.key if key_counts[entry.key] == 1 else f"{entry.name}:{entry.chain}"

    families = cache(lambda: family_names(pool) if by_family else {})
    for name in wanted:
        rest = sets["train"]
        keys = set(earlier.get("sets", {}).get(name, ()))
        same = [entry for entry in rest if key(entry) in keys or f"{entry.name}:{entry.chain}" in keys]
        expected = len(keys)
        if keys and (contents := earlier.get("contents", {}).get(name)):  # runs of version 0.1.0 have only names
            same = _with_contents([Fingerprint(*each.split(":")) for each in contents], same, rest)
            expected = len(contents)
        if 2 * len(same) > expected:
            if len(same) < expected:
                log.warning(
                    "%d of the run's %d %s proteins are not among these files.", expected - len(same), expected, name
                )
            sets[name], sets["train"] = _partition(rest, {entry.group for entry in same})
            continue
        if keys:
            log.warning(
                "the run's %s set is not among these files, so another is drawn. It may hold trained ones.", name
            )
        sets[name], sets["train"] = take_share(rest, share * len(pool) / max(len(rest), 1), seed, families())
    drawn = {"seed": seed, "sets": {name: list(map(key, sets[name])) for name in wanted}}
    return replace(manifest, sets=sets, drawn=drawn if wanted else None)


def _with_contents(contents: Sequence[Fingerprint], named: Sequence[Entry], pool: Sequence[Entry]) -> list[Entry]:
    """Find the entries that have these contents: among those that have the stored names, and then in the whole pool.

    An entry that kept its name and its sequence counts too, as after a relaxation.
    """
    lacking = Counter(contents)
    found: dict[Entry, None] = {}

    def take(candidates: Mapping[Entry, Any], wanted: Counter[Any]) -> None:
        for entry, content in candidates.items():
            if wanted[content] > 0 and entry not in found:
                wanted[content] -= 1
                found[entry] = None

    by_name = ResidueStore(named).fingerprints()
    take(by_name, lacking)
    if not lacking.total():
        return list(named)
    take(ResidueStore(pool).fingerprints(), lacking)
    take({entry: each.sequence for entry, each in by_name.items()}, Counter(x.sequence for x in lacking.elements()))
    return [*found, *(entry for entry in named if entry not in by_name)]  # an unreadable one stays, to be named


def _partition(entries: Sequence[Entry], groups: Collection[str]) -> tuple[list[Entry], list[Entry]]:
    """Return the entries that are in the groups, and the rest."""
    return [each for each in entries if each.group in groups], [each for each in entries if each.group not in groups]


def take_share(
    entries: Sequence[Entry], share: float, seed: int, families: Mapping[str, str] | None = None
) -> tuple[list[Entry], list[Entry]]:
    """Return about `share` of the entries, and the rest. The split is stratified by label, and divides no cluster.

    The choice depends on names alone, not on their order. With two clusters or more, neither part is empty.
    `families` renames groups, and so joins them.
    """
    groups = defaultdict(list)
    for entry in entries:
        groups[(families or {}).get(entry.group, entry.group)].append(entry)
    counts = Counter(label for entry in entries for label in entry.labels)

    def sort_key(group: str) -> tuple[tuple[int, str], bytes]:
        rarest = min(((counts[label], label) for entry in groups[group] for label in entry.labels), default=(0, ""))
        return rarest, hashlib.sha256(f"{seed} {group}".encode(errors="surrogateescape")).digest()

    order = sorted(groups, key=sort_key)
    taken: set[str] = set()
    owed = 0.0
    for group in order:
        owed += share * len(groups[group])
        if owed > len(groups[group]) / 2 and len(taken) + 1 < len(groups):
            taken.add(group)
            owed -= len(groups[group])
    if not taken and len(groups) > 1:
        taken.add(min(reversed(order), key=lambda group: len(groups[group])))
    return _partition(entries, {entry.group for group in taken for entry in groups[group]})
