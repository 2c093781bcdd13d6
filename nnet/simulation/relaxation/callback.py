"""Relaxing a few structures at each validation: a low force error does not promise good minima."""

import logging
from typing import Any

from nnet.errors import whole_number
from nnet.models.atoms.force_field import require_force_field
from nnet.simulation.relaxation.relax import RelaxationSettings, relaxed
from nnet.training.callback import Callback
from nnet.training.data.micro_batches import MicroBatchBudget
from nnet.training.data.sources import describe, is_generated, open_source
from nnet.training.distributed.context import sum_by_key
from nnet.training.evaluation import BASELINE, EvaluationResult, evaluating, means
from nnet.training.protocol import Dataset
from nnet.training.trainer import Trainer

log = logging.getLogger(__name__)


class RelaxationCheck(Callback):
    """A callback that relaxes the same few structures after each validation, and logs the split "relaxation".

    A low force error does not promise good minima, so this measures them during training.

    Args:
        dataset: Initial structures. If they have relaxed positions and energies, the results are scored against those.
        structures: How many of them to relax.
        fmax: A structure has converged once the force on every free atom is below this, in eV/Å.
        steps: The most steps of L-BFGS for one structure.
        max_move: The furthest that an atom moves in one step, in Å; ASE's `maxstep`.
    """

    def __init__(
        self,
        dataset: Dataset,
        structures: int = 8,
        *,
        fmax: float = RelaxationSettings.fmax,
        steps: int = RelaxationSettings.steps,
        max_move: float = RelaxationSettings.max_move,
    ) -> None:
        self.dataset = dataset
        self.structures = whole_number("structures", structures, 1)
        self.settings = RelaxationSettings(fmax=fmax, steps=steps, max_move=max_move)

    def on_start(self, run: Trainer) -> None:
        model: Any = run.model
        self._model = require_force_field(model, "relaxing")
        self._due = False
        self._budget = MicroBatchBudget(run.settings.micro_batch_budget, model.cost_unit)
        with run.distributed.main_first():
            source = open_source(self.dataset, "the dataset to relax", needs_size=False)
        indices = source.subset(self.structures)[run.distributed.rank :: run.distributed.world_size].tolist()
        self._structures = [(index, model._numbered_structure(index, source.read(index))) for index in indices]
        model.predict([each.sample for _, each in self._structures])  # refuses bad input before any training

    def on_log(self, run: Trainer, record: dict[str, Any]) -> None:
        self._due |= record["split"] in run.scores

    def after_step(self, run: Trainer) -> None:
        if not self._due:
            return
        with evaluating(self._model):
            done = relaxed(self._model, iter(self._structures), self.settings, self.structures, self._budget)
            totals = run.distributed.all_reduce_dict(sum_by_key(each.sums() for each in done))
        metrics = means(totals)
        samples = int(totals["converged"][1])
        run.log(
            "relaxation",
            EvaluationResult(samples, metrics, describe(self.dataset), is_generated(self.dataset)).as_dict(),
        )
        shown = (f"{name} {value:.3g}" for name, value in metrics.items() if not name.startswith(BASELINE))
        note = " (generated data)" if is_generated(self.dataset) else ""
        log.info("%d relaxations%s: %s", samples, note, ", ".join(shown))
        self._due = False
