"""The modes that use trained weights, and scoring the test sets at the end of training."""

import hashlib
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nnet.cli.resolve import ResolvedCommand
from nnet.cli.sweep_record import SweepRecord
from nnet.errors import UserError, whole_number
from nnet.experiments.config import Config
from nnet.files import make_folder, write_json
from nnet.inference.runner import InferenceRunner
from nnet.training.callbacks.loggers import text_log
from nnet.training.checkpointing.checkpoints import read_checkpoint, restore_weights
from nnet.training.checkpointing.run_folder import RunFolder, checkpoint_in
from nnet.training.compile.blocks import compiled, should_compile
from nnet.training.distributed.context import DistributedContext
from nnet.training.evaluation import EvaluationResult, evaluate, means_of_parts, name_datasets, scores_table
from nnet.training.protocol import Dataset
from nnet.training.resume import announce_changes

log = logging.getLogger(__name__)

RELAXATION_FLAGS = {"fmax": "fmax", "relaxation_steps": "steps", "max_move": "max_move", "trajectories": "trajectories"}


def checkpoint_to_use(plan: ResolvedCommand) -> Path:
    path = plan.whole_model or RunFolder(plan.folder).to_score(plan.flags.get("checkpoint"))
    if path is None and (runs := SweepRecord(plan.folder).runs):
        raise UserError(
            f"{plan.folder} holds a sweep. Choose one of its runs, as in --callback_tag {next(iter(runs))}."
        )
    if path is None:
        raise UserError(f"no checkpoint in {plan.folder}. Train first, or name one with -i or --callback_path.")
    return path


def _restore(plan: ResolvedCommand, config: Config, path: Path) -> dict[str, Any]:
    """Give the model a checkpoint's weights, and return how reports name them."""
    if plan.whole_model:
        log.info("Using the model of %s as it is.", path)
        return {"checkpoint": str(path.absolute()), "step": 0, "weights": "raw"}
    model, checkpoint = config.model, read_checkpoint(path)
    if len(set(DistributedContext.current().all_gather(checkpoint["step"]))) > 1:
        raise UserError(f"the run in {plan.folder} saved a checkpoint while it was being opened. Try again.")
    shapes = {name: getattr(value, "shape", None) for name, value in checkpoint["weights"].items()}
    # --no_strict may leave weights of the file unused, but none of the model's random.
    complete = all(shapes.get(name) == parameter.shape for name, parameter in model.named_parameters())
    restore_weights(model, checkpoint, path, strict=not (plan.flags.get("no_strict") and complete))
    log.info("Using %s", path)
    announce_changes(checkpoint["options"], plan.provenance(config).options)
    weights = "ema" if checkpoint["ema"] else "raw"
    return {"checkpoint": str(path.absolute()), "step": checkpoint["step"], "weights": weights}


@contextmanager
def _trained(plan: ResolvedCommand, config: Config, path: Path | None = None) -> Iterator[dict[str, Any]]:
    """Restore the weights. What is logged meanwhile joins the folder's log, unless the mode fails."""
    with text_log() as text:
        if path is None:
            path = checkpoint_to_use(plan)
            if "checkpoint" not in plan.flags and not plan.whole_model:
                RunFolder(plan.folder).warn_of_damaged(path)
        yield _restore(plan, config, path)
        if DistributedContext.current().is_main:
            text.write_to(plan.folder / "log.txt")


def _labelled_tests(config: Config) -> dict[str, Dataset]:
    with DistributedContext.current().main_first():
        tests = name_datasets(config.get("test_dataset"), "test")
        labelled = {name: dataset for name, dataset in tests.items() if getattr(dataset, "labelled", True)}
    if unlabelled := [name for name in tests if name not in labelled]:
        log.info("No labels to score in %s. --mode prediction writes the predictions.", ", ".join(unlabelled))
    return labelled


def _score(
    plan: ResolvedCommand, config: Config, datasets: Mapping[str, Dataset], about: Mapping[str, Any]
) -> dict[str, EvaluationResult]:
    model = config.model
    results = evaluate(model, datasets, plan.settings(config, whole_sets=True))
    if DistributedContext.current().is_main:
        weights = f"{about['weights'].replace('ema', 'EMA')} weights of step {about['step']}"
        weights = f"the weights of {plan.whole_model}" if plan.whole_model else weights
        log.info(scores_table(results, model.units, model.baseline, weights))
        make_folder(plan.folder, "Choose another with --callback_path.")
        report = {
            **about,
            "datasets": {name: scores.as_dict() for name, scores in results.items()},
            "means": {split: scores.as_dict() for split, scores in means_of_parts(results).items()},
            "sources": {name: scores.source for name, scores in results.items()},
            "units": dict(model.units),
        }
        write_json(plan.folder / "evaluation.json", report)
        log.info("Wrote %s", plan.folder / "evaluation.json")
    return results


def evaluation(plan: ResolvedCommand, config: Config) -> None:
    datasets = name_datasets(config.get("evaluation_dataset"), "val") | _labelled_tests(config)
    if not datasets:
        config.require("evaluation_dataset")
    with _trained(plan, config) as about:
        _score(plan, config, datasets, about)


