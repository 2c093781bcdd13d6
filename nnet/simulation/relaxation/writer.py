"""`--mode relaxation`: whole datasets to `relaxed.extxyz`, trajectories and a report."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from nnet import signals
from nnet.files import write_json
from nnet.inference.runner import InferenceResults, InferenceRunner
from nnet.models.atoms import relaxed_metrics, writer
from nnet.models.atoms.force_field import ForceField
from nnet.simulation.relaxation.relax import RelaxationSettings, relaxed
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.data.sources import describe, is_generated
from nnet.training.distributed.context import added
from nnet.training.evaluation import EvaluationResult, evaluating, means, means_of_parts, scores_table
from nnet.training.optim.amp import autocast
from nnet.training.protocol import device_of

log = logging.getLogger(__name__)

OUTPUTS = (*writer.outputs("relaxed"), "relaxation.json", "trajectories")


def write_relaxations(
    model: ForceField, work: InferenceRunner, protocol: RelaxationSettings, about: dict[str, Any]
) -> None:
    """`about` names the weights, for the report."""
    budget, trajectories = (
        MicroBatchBudget(work.settings.micro_batch_budget, model.cost_unit),
        work.staging("relaxation") / "trajectories",
    )
    tasks = writer.submitted_tasks(work.datasets, ("is2re", "is2rs"))

    def relax(samples: Iterator[tuple[int, Any]], batch_size: int) -> Iterator[tuple[int, Any]]:
        for each in relaxed(model, samples, protocol, batch_size, budget, signals.received):
            sample = each.structure.sample
            if protocol.trajectories:
                trajectories.mkdir(exist_ok=True)
                frames = (writer.to_atoms(sample, row) for row in each.trajectory)
                (trajectories / f"{each.number}.extxyz").write_text(writer.as_text(*frames))
            sums = {name: pair.tolist() for name, pair in each.sums().items()}
            yield each.number, writer.record_of(sample, each.row, tasks) | {"sums": sums, "number": each.number}

    with (
        evaluating(model),
        autocast(device_of(model), work.settings.precision),
        work.run("relaxation", relax, OUTPUTS) as finished,
    ):
        if finished:
            writer.write(finished, work.datasets, tasks, "relaxed")
            _report(finished, work, about | vars(protocol))


def _report(finished: InferenceResults, work: InferenceRunner, about: dict[str, Any]) -> None:
    results, unconverged = {}, []
    for name, dataset in work.datasets.items():
        totals: dict[str, Any] = {}
        for record in finished.records(name):
            totals = added([totals, {key: np.array(pair) for key, pair in record["sums"].items()}])
            if not record["sums"]["converged"][0]:
                unconverged.append(record["number"])
        results[name] = EvaluationResult(
            int(totals["converged"][1]), means(totals), describe(dataset), is_generated(dataset)
        )
    log.info(scores_table(results, relaxed_metrics.UNITS, "the initial positions", f"fmax {about['fmax']:g} eV/Å"))
    if unconverged and about["fmax"]:
        log.warning("%d structures did not converge. relaxation.json lists them.", len(unconverged))
    report = about | {"datasets": {name: scores.as_dict() for name, scores in results.items()}}
    report["means"] = {split: scores.as_dict() for split, scores in means_of_parts(results).items()}
    write_json(finished.folder / "relaxation.json", report | {"not_converged": unconverged})
