"""What a data set holds, and a seeded split of one that states none."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nnet.datasets.proteins.entries import Entry, without_extension

HELD_OUT = 0.1  # for validation, and as much for testing, where the data state no split
MOST_HELD_OUT = 2000  # of structures without labels


@dataclass(frozen=True)
class Listing:
    sets: Mapping[str, Sequence[Entry]]  # "train", and any of "val", "test" and "test_*"
    labels: Sequence[str] = ()
    multi_label: bool = False
    states_split: bool = True
    clusters: Mapping[str, str] = field(default_factory=dict)  # by an entry's name
    faults: Mapping[str, Sequence[str]] = field(default_factory=dict)  # what was left out of each set, and why
    drawn: Mapping[str, Any] | None = None  # the seed of a split that was drawn, and the names that it held out


def held_out(listing: Listing, seed: int, earlier: Mapping[str, Any] | None) -> Listing:
    """Draw the sets that the data do not state. A run keeps its `earlier` draw, though files were added since."""
    sets, pool = dict(listing.sets), listing.sets["train"]
    wanted = [name for name in (["val"] if listing.states_split else ["test", "val"]) if name not in sets]
    share = HELD_OUT if listing.labels else min(HELD_OUT, MOST_HELD_OUT / max(len(pool), 1))
    before = earlier.get("sets", {}) if earlier and earlier.get("seed") == seed else {}
    for name in wanted:
        rest, names = sets["train"], set(before.get(name, ()))
        if 2 * len(same := [entry for entry in rest if entry.name in names]) > len(names):
            sets[name], sets["train"] = same, [entry for entry in rest if entry.name not in names]
        else:
            sets[name], sets["train"] = take_share(rest, share * len(pool) / max(len(rest), 1), seed, listing.clusters)
    drawn = {"seed": seed, "sets": {name: [entry.name for entry in sets[name]] for name in wanted}}
    return replace(listing, sets=sets, drawn=drawn if wanted else None)


def take_share(
    entries: Sequence[Entry], share: float, seed: int, clusters: Mapping[str, str]
) -> tuple[list[Entry], list[Entry]]:
    """Return about `share` of the entries, and the rest. Each label is divided alike, and no cluster is.

    The choice depends on names alone, not on their order. With two clusters or more, neither part is empty.
    """
    groups = defaultdict(list)
    for entry in entries:
        groups[clusters.get(entry.name) or without_extension(entry.name)].append(entry)
    counts = Counter(label for entry in entries for label in entry.labels)

    def place(group: str) -> tuple[tuple[int, str], bytes]:
        rarest = min(((counts[label], label) for entry in groups[group] for label in entry.labels), default=(0, ""))
        return rarest, hashlib.sha256(f"{seed} {group}".encode(errors="surrogateescape")).digest()

    order, taken, owed = sorted(groups, key=place), set[str](), 0.0
    for group in order:
        owed += share * len(groups[group])
        if owed > len(groups[group]) / 2 and len(taken) + 1 < len(groups):
            taken.add(group)
            owed -= len(groups[group])
    if not taken and len(groups) > 1:
        taken.add(min(reversed(order), key=lambda group: len(groups[group])))
    names = {entry.name for group in taken for entry in groups[group]}
    return [each for each in entries if each.name in names], [each for each in entries if each.name not in names]