def score_tests_of_finished_run(plan: ResolvedCommand, config: Config) -> None:
    """Score with the best checkpoint, once. A start that finds the run finished catches up on this."""
    folder, processes, state = RunFolder(plan.folder), DistributedContext.current(), None
    names = name_datasets(config.get("test_dataset"), "test")
    if names and processes.is_main and (last := folder.last()):
        checkpoint = read_checkpoint(last)
        lines = [line for line in folder.read_metrics() if line["step"] == checkpoint["step"]]
        if checkpoint["training"]["finished"] and not any(line["split"] in names for line in lines):
            seconds = round(checkpoint["training"]["seconds"], 3)
            state = {"step": checkpoint["step"], "epoch": checkpoint["epoch"], "split": "", "seconds": seconds}
    if (state := processes.all_gather(state)[0]) is None or not (tests := _labelled_tests(config)):
        return
    path = checkpoint_in(plan.folder)
    with _trained(plan, config, path) as about:
        results = _score(plan, config, tests, about)
    if processes.is_main:
        lines = [state | {"split": name, "checkpoint": path.name} | each.as_dict() for name, each in results.items()]
        folder.write_metrics([*folder.read_metrics(), *lines])


def inputs_of(plan: ResolvedCommand, config: Config) -> Mapping[str, Dataset]:
    """Return what `--input` names, read as the config reads its own data, or else the config's set for this mode."""
    names = ["relaxation_dataset"] * (plan.mode == "relaxation") + ["test_dataset"]
    if "input" not in plan.flags:
        if plan.mode == "prediction" and (own := config.model.default_inputs()):
            return own
        for name in names:
            if datasets := name_datasets(config.get(name), "input" if name == "relaxation_dataset" else "test"):
                return datasets
        raise UserError(f"--mode {plan.mode} has no input. Pass --input PATH, or give the config a {names[0]}.")
    every = (
        name_datasets(config.get(name), name) for name in ("test_dataset", "evaluation_dataset", "training_dataset")
    )
    readers = (dataset for datasets in every for dataset in datasets.values() if hasattr(dataset, "inputs_at"))
    if (reader := next(readers, None)) is None:
        return config.model.inputs_at(plan.flags["input"])
    return reader.inputs_at(plan.flags["input"], to_relax=plan.mode == "relaxation")


@contextmanager
def _working(
    plan: ResolvedCommand, config: Config, passes: int, *recipe: Any
) -> Iterator[tuple[InferenceRunner, dict[str, Any]]]:
    """`passes` is about how often each sample goes through the model."""
    model, settings, datasets = config.model, plan.settings(config), inputs_of(plan, config)
    with _trained(plan, config) as about:
        with Path(about["checkpoint"]).open("rb") as file:
            weights = hashlib.file_digest(file, "sha256").hexdigest()
        with DistributedContext.current().main_first():
            sized = [each for each in datasets.values() if hasattr(each, "__len__")]
            batches = (
                sum(len(each) // getattr(each, "batch_size", 1) for each in sized)
                // DistributedContext.current().world_size
            )
        worthwhile = should_compile(settings.compile, model, batches * passes)
        with compiled(model, worthwhile, strict=settings.compile == "on"):
            work = InferenceRunner(
                datasets, RunFolder(plan.folder).results, settings, json.dumps([weights, settings.precision, *recipe])
            )
            yield work, about


def prediction(plan: ResolvedCommand, config: Config) -> None:
    with _working(plan, config, 1) as (work, _):
        config.model.write_predictions(work)


def relaxation_protocol(plan: ResolvedCommand, config: Config) -> Any:
    from nnet.models.atoms.force_field import force_field  # these import ASE
    from nnet.simulation.relaxation.relax import RelaxationSettings

    force_field(config.model, "relaxing")
    return RelaxationSettings(
        **{name: plan.flags[flag] for flag, name in RELAXATION_FLAGS.items() if flag in plan.flags}
    )


def relaxation(plan: ResolvedCommand, config: Config) -> None:
    from nnet.models.atoms.force_field import force_field
    from nnet.simulation.relaxation.writer import write_relaxations

    protocol = relaxation_protocol(plan, config)
    with _working(plan, config, protocol.steps // 2, vars(protocol)) as (work, about):
        write_relaxations(force_field(config.model, "relaxing"), work, protocol, about)


def reported_model(config: Config) -> Any:
    from nnet.models.atoms.force_field import force_field

    return force_field(config.model, "--mode report")


def report(plan: ResolvedCommand, config: Config) -> None:
    from nnet.simulation.report.build import MD_STEPS, write_report
    from nnet.simulation.report.errors import curves

    steps = whole_number("--md_steps", plan.flags.get("md_steps", MD_STEPS), 0)
    if "input" in plan.flags:
        datasets = inputs_of(plan, config)
    elif not (datasets := name_datasets(config.get("evaluation_dataset"), "val") | _labelled_tests(config)):
        config.require("evaluation_dataset")
    with _trained(plan, config) as about:
        if DistributedContext.current().is_main:
            path = Path(about["checkpoint"])
            planned = (read_checkpoint(path)["training"] or {}).get("total_steps")
            training = curves(RunFolder(path.parent).read_metrics(), about["step"], planned)
            write_report(reported_model(config), datasets, training, about, RunFolder(plan.folder).results, steps)
