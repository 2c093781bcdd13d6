"""Similar sequences on both sides of a split: keeping them together, and naming those that are not."""

import logging
from collections import Counter
from collections.abc import Sequence

from nnet.datasets.proteins.cache import ResidueStore
from nnet.datasets.proteins.entries import Entry
from nnet.datasets.proteins.similarity import families, similar

log = logging.getLogger(__name__)

MAX_NAMED = 20  # pairs, in a warning


def family_names(entries: Sequence[Entry]) -> dict[str, str]:
    """Map each entry's group to the first group of its family. Rows that state a cluster stay as they are."""
    store = ResidueStore([entry for entry in entries if not entry.cluster])
    if not store.entries:
        return {}
    numbers = families(store.sequences(), [entry.group for entry in store.entries]).tolist()
    sizes = Counter(numbers)
    if len(sizes) < len(numbers) and _too_few(sizes, numbers, store.entries):
        log.warning(
            "most sequences, or most classes, are of one or two families, so the split cannot keep similar ones apart. "
            "The scores then say how the model does on further variants, and not on other proteins."
        )
        return {}
    names: dict[int, str] = {}
    for number, entry in sorted(zip(numbers, store.entries, strict=True), key=lambda pair: pair[1].group):
        names.setdefault(number, entry.group)
    renamed = {entry.group: names[number] for number, entry in zip(numbers, store.entries, strict=True)}
    if joined := sum(group != name for group, name in renamed.items()):
        log.info("%s structures have a sequence like another's. The split keeps those on one side.", f"{joined:,}")
    return renamed


def _too_few(sizes: Counter[int], numbers: Sequence[int], entries: Sequence[Entry]) -> bool:
    """Return whether holding out whole families would take far more than a tenth, or whole classes."""
    of_label: dict[str, list[int]] = {}
    for number, entry in zip(numbers, entries, strict=True):
        for label in entry.labels:
            of_label.setdefault(label, []).append(number)
    at_risk = sum(len(own) for own in of_label.values() if len(set(own)) < min(3, len(own)))
    in_large = sum(size for size in sizes.values() if size > max(0.2 * len(entries), 1))
    return in_large > 0.7 * len(entries) or at_risk > 0.25 * len(entries)


def leaking_pairs(held_out: ResidueStore, others: Sequence[ResidueStore]) -> list[tuple[Entry, Entry, float]]:
    """Return each held-out protein that is like another, with the most similar of those and their identity."""
    pairs: dict[int, tuple[Entry, Entry, float]] = {}
    entries = [entry for store in others for entry in store.entries]
    sequences = [sequence for store in others for sequence in store.sequences()]
    for query, target, identity in similar(held_out.sequences(), sequences):
        pairs.setdefault(query, (held_out.entries[query], entries[target], identity))
    return sorted(pairs.values(), key=lambda pair: -pair[2])


def warn_of_leaks(title: str, pairs: Sequence[tuple[Entry, Entry, float]]) -> None:
    if not pairs:
        return
    lines = [f"{held.label} and {trained.label}: {share:.0%} identical" for held, trained, share in pairs[:MAX_NAMED]]
    lines += [f"and {len(pairs) - MAX_NAMED:,} more, which --mode report lists"] if len(pairs) > MAX_NAMED else []
    log.warning(
        "%s: %s proteins have the sequence of one in training or validation, or nearly, so the scores may be too high. "
        "Put each pair on one side of the split.\n  %s",
        title,
        f"{len(pairs):,}",
        "\n  ".join(lines),
    )
