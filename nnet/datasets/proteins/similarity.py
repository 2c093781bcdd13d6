"""Finding similar sequences, by the words of five residues that they share.

This finds close homologues in about linear time. It does not replace MMseqs2 for remote ones.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

WORD = 5  # residues
HOLDERS = 16  # of a word that are compared. Thousands of variants of one protein share most of theirs
CANDIDATES = 4  # for each sequence
SEED = 3  # residues. Shared words of this length vote for the diagonals
DIAGONALS = 6  # of an alignment, so that it may have five gaps
WINDOW = 12  # residues. A match counts where half of such a window matches
MIN_IDENTITY = 0.5  # over the shorter sequence
MIN_MATCHES = 20  # or else nearly the whole of a peptide
QUERIES_AT_ONCE = 2000


class Match(NamedTuple):
    query: int
    target: int
    identity: float  # over the shorter sequence


def _letters(sequence: str) -> np.ndarray:
    return np.frombuffer(sequence.encode(), np.uint8) % 32


def _words(letters: np.ndarray, length: int = WORD) -> np.ndarray:
    """Number the word at each place."""
    padded = np.pad(letters, (0, max(length - len(letters), 0))).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(padded, length) @ 32 ** np.arange(length, dtype=np.int32)


def identity(first: str, second: str) -> float:
    """Estimate the share of the shorter sequence that the longer one has too. Below `MIN_MATCHES` it is 0."""
    short, long = sorted(map(_letters, (first, second)), key=len)
    _, in_short, in_long = np.intersect1d(_words(short, SEED), _words(long, SEED), return_indices=True)
    shifts, counts = np.unique(in_long - in_short, return_counts=True)
    padded = np.pad(long, len(short))
    matched = np.zeros(len(short), dtype=bool)
    for shift in shifts[np.argsort(-counts, kind="stable")[:DIAGONALS]]:
        same = short == padded[len(short) + shift :][: len(short)]
        nearby = np.convolve(same, np.ones(WINDOW))[WINDOW // 2 :][: len(short)]
        matched |= same & (nearby >= min(WINDOW, len(short)) / 2)
    return 1.0 if first == second else float(matched.mean()) * (matched.sum() >= min(MIN_MATCHES, 0.85 * len(short)))


def _word_matrices(queries: Sequence[str], targets: Sequence[str]) -> tuple[csr_array, csr_array]:
    """Return which words each query has, and the first few targets that have each word."""
    own = [np.unique(_words(_letters(each))) for each in (*queries, *targets)]
    words, columns = np.unique(np.concatenate(own), return_inverse=True)
    starts = np.cumsum([0, *map(len, own)])
    has = csr_array((np.ones(len(columns), dtype=np.int32), columns, starts), (len(own), len(words)))
    holders = has[len(queries) :].T.tocsr()
    places = np.arange(holders.nnz) - np.repeat(holders.indptr[:-1], np.diff(holders.indptr))
    holders.data *= places < HOLDERS
    holders.eliminate_zeros()
    return has[: len(queries)], holders


def similar(queries: Sequence[str], targets: Sequence[str]) -> Iterator[Match]:
    """Yield a few of the targets that are similar to each query, the most similar first."""
    if not queries or not targets:
        return
    has, holders = _word_matrices(queries, targets)
    for first in range(0, len(queries), QUERIES_AT_ONCE):
        shared = (has[first : first + QUERIES_AT_ONCE] @ holders).sorted_indices()
        for query, (start, stop) in enumerate(zip(shared.indptr, shared.indptr[1:], strict=False), first):
            best = start + np.argsort(-shared.data[start:stop], kind="stable")[: CANDIDATES + 1]
            likely = shared.indices[best[shared.data[best] >= min(3, len(queries[query]) // 20)]].tolist()
            matches = [Match(query, target, identity(queries[query], targets[target])) for target in likely]
            yield from sorted((x for x in matches if x.identity >= MIN_IDENTITY), key=lambda each: -each.identity)


def families(sequences: Sequence[str], groups: Sequence[str]) -> np.ndarray:
    """Number the sequences so that similar ones, and those of one group, have one number (single linkage)."""
    first_of: dict[str, int] = {}
    links = [(number, first_of.setdefault(group, number)) for number, group in enumerate(groups)]
    links += [(match.query, match.target) for match in similar(sequences, sequences)]
    graph = csr_array((np.ones(len(links)), np.transpose(links)), (len(sequences),) * 2)
    return connected_components(graph, directed=False)[1]
