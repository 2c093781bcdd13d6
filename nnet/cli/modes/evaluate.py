"""`--mode evaluation`: score `--input` or the validation and test sets, and write `evaluation.json`."""

import logging
from collections.abc import Mapping

from nnet.cli.modes.inputs import sets_to_score
from nnet.cli.modes.restore import WeightsInfo, trained_weights
from nnet.cli.resolve import ResolvedCommand
from nnet.errors import UserError
from nnet.experiments.config import Config
from nnet.files import make_folder, write_json
from nnet.training.checkpointing.run_folder import RunFolder
from nnet.training.distributed.context import DistributedContext
from nnet.training.evaluation import EvaluationResult, evaluate, means_of_parts, scores_table, warn_if_baseline_wins
from nnet.training.protocol import Dataset

log = logging.getLogger(__name__)


def check(command: ResolvedCommand, config: Config) -> None:
    is_table = str(command.flags.get("input")).lower().endswith((".csv", ".tsv"))
    if "input" in command.flags and config.model._domain in (("scenes",) if is_table else ("proteins", "scenes")):
        raise UserError(f"--input reads {config.model._domain} without labels. To score others, name them with data=.")


def run(command: ResolvedCommand, config: Config) -> None:
    datasets = sets_to_score(command, config)
    with trained_weights(command, config) as weights:
        score_and_report(command, config, datasets, weights)


def score_and_report(
    command: ResolvedCommand, config: Config, datasets: Mapping[str, Dataset], weights: WeightsInfo
) -> dict[str, EvaluationResult]:
    model = config.model
    results = evaluate(model, datasets, command.settings(config, whole_sets=True), RunFolder(command.folder).results)
    if not DistributedContext.current().is_main:
        return results
    if command.model_override:
        subject = f"the weights of {command.model_override}"
    else:
        subject = f"{weights['weights'].replace('ema', 'EMA')} weights of step {weights['step']}"
    log.info(scores_table(results, model._display(), model.baseline, subject))
    warn_if_baseline_wins(model, results)
    make_folder(command.folder, "Choose another with --callback_path.")
    report = {
        **weights,
        "datasets": {name: scores.as_dict() for name, scores in results.items()},
        "means": {split: scores.as_dict() for split, scores in means_of_parts(results).items()},
        "sources": {name: scores.source for name, scores in results.items()},
        "units": dict(model.units),
    }
    write_json(command.folder / "evaluation.json", report)
    log.info("Wrote %s", command.folder / "evaluation.json")
    return results
