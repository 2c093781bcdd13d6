"""The section of a report on the course of training."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nnet.inference.html import Section, Verdict, panels

STILL_FALLING = 0.25  # a validation error that changes by more than this fraction has not levelled off
MIN_STEPS = 100


def curves(
    records: Sequence[Mapping[str, Any]], step: int, total_steps: int | None, scores: Sequence[str] = ()
) -> Section:
    """Plot the records of `metrics.jsonl`, and judge whether training had converged at the weights' `step`.

    `scores` are further metrics to plot, on linear axes.
    """
    split = next((record["split"] for record in records if "samples" in record), None)
    validations = [record for record in records if record["split"] == split and record["step"] <= step]
    if not records or total_steps is None:
        return Section("curves", "Training", "skipped", "There is no log of the training beside this checkpoint.")
    shown = {"loss": ("loss", 1), "forces_mae": ("force MAE, meV/Å", 1000), "energy_mae": ("energy MAE, meV", 1000)}
    shown |= {name: (name, 1) for name in scores}
    shown = {name: each for name, each in shown.items() if any(name in record for record in records)}
    figure, all_axes = panels(len(shown))
    for axes, (name, (label, factor)) in zip(all_axes, shown.items(), strict=True):
        for colour, each in enumerate(filter(None, (split, "train"))):
            points = [(r["step"], factor * r[name]) for r in records if r["split"] == each and r.get(name)]
            if points:
                means = [group.mean(axis=0) for group in np.array_split(np.array(points), min(len(points), 100))]
                steps, values = np.transpose(means)
                axes.plot(steps, values, color=f"C{colour}", marker="." if len(means) < 30 else "", label=each)
        axes.set(xlabel="step", ylabel=label, yscale="linear" if name in scores else "log")
    for text in all_axes[0].legend(frameon=False).get_texts():
        text.set_parse_math(False)

    judged = "forces_mae" if "forces_mae" in shown else "loss"  # energies jump about until the rate is low
    losses = [record[judged] for record in validations if record.get(judged)]
    verdict: Verdict = "caution"
    last = max(step, *(record["step"] for record in records))  # not every step is logged
    if validations and validations[-1].get(judged, 0) is None:  # as the log has a number that is not finite
        verdict = "fail"
        finding = "Diverged: the last validation error is not finite. Use -i best, or train again with a lower lr=."
    elif last < total_steps / 2:
        finding = f"Undertrained: the run has stopped at step {last:,} of {total_steps:,}. Continue with --load_last."
    elif last < MIN_STEPS:  # a falling rate flattens any curve
        finding = f"Undertrained: {last} steps are too few, however flat the curve. Raise epochs=."
    elif len(losses) == 1 and step == total_steps:
        verdict = "skipped"
        finding = "The run was validated only at its end, which cannot show whether the error has levelled off."
    elif len(losses) < 3:
        finding = f"Perhaps undertrained: {len(losses)} validations cannot show a curve level off. Raise epochs=."
    elif (fall := 1 - losses[-1] / losses[-1 - max(1, len(losses) // 5)]) > STILL_FALLING:
        finding = f"Undertrained: the validation error still fell by {fall:.0%} near the end. Raise epochs=."
    elif losses[-1] > (1 + STILL_FALLING) * min(losses):
        rise = losses[-1] / min(losses) - 1
        finding = f"Overfitted: the validation error ends {rise:.0%} above its best. Use -i best."
    else:
        verdict = "pass"
        finding = f"The validation error has levelled off after {step:,} steps."
    subject = "force error" if judged == "forces_mae" else "loss"
    rule = f"Passes after half the schedule, if the {subject} changed by under {STILL_FALLING:.0%} in the last fifth."
    return Section("curves", "Training", verdict, finding, rule, figure)
