"""F1max and AUPR, of `scores` and boolean `truth`, both [proteins, labels].

A threshold never falls between equal scores, so neither depends on the order of proteins or labels.
"""

import numpy as np


def _ranked(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of all pairs, best first, and the places in it where a threshold can be."""
    order = np.argsort(-scores, axis=None, kind="stable")
    ranked = scores.ravel()[order]
    return order, np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))


def f1_max(scores: np.ndarray, truth: np.ndarray) -> float:
    """Precision is the mean over proteins with a prediction, recall over all (Radivojac et al. 2013)."""
    within = np.argsort(-scores, axis=1, kind="stable")
    scores = np.take_along_axis(scores, within, axis=1)
    truth = np.take_along_axis(truth, within, axis=1)
    # What each pair adds to its protein's precision and recall when the threshold passes it.
    precision = np.diff(truth.cumsum(axis=1) / np.arange(1, truth.shape[1] + 1), axis=1, prepend=0)
    recall = truth / np.maximum(truth.sum(axis=1, keepdims=True), 1)
    order, cuts = _ranked(scores)
    predicted = (order % truth.shape[1] == 0).cumsum()[cuts]
    precision = precision.ravel()[order].cumsum()[cuts] / predicted
    recall = recall.ravel()[order].cumsum()[cuts] / len(truth)
    return float((2 * precision * recall / np.maximum(precision + recall, 1e-12)).max())


def aupr(scores: np.ndarray, truth: np.ndarray) -> float:
    """The precision at each true pair, averaged over all of them ("micro")."""
    order, cuts = _ranked(scores)
    found = truth.ravel()[order].cumsum()[cuts]
    return float(np.diff(found, prepend=0) @ (found / (cuts + 1)) / max(found[-1], 1))
