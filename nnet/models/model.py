"""`nnet.Model`: the base of every task."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.console import show_logs, silence_logs, table
from nnet.errors import UserError, whole_number
from nnet.inference.runner import InferenceRunner, in_batches
from nnet.training import evaluation
from nnet.training import fit as fitting
from nnet.training.callback import Callback
from nnet.training.checkpointing import checkpoints
from nnet.training.checkpointing.run_folder import checkpoint_in
from nnet.training.collate import default_collate, map_tensors, to_device
from nnet.training.data.sources import DEFAULT_BATCH_SIZE
from nnet.training.distributed.context import DistributedContext, join_processes
from nnet.training.optim.ema import EMA
from nnet.training.optim.optimizers import AdamW, Optimizer
from nnet.training.optim.schedules import Schedule
from nnet.training.protocol import SAMPLES, Collate, Dataset, Rows, SumAndCount, device_of
from nnet.training.seeding import generators_restored
from nnet.training.settings import Settings

log = logging.getLogger(__name__)


class Model(HasArchitectureSpec, nn.Module):
    """A network with its losses. A subclass writes `losses`; every other hook has a default."""

    main_metric = "loss"  # its best validation value marks the best checkpoint
    higher_is_better = False  # of the main metric
    lr_ratios: Mapping[str, float] = {}  # by a module's name: its learning rate over the optimiser's
    samples_interact = False  # set it for batch norm or contrastive losses: a batch is then never divided
    differentiates_twice = False  # set it if a loss is on a gradient through the `hot_blocks`, so that they compile
    cost_unit = SAMPLES  # what `cost` counts. With another unit, batches are balanced among processes
    units: Mapping[str, str] = {}  # of each metric, for tables and plots
    baseline = "trivial prediction"  # what the metrics named "baseline_*" are of
    progress = 0.0  # the share of training that is done, from 0 to 1; the loop sets it before each step

    def __init__(
        self, *, optimizer: Optimizer | None = None, schedule: Schedule | None = None, clip_norm: float | None = None
    ) -> None:
        super().__init__()
        if not isinstance(optimizer, Optimizer | None) or not isinstance(schedule, Schedule | None):
            raise UserError("give nnet's optimizer and schedule, such as nnet.AdamW(lr=1e-3) and nnet.WarmupCosine().")
        if clip_norm is not None and clip_norm < 0:
            raise UserError(f"clip_norm is {clip_norm}. Give a positive norm, or None.")
        self.optimizer = optimizer or AdamW()
        self.schedule = schedule or Schedule()
        self.clip_norm = clip_norm
        self.ema: EMA | None = None

    # Hooks, for a subclass.

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        """Return each weighted term of the loss as a sum over the batch, not a mean."""
        raise UserError(
            f"{type(self).__name__} has no method losses(self, batch). Write one that returns a dict of sums."
        )

    def counts(self, batch: Any) -> Mapping[str, float]:
        """Return what to divide each loss by, from the labels alone. The default is the number of samples."""
        return {}

    def metrics(self, batch: Any) -> Mapping[str, SumAndCount | Rows]:
        """Return a (sum, count) per metric, or a list for `metrics_of_rows`.

        The losses are added, unless some names start with "loss_".
        """
        return {}

    def metrics_of_rows(self, rows: Mapping[str, Rows]) -> Mapping[str, float]:
        """Return what needs a whole set, from the lists of `metrics`: joined in any order, with tensors as arrays."""
        raise UserError(
            f"{type(self).__name__}.metrics: '{next(iter(rows))}' is a list. "
            "Make it a pair, (sum over the batch, count), or write metrics_of_rows(self, rows)."
        )

    def prepare(self, dataset: Dataset) -> None:
        """Take statistics from the training set, into buffers. Called when a run begins, but not on a resume."""

    def check(self, dataset: Dataset) -> None:
        """Raise `nnet.UserError` if an evaluation set cannot be scored. Called before any time is spent."""

    def before_step(self) -> bool:
        """Change with `progress`, alike on every process. Return whether parameters were replaced."""
        return False

    def take_shapes(self, weights: Mapping[str, Any]) -> None:
        """Give parameters that grow, or that the data size, the shapes of these saved ones, which are loaded next."""

    def preprocess(self, sample: Any) -> Any:
        """Do the slow work on one sample, in a loader worker. A `nnet.UserError` from here skips a training step."""
        return sample

    def cost(self, sample: Any) -> int:
        """Return a number that a preprocessed sample's time and memory grow with, in `cost_unit`."""
        return 1

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> Any:
        """Make a batch of preprocessed samples. `collate_fn` is the dataset's own, if it has one."""
        return (collate_fn or default_collate)(samples)

    def pictures(self, dataset: Dataset) -> Mapping[str, np.ndarray]:
        """Return pictures of a validation set, by name, as [height, width, 3] of bytes."""
        return {}

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        """Predict for one batch of inputs. By default `forward(batch)` returns a row per input, or a dict of such."""
        outputs = self(to_device(self.collate(list(map(self.preprocess, inputs)), None), device_of(self)))
        outputs = outputs if isinstance(outputs, Mapping) else {"output": outputs}
        arrays = map_tensors(lambda tensor: tensor.numpy(force=True), outputs)
        if uneven := [name for name, values in arrays.items() if len(values) != len(inputs)]:
            raise UserError(f"forward's '{uneven[0]}' does not have one row per input. Override predictions(inputs).")
        return [{name: values[row] for name, values in arrays.items()} for row in range(len(inputs))]

    def hot_blocks(self) -> Sequence[nn.Module]:
        """Return the modules to compile. With none, `losses` is compiled as a whole."""
        return []

    # What the modes ask of a kind of model.

    def start_from(self, trained: "Model", weights: Mapping[str, Tensor], source: str, refit: bool) -> None:
        """Take from `weights`, which are those of `trained`, what fine-tuning keeps."""
        self.load_state_dict({name: x for name, x in weights.items() if name.startswith("network.")}, strict=False)

    def default_inputs(self) -> Mapping[str, Dataset]:
        """Return what to predict without `--input`, if that is not the config's test set."""
        return {}

    def inputs_at(self, path: str | Path) -> Mapping[str, Dataset]:
        raise UserError(f"{type(self).__name__} cannot open --input {path}. Give the config a test_dataset instead.")

    def write_predictions(self, work: InferenceRunner) -> None:
        def predict(samples: Iterator[tuple[int, Any]], batch_size: int) -> Iterator[tuple[int, Any]]:
            for indices, inputs in in_batches(samples, batch_size):
                for index, row in zip(indices, self.predictions(inputs), strict=True):
                    yield index, {name: np.asarray(value).tolist() for name, value in row.items()}

        with evaluation.evaluating(self), work.run("prediction", predict, ["predictions.jsonl"]) as finished:
            if finished:
                with (finished.folder / "predictions.jsonl").open("w") as file:
                    file.writelines(json.dumps(row) + "\n" for name in work.datasets for row in finished.records(name))

    def write_statistics(self, datasets: Mapping[str, Dataset], folder: Path) -> None:
        raise UserError(f"--mode compute_stats describes atomic structures, and {type(self).__name__} reads none.")

    # What every model can do.

    def fit(
        self,
        training_dataset: Dataset,
        evaluation_dataset: Any = None,
        *,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> dict[str, dict[str, Any]]:
        """Train, and return the last metrics of each evaluation set by name.

        `settings` are named like the flags: `epochs`, `callback_path`, `load_last`, `seed`, `compile`, ...
        Without `callback_path`, nothing is written.
        """
        show_logs()
        validation = evaluation.name_datasets(evaluation_dataset, "val")
        with generators_restored():
            results = fitting.fit(self, training_dataset, validation, Settings(**settings), callbacks)
        return {name: scores.as_dict() for name, scores in results.items()}

    def evaluate(self, dataset: Dataset, **settings: Any) -> dict[str, Any]:
        """Return the metrics of one dataset, with the averaged weights if there are any."""
        show_logs()
        with generators_restored():
            return evaluation.evaluate(self, {"val": dataset}, Settings(**settings))["val"].as_dict()

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Return one dict of NumPy values per input, with the averaged weights if there are any."""
        inputs, size = list(inputs), whole_number("batch_size", batch_size, 1)
        with evaluation.evaluating(self):
            return [
                row for start in range(0, len(inputs), size) for row in self.predictions(inputs[start : start + size])
            ]

    def save(self, path: str | Path) -> None:
        """Write the architecture, the weights and their average, for `nnet.load` or `load`."""
        if DistributedContext.current().is_main:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            checkpoints.write_checkpoint(Path(path), checkpoints.checkpoint_of(self))

    def load(self, path: str | Path, strict: bool = True) -> Self:
        """Take the weights and their average from a checkpoint, or from a run folder's best one."""
        path = checkpoint_in(path)
        checkpoints.restore_weights(self, checkpoints.read_checkpoint(path), path, strict)
        return self

    def set_ema(self, tau: float | None) -> Self:
        """Keep a moving average of the weights with decay `tau`, and evaluate with it. None or 0 turns it off."""
        earlier, self.ema = self.ema, EMA(tau) if tau else None
        if self.ema is not None and earlier is not None:
            self.ema.updates, self.ema.weights = earlier.updates, earlier.weights
        return self

    def summary(self) -> str:
        """Print and return a table of the parameters in each part."""
        sizes: dict[str, int] = {}
        for name, parameter in self.named_parameters():
            part = ".".join(name.split(".")[:-1][:2]) or name
            sizes[part] = sizes.get(part, 0) + parameter.numel()
        rows = [[part, f"{size:,}"] for part, size in (sizes | {"total": sum(sizes.values())}).items()]
        text = table([[type(self).__name__, "parameters"], *rows])
        show_logs()
        log.info(text)
        return text

    def distribute_strategy(self, *, cpu: bool = False, backend: str | None = None) -> Self:
        """Move to this process's GPU. Under torchrun or srun, join the others, so that `fit` shares the work."""
        device = join_processes(cpu, backend)
        if not DistributedContext.current().is_main:
            silence_logs()
        return self.to(device)
