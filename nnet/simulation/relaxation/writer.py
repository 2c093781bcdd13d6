"""`--mode relaxation`: whole datasets to `relaxed.extxyz`, trajectories and a report."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnet import signals
from nnet.files import write_json
from nnet.inference.runner import InferenceResults, InferenceRunner
from nnet.models.atoms import writer
from nnet.models.atoms.force_field import ForceField
from nnet.models.atoms.metrics import (
    RELAXED_UNITS,
)
from nnet.models.atoms.output_atoms import as_text, to_atoms
from nnet.simulation.relaxation.relax import RelaxationSettings, relaxed
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.data.sources import describe, is_generated
from nnet.training.display import Display
from nnet.training.distributed.context import sum_by_key
from nnet.training.evaluation import EvaluationResult, evaluating, means, means_of_parts, scores_table
from nnet.training.optim.amp import autocast
from nnet.training.protocol import device_of

log = logging.getLogger(__name__)

OUTPUTS = (*writer.output_patterns("relaxed"), "relaxation.json", "trajectories")


def write_relaxations(
    model: ForceField, runner: InferenceRunner, settings: RelaxationSettings, about: dict[str, Any]
) -> None:
    """`about` names the weights, for the report."""
    budget = MicroBatchBudget(runner.settings.micro_batch_budget, model.cost_unit)
    trajectories = runner.staging("relaxation") / "trajectories"
    tasks = writer.submitted_tasks(runner.datasets, ("is2re", "is2rs"))

    def relax(samples: Iterator[tuple[int, Any]], batch_size: int) -> Iterator[tuple[int, Any]]:
        for each in relaxed(model, samples, settings, batch_size, budget, signals.received):
            sample = each.structure.sample
            if settings.trajectories:
                trajectories.mkdir(exist_ok=True)
                frames = (to_atoms(sample, row, model) for row in each.trajectory)
                (trajectories / f"{each.number}.extxyz").write_text(as_text(*frames))
            sums = {name: pair.tolist() for name, pair in each.sums().items()}
            yield each.number, writer.record_of(sample, each.row, tasks, model) | {"sums": sums, "number": each.number}

    with (
        evaluating(model),
        autocast(device_of(model), runner.settings.precision),
        runner.run("relaxation", model._numbered_structure, relax, OUTPUTS) as results,
    ):
        if results:
            writer.write_structures(results, runner.datasets, tasks, "relaxed")
            _report(results, runner, about | vars(settings))


def _report(results: InferenceResults, runner: InferenceRunner, about: dict[str, Any]) -> None:
    scores_by_set = {}
    unconverged = []
    for name, dataset in runner.datasets.items():
        totals: dict[str, Any] = {}
        for record in results.records(name):
            totals = sum_by_key([totals, {key: np.array(pair) for key, pair in record["sums"].items()}])
            if not record["sums"]["converged"][0]:
                unconverged.append(record["number"])
        scores_by_set[name] = EvaluationResult(
            int(totals["converged"][1]), means(totals), describe(dataset), is_generated(dataset)
        )
    subject = f"fmax {about['fmax']:g} eV/Å"
    log.info(scores_table(scores_by_set, Display(RELAXED_UNITS), "the initial positions", subject))
    if unconverged and about["fmax"]:
        log.warning("%d structures did not converge. relaxation.json lists them.", len(unconverged))
    report = about | {"datasets": {name: scores.as_dict() for name, scores in scores_by_set.items()}}
    report["means"] = {split: scores.as_dict() for split, scores in means_of_parts(scores_by_set).items()}
    write_json(results.folder / "relaxation.json", report | {"not_converged": unconverged})
