"""Scores of rankings, classes and numbers. `truth` is boolean, unless it says otherwise.

A threshold never falls between equal scores, so no result depends on the order of proteins or labels.
"""

from collections.abc import Mapping

import numpy as np
from scipy.stats import rankdata


def _ranked(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of all pairs, best first, and the places in it where a threshold can be."""
    order = np.argsort(-scores, axis=None, kind="stable")
    ranked = scores.ravel()[order]
    return order, np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))


def f1_max(scores: np.ndarray, truth: np.ndarray) -> float:
    """Of [proteins, labels]. Precision is the mean over proteins with a prediction (Radivojac et al. 2013)."""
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


def precision_recall(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the precision and the recall at each threshold."""
    order, cuts = _ranked(scores)
    found = truth[order].cumsum()[cuts]
    return found / (cuts + 1), found / found[-1]


def roc(scores: np.ndarray, truth: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rates of false and of true positives at each threshold, from 0."""
    order, cuts = _ranked(scores)
    false, true = (np.append(0, each[order].cumsum()[cuts]) / each.sum() for each in (~truth, truth))
    return false, true


def auroc(scores: np.ndarray, truth: np.ndarray) -> float | None:
    """None stands where all are true, or none."""
    if truth.all() or not truth.any():
        return None
    false, true = roc(scores, truth)
    return float(np.diff(false) @ (true[1:] + true[:-1]) / 2)


def confusion(predicted: np.ndarray, truth: np.ndarray, classes: int) -> np.ndarray:
    """Count the pairs of class numbers, [true, predicted]."""
    return np.bincount(classes * truth.astype(int) + predicted, minlength=classes**2).reshape(classes, classes)


def mcc(counts: np.ndarray) -> float:
    """Matthews' correlation of a confusion matrix (Gorodkin 2004). It is 0 if either side has only one class."""
    shares = counts / max(counts.sum(), 1)
    true, predicted = shares.sum(axis=1), shares.sum(axis=0)
    spread = (1 - true @ true) * (1 - predicted @ predicted)
    return float((shares.trace() - true @ predicted) / spread**0.5) if spread > 1e-14 else 0.0


def spearman(predicted: np.ndarray, truth: np.ndarray) -> float:
    """The correlation of two lists of numbers' ranks. It is 0 if either is constant."""
    first, second = (rankdata(each) - (len(each) + 1) / 2 for each in (predicted, truth))
    return float(first @ second / max(np.sqrt((first @ first) * (second @ second)), 1e-12))


def means_and_each(by_label: Mapping[str, Mapping[str, float]]) -> dict[str, float]:
    """Return each score's mean over the labels, and then each label's own, as in `mae_tm`."""
    keys = next(iter(by_label.values()), {})
    means = {key: float(np.mean([each[key] for each in by_label.values()])) for key in keys}
    return means | {f"{key}_{label}": float(x) for label, each in by_label.items() for key, x in each.items()}
