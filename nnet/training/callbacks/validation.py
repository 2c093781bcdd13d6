"""The callback that validates."""

import math
from collections.abc import Mapping
from functools import partial

from nnet.errors import UserError
from nnet.training.callback import Callback
from nnet.training.callbacks.checkpoint import CheckpointCallback, stop_if_signalled
from nnet.training.data.loaders import EvaluationLoader
from nnet.training.evaluation import evaluating, score
from nnet.training.trainer import Trainer


class ValidationCallback(Callback):
    """Scores every evaluation set. The first one decides what is best, a plateau schedule, and early stopping."""

    def __init__(self, loaders: Mapping[str, EvaluationLoader], saving: CheckpointCallback | None = None) -> None:
        self.loaders = loaders
        self.saving = saving

    def after_step(self, run: Trainer) -> None:
        settings = run.settings
        run.validating |= run.position.is_due(settings.eval_period_step, settings.eval_period_epoch)
        # Whoever left the length to nnet gets a first score, and a best checkpoint, without waiting for a period.
        if not isinstance(settings.epochs, int) and settings.eval_period_step:
            run.validating |= run.step == run.position.steps_per_epoch
        if run.validating and self.loaders:
            if self.saving:
                self.saving.before_validation(run)
            self._validate(run)
        run.validating = False

    def _validate(self, run: Trainer) -> None:
        run.distributed.synchronize_(run.model.buffers())
        check = partial(stop_if_signalled, run)
        run.scores = {
            name: score(run.model, name, loader, run.settings.precision, check) for name, loader in self.loaders.items()
        }
        for name, scores in run.scores.items():
            run.log(name, scores.as_dict())
            if run.is_main:
                with evaluating(run.model):
                    pictures = run.model.pictures(self.loaders[name].scored)
                group = f"{name}_generated" if scores.generated else name
                for title, picture in pictures.items():
                    run.show(f"{group}/{title}", picture)
        metrics = next(iter(run.scores.values())).metrics
        main = run.model.main_metric
        if main not in metrics:
            raise UserError(
                f"the validation set gave no '{main}'. Set the model's main_metric to one of {list(metrics)}."
            )
        value = metrics[main]
        sign = -1 if run.model.higher_is_better else 1
        run.optimization.rates.observe(value, run.model.higher_is_better)
        best = run.best or {"value": sign * math.inf}
        improves = math.isfinite(value) and sign * value < sign * best["value"]
        run.validations_since_best = 0 if improves else run.validations_since_best + 1
        # An accuracy on a small set often repeats, and the loss then decides. In the first release, the earlier won.
        loss = None if run.legacy else metrics.get("loss")
        wins_tie = value == best["value"] and loss is not None and loss < best.get("loss", -math.inf)
        if improves or wins_tie:
            run.best = {"step": run.step, "metric": main, "value": value, "higher_is_better": sign < 0}
            run.best |= {} if loss is None else {"loss": loss}
