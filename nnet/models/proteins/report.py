"""`--mode report` for a model of proteins with labels: its scores, its mistakes, and whether the split is fair."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context

from nnet.console import Progress
from nnet.datasets.proteins.protein_set import ProteinSet
from nnet.errors import UserError
from nnet.inference.html import Section, grade, panels, write_page
from nnet.models.proteins.base import as_sample
from nnet.models.proteins.metrics import aupr, auroc, confusion, mcc, precision_recall, roc, spearman
from nnet.models.proteins.regressor import ProteinRegressor, errors_of
from nnet.models.proteins.residue_classifier import ResidueClassifier
from nnet.models.proteins.supervised import SupervisedProteinModel
from nnet.training.data.sources import describe, open_source
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)

MAX_PROTEINS = 5000  # of each set
MAX_DRAWN = 30  # classes in the confusion matrix, and targets with a parity plot
MAX_CURVES = 8
MAX_ROWS = 1000  # of a table
WORST_LISTED = 15
GOOD_MCC, POOR_MCC = 0.5, 0.2
GOOD_ERROR, POOR_ERROR = 0.6, 0.9  # as a share of the error of the training set's mean


class Compared(NamedTuple):
    """The predictions for one set. A row is a protein, or a residue."""

    name: str
    proteins: list[str]
    protein: np.ndarray  # [rows]: the place in `proteins`
    predicted: np.ndarray  # [rows, labels]: probabilities or values
    truth: np.ndarray  # [rows, labels], with NaN for a gap

    def column(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        known = ~np.isnan(self.truth[:, place])
        return self.predicted[known, place], self.truth[known, place]


def require_labels(model: object) -> SupervisedProteinModel:
    if not isinstance(model, SupervisedProteinModel):
        raise UserError(f"--mode report compares predictions with labels, and a {type(model).__name__} learns none.")
    return model


def write_report(
    model: SupervisedProteinModel,
    datasets: Mapping[str, Dataset],
    training: Section,
    about: Mapping[str, Any],
    folder: Path,
) -> None:
    lines = [f"{about['checkpoint']}, step {about['step']:,}"]
    sections = [training]
    with rc_context({"text.parse_math": False}):  # labels are the user's text
        for name, dataset in datasets.items():
            compared = _compare(model, name, dataset)
            lines.append(f"{name}: {len(compared.proteins):,} proteins from {describe(dataset)}")
            if not np.isfinite(compared.predicted).all():
                sections.append(Section(f"scores_{name}", f"Scores on {name}", "fail", "A prediction is not finite."))
            elif isinstance(model, ProteinRegressor):
                sections += [_parity(model, compared), _worst_values(model, compared)]
            else:
                sections += [_classes(model, compared), _worst_classes(model, compared)]
    write_page("Report on a model of proteins", lines, [*sections, _split(datasets)], about, folder)


def _compare(model: SupervisedProteinModel, name: str, dataset: Dataset) -> Compared:
    source = open_source(dataset, f"the dataset '{name}'")
    indices = source.subset(MAX_PROTEINS).tolist()
    proteins: list[str] = []
    predicted, truths = [], []
    with Progress(f"predicting {name}", len(indices), "protein") as progress:
        for start in range(0, len(indices), 100):
            samples = [as_sample(source.read(index)) for index in indices[start : start + 100]]
            for sample, row in zip(samples, model.predict(samples), strict=True):
                proteins.append(getattr(sample, "name", f"protein {indices[len(proteins)]}"))
                key = next(key for key in ("values", "probabilities", "residue_probabilities") if key in row)
                predicted.append(np.atleast_2d(row[key]))
                truths.append(model._truth_of(sample))
            progress.update(len(samples))
    protein = np.repeat(np.arange(len(proteins)), list(map(len, truths)))
    truth = np.concatenate(truths)
    labelled = ~np.isnan(truth).all(axis=1)
    return Compared(name, proteins, protein[labelled], np.concatenate(predicted)[labelled], truth[labelled])


def _shown(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _classes(model: SupervisedProteinModel, compared: Compared) -> Section:
    is_multi_label = getattr(model, "multi_label", False)
    picked = compared.predicted.argmax(axis=1)
    chosen = compared.predicted >= 0.5 if is_multi_label else np.eye(len(model.labels), dtype=bool)[picked]
    by_count = np.argsort(-np.nansum(compared.truth, axis=0), kind="stable")
    table = [["label", "true", "predicted", "precision", "recall", "F1", "MCC", "AUROC", "AUPR"]]
    areas, correlations = [], []
    figure, axes = panels(2 if is_multi_label else 3)
    for place in by_count:
        scores, truth = compared.column(place)
        truth = truth > 0
        counts = confusion(chosen[~np.isnan(compared.truth[:, place]), place], truth, 2)
        right, true, predicted = counts[1, 1], counts[1].sum(), counts[:, 1].sum()
        shares = [
            x / total if total else None
            for x, total in ((right, predicted), (right, true), (2 * right, true + predicted))
        ]
        area = auroc(scores, truth)
        figures = [*shares, *((None,) * 3 if area is None else (mcc(counts), area, aupr(scores, truth)))]
        table.append([model.labels[place], f"{true:,}", f"{predicted:,}", *map(_shown, figures)])
        if area is not None:
            areas.append(area)
            correlations.append(mcc(counts))
            if len(areas) <= MAX_CURVES:
                axes[0].plot(*roc(scores, truth), linewidth=1.2)
                axes[1].step(
                    *precision_recall(scores, truth)[::-1], linewidth=1.2, label=f" {model.labels[place][:20]}"
                )
    axes[0].set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
    axes[1].set(title="precision and recall", xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.03))
    if areas:
        axes[0].legend(*axes[1].get_legend_handles_labels(), frameon=False, fontsize="small", loc="lower right")
    if is_multi_label:
        overall = float(np.mean(correlations or [0]))
        finding = f"The mean MCC of the labels is {overall:.2f}, at a probability of 0.5."
    else:
        counts = confusion(picked, compared.truth.argmax(axis=1), len(model.labels))
        _draw_confusion(axes[2], counts, model.labels, np.sort(by_count[:MAX_DRAWN]))
        overall = mcc(counts)
        finding = f"The accuracy is {counts.trace() / counts.sum():.1%}, and the MCC {overall:.2f}."
    finding += f" The mean AUROC is {np.mean(areas):.2f}." if areas else ""
    rule = (
        f"Passes above an MCC of {GOOD_MCC}, and fails below {POOR_MCC}. A guess has an MCC of 0 and an AUROC of 0.5. "
        f"The curves are those of up to {MAX_CURVES} labels, the most frequent."
    )
    verdict = grade(-overall, -GOOD_MCC, -POOR_MCC)
    name = compared.name
    return Section(f"scores_{name}", f"Scores on {name}", verdict, finding, rule, figure, table[:MAX_ROWS])


def _draw_confusion(axes: Any, counts: np.ndarray, labels: Sequence[str], drawn: np.ndarray) -> None:
    shares = (counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))[np.ix_(drawn, drawn)]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.grid(False)
    names = [labels[place][:12] for place in drawn]
    size = min(8, 120 / len(drawn))
    axes.set_xticks(range(len(drawn)), names, rotation=90 if len(drawn) > 4 else 0, fontsize=size)
    axes.set_yticks(range(len(drawn)), names, fontsize=size)
    axes.set(title="confusion", xlabel="predicted", ylabel="true")
    for row, column in np.argwhere(shares > 0) if len(drawn) <= 12 else ():
        colour = "white" if shares[row, column] > 0.6 else "black"
        count = counts[drawn[row], drawn[column]]
        axes.text(column, row, f"{count:,}", ha="center", va="center", fontsize=min(8, 60 / len(drawn)), color=colour)


def _worst_classes(model: SupervisedProteinModel, compared: Compared) -> Section:
    def names(flags: np.ndarray) -> str:
        return "; ".join(model.labels[place] for place in np.flatnonzero(flags))

    predicted, truth = compared.predicted, compared.truth
    if isinstance(model, ResidueClassifier):
        wrong = np.bincount(compared.protein, predicted.argmax(axis=1) != truth.argmax(axis=1))
        sizes = np.bincount(compared.protein)
        errors = wrong / np.maximum(sizes, 1)
        header = ["protein", "labelled residues", "wrong"]
        cells = [[name, f"{n:,}", f"{x:.0%}"] for name, n, x in zip(compared.proteins, sizes, errors, strict=False)]
        rule = "By the share of residues that are wrong."
    else:
        is_multi_label = getattr(model, "multi_label", False)
        chosen = predicted >= 0.5 if is_multi_label else predicted == predicted.max(axis=1, keepdims=True)
        is_wrong = ((chosen != truth) & ~np.isnan(truth)).any(axis=1)
        errors = np.nansum(np.abs(predicted - truth), axis=1) * is_wrong
        header = ["protein", "true", "predicted", "highest probability"]
        rows = zip(compared.protein, truth, chosen, predicted, strict=True)
        cells = [[compared.proteins[n], names(true == 1), names(own), f"{p.max():.2f}"] for n, true, own, p in rows]
        rule = "By how far the probabilities are from the truth. A sure mistake is often a wrong label."
    finding = f"{np.count_nonzero(errors):,} of {len(compared.proteins):,} proteins have a mistake."
    return _worst(compared, finding, rule, header, cells, errors)


def _worst(
    compared: Compared, finding: str, rule: str, header: list[str], cells: Sequence[list[str]], errors: np.ndarray
) -> Section:
    worst = [cells[row] for row in np.argsort(-errors, kind="stable")[:WORST_LISTED] if errors[row] > 0]
    name = compared.name
    return Section(f"worst_{name}", f"Worst cases of {name}", "listed", finding, rule, table=worst and [header, *worst])


def _parity(model: ProteinRegressor, compared: Compared) -> Section:
    places = [place for place in range(len(model.labels)) if len(compared.column(place)[0])]
    figure, all_axes = panels(min(len(places), MAX_DRAWN))
    table = [["target", "values", "MAE", "MAE of the mean", "RMSE", "Spearman"]]
    ratios = []
    for number, place in enumerate(places):
        predicted, truth = compared.column(place)
        errors, trivial = errors_of(predicted, truth), errors_of(float(model.means[place]), truth)["mae"]
        ratios.append(errors["mae"] / max(trivial, 1e-300))
        figures = (f"{each:.4g}" for each in (errors["mae"], trivial, errors["rmse"]))
        table.append([model.labels[place], f"{len(truth):,}", *figures, _shown(spearman(predicted, truth))])
        for axes in all_axes[number : number + 1]:
            axes.axline((truth[0],) * 2, slope=1, color="0.6", linewidth=0.8)
            axes.plot(truth, predicted, ".", markersize=4, alpha=0.6)
            axes.set(title=model.labels[place][:30], xlabel="measured", ylabel="predicted")
    name, _, error, _, _, rank = table[1 + int(np.argmax(ratios))]
    subject = f"The worst target, '{name}'," if len(places) > 1 else f"'{name}'"
    finding = f"{subject} has an MAE of {error}, {max(ratios):.0%} of that of the mean, and a Spearman of {rank}."
    rule = f"Passes below {GOOD_ERROR:.0%} of the error of the training set's mean, and fails above {POOR_ERROR:.0%}."
    verdict = grade(max(ratios), GOOD_ERROR, POOR_ERROR)
    return Section(f"scores_{compared.name}", f"Scores on {compared.name}", verdict, finding, rule, figure, table)


def _worst_values(model: ProteinRegressor, compared: Compared) -> Section:
    scaled = np.nan_to_num(np.abs(compared.predicted - compared.truth) / model.deviations.numpy(force=True))
    cells = [
        [compared.proteins[protein], model.labels[place], f"{truth[place]:.4g}", f"{predicted[place]:.4g}"]
        for protein, place, truth, predicted in zip(
            compared.protein, scaled.argmax(axis=1), compared.truth, compared.predicted, strict=True
        )
    ]
    finding = f"The largest error is {scaled.max():.1f} standard deviations of the training set."
    header = ["protein", "target", "measured", "predicted"]
    return _worst(compared, finding, "By the error in those deviations.", header, cells, scaled.max(axis=1))


def _split(datasets: Mapping[str, Dataset]) -> Section:
    checked = {name: each.leaks for name, each in datasets.items() if isinstance(each, ProteinSet)}
    if not checked or None in checked.values():
        return Section("split", "Similar sequences", "skipped", "There is no table of training proteins to compare.")
    rows = [
        [name, held.label, trained.label, f"{share:.0%}"]
        for name, pairs in checked.items()
        for held, trained, share in pairs or ()
    ]
    rule = "Sequences count as similar from about 50% identity over the shorter one. Remote homologues are not found."
    if not rows:
        return Section("split", "Similar sequences", "pass", "No held-out sequence is like one in another set.", rule)
    finding = f"{len(rows):,} held-out proteins are like one in another set, so the scores may be too high."
    table = [["set", "protein", "is like", "identity"], *rows[:MAX_ROWS]]
    return Section("split", "Similar sequences", "caution", finding, rule, table=table)
