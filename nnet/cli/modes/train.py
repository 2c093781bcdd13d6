"""`--mode training`: train, then score the test sets with the best checkpoint."""

from dataclasses import replace
from typing import Any

from nnet.cli.modes.evaluate import score_and_report
from nnet.cli.modes.inputs import labelled_test_sets
from nnet.cli.modes.restore import trained_weights
from nnet.cli.resolve import ResolvedCommand
from nnet.experiments.config import Config
from nnet.training.checkpointing.checkpoints import read_checkpoint
from nnet.training.checkpointing.run_folder import RunFolder, checkpoint_in
from nnet.training.checks import check_arguments, warn_of_unused_batch_size
from nnet.training.data.attributes import attributes_of
from nnet.training.data.sources import open_source
from nnet.training.distributed.context import DistributedContext
from nnet.training.fit import fit


def check(command: ResolvedCommand, config: Config) -> None:
    config.require("training_dataset")
    config.warn_of_ignored_names()
    check_arguments(config.model, config.validation_sets, command.settings(config), config.get("callbacks", ()))


def run(command: ResolvedCommand, config: Config) -> None:
    if "ema_tau" in config.names:
        config.model.set_ema(config.get("ema_tau"))
    test_samples = _first_test_samples(config)
    if "batch_size" in config.unread:
        with DistributedContext.current().main_first():
            warn_of_unused_batch_size(config.require("training_dataset"), config.get("batch_size"))
    fit(
        config.model,
        config.require("training_dataset"),
        config.validation_sets,
        command.settings(config),
        config.get("callbacks", ()),
        command.provenance(config, with_split=True),
        config.optimizer_and_schedule(),
        test_samples,
    )
    _score_test_sets(command, config)


def _first_test_samples(config: Config) -> list[Any]:
    """Read one sample of each set, since a wrong path or kind of file should not wait for the end of training."""
    with DistributedContext.current().main_first():
        return [
            open_source(dataset, f"the dataset '{name}'", needs_size=False).read(0)
            for name, dataset in config.test_sets.items()
            if attributes_of(dataset).labelled
        ]


def _score_test_sets(command: ResolvedCommand, config: Config) -> None:
    """Score them once the run has finished. A start that finds the run finished catches up on this."""
    folder = RunFolder(command.folder)
    distributed = DistributedContext.current()
    position = distributed.all_gather(_end_of_unscored_run(folder, config) if distributed.is_main else None)[0]
    if position is None or not (datasets := labelled_test_sets(config)):
        return
    path = checkpoint_in(command.folder)
    if read_checkpoint(path)["training"].get("legacy", True):
        config = replace(config, names={**config.names, "batch_size": None})
    with trained_weights(command, config, path) as weights:
        results = score_and_report(command, config, datasets, weights)
    if distributed.is_main:
        lines = [position | {"split": name, "checkpoint": path.name} | each.as_dict() for name, each in results.items()]
        folder.write_metrics([*folder.read_metrics(), *lines])


def _end_of_unscored_run(folder: RunFolder, config: Config) -> dict[str, Any] | None:
    """Return how a line of `metrics.jsonl` begins at the last step, if the test sets are now due."""
    if not config.test_sets or not (last := folder.last()):
        return None
    checkpoint = read_checkpoint(last)
    logged = {line["split"] for line in folder.read_metrics() if line["step"] == checkpoint["step"]}
    if not checkpoint["training"]["finished"] or logged & config.test_sets_as_scored.keys():
        return None
    seconds = round(checkpoint["training"]["seconds"], 3)
    return {"step": checkpoint["step"], "epoch": checkpoint["epoch"], "split": "", "seconds": seconds}
