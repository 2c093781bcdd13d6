"""`nnet.Model`: the base of every task."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from nnet.architecture import HasArchitectureSpec
from nnet.batch_size import DEFAULT_BATCH_SIZE
from nnet.console import show_logs, silence_logs, table
from nnet.errors import UserError, whole_number
from nnet.training.callback import Callback
from nnet.training.checkpointing.checkpoints import checkpoint_of, read_checkpoint, restore_weights, write_checkpoint
from nnet.training.checkpointing.run_folder import checkpoint_in
from nnet.training.checks import warn_of_unused_batch_size
from nnet.training.collate import default_collate, map_tensors, to_device, to_numpy
from nnet.training.data.mixture import as_training_set, with_heads
from nnet.training.display import Display
from nnet.training.distributed.context import DistributedContext, join_processes
from nnet.training.evaluation import evaluate, evaluating, name_datasets
from nnet.training.fit import fit
from nnet.training.optim.arguments import AnyOptimizer, AnySchedule, check_kinds, is_torch_scheduler
from nnet.training.optim.ema import EMA
from nnet.training.optim.modes import OptimizerModes
from nnet.training.optim.optimizers import AdamW
from nnet.training.optim.schedules import Schedule
from nnet.training.protocol import SAMPLES, Collate, Dataset, FlatBatch, Rows, SumAndCount, device_of
from nnet.training.seeding import generators_restored
from nnet.training.settings import settings_of

log = logging.getLogger(__name__)


def rows_of(outputs: Any, count: int) -> list[dict[str, Any]]:
    """Cut a batch's output, a tensor or a dict of them, into a dict of NumPy values for each input."""
    arrays = map_tensors(to_numpy, outputs if isinstance(outputs, Mapping) else {"output": outputs})
    if count == 1:  # a `squeeze()` also takes the axis of a batch of one
        arrays = {name: values[None] if getattr(values, "ndim", 1) == 0 else values for name, values in arrays.items()}
    if uneven := [name for name, values in arrays.items() if len(values) != count]:
        raise UserError(f"forward's '{uneven[0]}' does not have one row per input. Override predictions(inputs).")
    return [{name: values[row] for name, values in arrays.items()} for row in range(count)]


class Model(HasArchitectureSpec, nn.Module):
    """A `torch.nn.Module` that nnet can train: a network with its losses, metrics and predictions.

    A subclass writes `losses`; every other hook has a default. Losses are sums over the batch. nnet divides them by
    counts over the global batch, so the gradient is the same however processes and micro-batches divide that batch.

    Args:
        optimizer: `nnet.AdamW`, `nnet.Muon`, `nnet.SOAP` or `nnet.SGD`; or a torch optimiser; or a function that takes
            the model and returns one. The default is `nnet.AdamW()`.
        schedule: One of nnet's, such as `nnet.WarmupCosine()`; or a torch scheduler; or a function of `optimizer`, or
            of `optimizer` and `total_steps`, that returns one. A torch scheduler steps after each update, and
            `ReduceLROnPlateau` after each validation. By default the rate is constant.
        clip_norm: The largest norm of the whole gradient. A larger gradient is scaled down to it.

    Attributes:
        main_metric: The validation metric that picks the best checkpoint, and drives `patience` and `nnet.Plateau`.
        higher_is_better: Whether the main metric should rise.
        lr_ratios: A multiple of the learning rate for each submodule that it names, such as `{"network": 0.1}`.
            It applies to nnet's optimisers.
        samples_interact: Set it for batch norm or a contrastive loss. A process then never divides its shard into
            micro-batches, and training depends on the number of processes.
        differentiates_twice: Set it if a loss is on a gradient taken through the `hot_blocks` (a double backward, as
            for forces), so that they can be compiled.
        cost_unit: What `cost` counts, such as "edges". With a unit of your own, the processes' loads are balanced.
        units: The unit of each metric, for tables and plots.
        baseline: What the metrics named `baseline_*` are of, in words.
        progress: The share of training that is done, from 0 to 1. The loop sets it before each step.

    Example:
        ```python
        class Line(nnet.Model):
            def __init__(self, **training):
                super().__init__(**training)
                self.layer = torch.nn.Linear(3, 1)

            def losses(self, batch):
                x, y = batch
                return {"error": (self.layer(x)[:, 0] - y).square().sum()}


        points = [(x, x.sum()) for x in torch.randn(64, 3)]
        Line(optimizer=nnet.AdamW(lr=0.1)).fit(points, epochs=5)
        ```
    """

    _domain: str | None = None  # "atoms", "proteins" or "scenes": it selects the writer of `--mode prediction`
    _optimizer_modes: OptimizerModes | None = None  # while such an optimiser trains the model
    _scores_with_losses = True  # whether validation calls a `losses` that a subclass has overridden
    _takes_means = False  # whether `losses` makes its sums from a user's means
    _root_mean_squares: Mapping[str, str] = {}  # from a metric that is a mean square to the name of its root

    main_metric = "loss"
    higher_is_better = False
    lr_ratios: Mapping[str, float] = {}
    samples_interact = False
    differentiates_twice = False
    cost_unit = SAMPLES
    units: Mapping[str, str] = {}
    baseline = "trivial prediction"
    progress = 0.0

    def __init__(
        self,
        *,
        optimizer: AnyOptimizer | None = None,
        schedule: AnySchedule | None = None,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__()
        if optimizer is None:
            optimizer = schedule.optimizer if is_torch_scheduler(schedule) else AdamW()  # type: ignore[union-attr]
        if schedule is None:
            schedule = Schedule()
        check_kinds(optimizer, schedule)
        if clip_norm is not None and clip_norm < 0:
            raise UserError(f"clip_norm is {clip_norm}. Give a positive norm, or None.")
        self.optimizer: AnyOptimizer = optimizer
        self.schedule: AnySchedule = schedule
        self.clip_norm = clip_norm
        self.ema: EMA | None = None

    # Hooks, for a subclass.

    def losses(self, batch: Any) -> Mapping[str, Tensor]:
        """Return each weighted term of the loss by name, as a sum over the batch, not a mean.

        Args:
            batch: What `collate` returned, on the model's device.
        """
        raise UserError(
            f"{type(self).__name__} has no method losses(self, batch). Write one that returns a dict of sums."
        )

    def counts(self, batch: Any) -> Mapping[str, float]:
        """Return what to divide each term of the loss by, such as the number of atoms. The default is the samples.

        Args:
            batch: What `collate` returned, on the CPU. The counts must follow from it without running the model.
        """
        return {}

    def metrics(self, batch: Any) -> Mapping[str, SumAndCount | Rows]:
        """Return a pair (sum over the batch, count) for each validation metric, or a list for `metrics_of_rows`.

        A metric named `baseline_x` is shown beside `x`. The losses are reported too, unless some
        names start with `loss_`. A subclass that overrides `losses` always gets its own reported.

        Args:
            batch: What `collate` returned, on the model's device.
        """
        return {}

    def metrics_of_rows(self, rows: Mapping[str, Rows]) -> Mapping[str, float]:
        """Return the metrics that need a whole dataset at once, such as F1max.

        Args:
            rows: The lists that `metrics` returned, joined over batches and processes in any order. Tensors have become
                NumPy arrays.
        """
        raise UserError(
            f"{type(self).__name__}.metrics: '{next(iter(rows))}' is a list. "
            "Make it a pair, (sum over the batch, count), or write metrics_of_rows(self, rows)."
        )

    def prepare(self, dataset: Dataset) -> None:
        """Put statistics of the training set into buffers.

        It runs on every process when a run begins, but not on a resume.

        Args:
            dataset: The training set.
        """

    def check(self, dataset: Dataset) -> None:
        """Raise `nnet.UserError` if an evaluation set cannot be scored. It runs before any training.

        Args:
            dataset: A validation or test set.
        """

    def before_step(self) -> bool:
        """Change the model with `progress`, alike on every process, as a voxel grid does when it grows.

        Returns:
            Whether parameters were replaced. Those of a new shape start without optimiser state or moving average.
        """
        return False

    def take_shapes(self, weights: Mapping[str, Any]) -> None:
        """Resize parameters that grow during training to fit a checkpoint, just before its weights are loaded.

        Args:
            weights: The checkpoint's state dict.
        """

    def preprocess(self, sample: Any) -> Any:
        """Do the slow work on one sample, such as building its graph. It runs in a loader worker.

        Raising `nnet.UserError` here skips the training step.

        Args:
            sample: One item of the dataset.
        """
        return sample

    def cost(self, sample: Any) -> int:
        """Return a number that a sample's time and memory grow with, in `cost_unit`.

        The costs in one micro-batch add up to at most `micro_batch_budget`.

        Args:
            sample: What `preprocess` returned.
        """
        return 1

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> Any:
        """Make one micro-batch.

        Args:
            samples: What `preprocess` returned for each sample.
            collate_fn: The dataset's own function, if it has one. The default is torch-geometric's for its `Data`, and
                otherwise torch's.
        """
        return (collate_fn or default_collate)(samples)

    def pictures(self, dataset: Dataset) -> Mapping[str, np.ndarray]:
        """Return pictures by name, as [height, width, 3] of uint8. They are saved after each validation.

        Args:
            dataset: A validation set.
        """
        return {}

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        """Return a dict of NumPy values for each input. `predict` and `--mode prediction` call this.

        By default it calls `forward(batch)`, which must return a row per input, or a dict of such tensors.

        Args:
            inputs: One batch of samples, not yet preprocessed.
        """
        batch = to_device(self.collate(list(map(self.preprocess, inputs)), None), device_of(self))
        return rows_of(self(batch), len(inputs))

    def hot_blocks(self) -> Sequence[nn.Module]:
        """Return the submodules for `torch.compile` and activation checkpointing.

        With none, `losses` is compiled as a whole.
        """
        return []

    @property
    def _losses_function(self) -> Any:
        losses = getattr(self.losses, "eager", self.losses)  # compilation wraps it
        return getattr(losses, "__func__", losses)

    def _has_own_loss(self) -> bool:
        """Return whether the loss is a user's code, which is tried before the first step."""
        return not getattr(self._losses_function, "__module__", "").startswith("nnet.")

    def _loss_faults(self, batch: Any) -> list[str]:
        """Try a user's functions on a batch, and say what is wrong with them. This runs on a copy of the model."""
        return []

    def _metrics_lack_own_losses(self) -> bool:
        """Return whether `losses` overrides that of a base class, whose `metrics` may still report the former."""
        reporting = [each for each in type(self).__mro__ if issubclass(each, Model) and "metrics" in vars(each)]
        return any(each.losses not in (self._losses_function, Model.losses) for each in reporting)

    def _display(self) -> Display:
        return Display(self.units)

    def _follow_training_set(self, dataset: object) -> None:
        """Take what the command's options say through the config's training set, after the weights are restored."""

    def _likely_faults(self) -> str:
        """Say why the baseline may beat this model. With no words, there is no warning of that."""
        return ""

    def _saving_samples(self, results: Path, name: str) -> AbstractContextManager[None]:
        """Surround the scoring of the dataset `name` on every process, to save files of its samples in `results`."""
        return nullcontext()

    def _is_traceable(self) -> bool:
        """Whether compiling takes the whole training step in one trace, by way of `_flatten`, and not the blocks."""
        return False

    def _flatten(self, batch: Any) -> FlatBatch:
        raise NotImplementedError

    def _start_from(self, trained: "Model", weights: Mapping[str, Tensor], source: str, refit: bool) -> None:
        """Take from `weights`, which are those of `trained`, what fine-tuning keeps."""
        self.load_state_dict({name: x for name, x in weights.items() if name.startswith("network.")}, strict=False)

    # What every model can do.

    def fit(
        self,
        training_dataset: Dataset,
        evaluation_dataset: Any = None,
        *,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> dict[str, dict[str, Any]]:
        """Train the model, as `--mode training` does.

        Args:
            training_dataset: Anything with `__len__` and `__getitem__`, such as a list, or an `IterableDataset`, or a
                `DataLoader`. A dataset may carry the attributes
                `batch_size`, `shuffle`, `num_workers`, `collate_fn` and `persistent_workers`.
            evaluation_dataset: One validation set, or a list or dict of them. The first picks the best checkpoint.
            callbacks: Instances of `nnet.Callback`.
            **settings: Named like the flags and the config's names: `epochs`, `seed`, `max_steps`, `steps_per_epoch`,
                `accumulated_steps`, `precision`, `micro_batch_budget`, `activation_checkpointing`, `compile`,
                `eval_steps`, `eval_period_step`, `eval_period_epoch`, `patience`, `saving_period_step`,
                `saving_period_epoch`, `saving_period_minutes`, `step_log_period`, `num_workers`, `worker_init_fn`,
                `detect_anomaly`, `callback_path`, `load_last`, `checkpoint`, `no_strict` and `wandb`.
                `callback_path` is the run folder; without it, nothing is written. `batch_size` serves the datasets
                that carry none. `epochs` may also be a function of the steps in an epoch, or a `timedelta` to fill.

        Returns:
            The last metrics of each validation set, by the set's name.
        """
        show_logs()
        training_dataset = as_training_set(training_dataset)
        validation = with_heads(name_datasets(evaluation_dataset, "val"), training_dataset)
        with generators_restored():
            warn_of_unused_batch_size(training_dataset, settings.get("batch_size"))
            results = fit(self, training_dataset, validation, settings_of(settings), callbacks)
        return {name: scores.as_dict() for name, scores in results.items()}

    def evaluate(self, dataset: Dataset, **settings: Any) -> dict[str, Any]:
        """Score one dataset, with the moving average of the weights if there is one.

        Args:
            dataset: A dataset with labels.
            **settings: As for `fit`, such as `batch_size`, `precision`, `compile` and `eval_steps`.

        Returns:
            The metrics by name, and the number of `samples`.
        """
        show_logs()
        with generators_restored():
            return evaluate(self, {"val": dataset}, settings_of(settings))["val"].as_dict()

    def predict(self, inputs: Iterable[Any], batch_size: int = DEFAULT_BATCH_SIZE) -> list[dict[str, Any]]:
        """Predict, with the moving average of the weights if there is one.

        Args:
            inputs: `ase.Atoms` for a model of atoms. Paths of structure files for a model of proteins. Views or
                camera-to-world matrices for a scene. Samples of a dataset always serve.
            batch_size: The number of inputs that go through the model at once.

        Returns:
            One dict of NumPy values per input, in eV and Å. Each task in `nnet.models` names its keys.
        """
        inputs = list(inputs)
        size = whole_number("batch_size", batch_size, 1)
        with evaluating(self):
            return [
                row for start in range(0, len(inputs), size) for row in self.predictions(inputs[start : start + size])
            ]

    def save(self, path: str | Path) -> None:
        """Write a checkpoint of the architecture, the weights and their moving average, with no training state.

        Args:
            path: The file to write.
        """
        if DistributedContext.current().is_main:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            write_checkpoint(Path(path), checkpoint_of(self))

    def load(self, path: str | Path, strict: bool = True) -> Self:
        """Take the weights and their moving average from a checkpoint, and return this model.

        Args:
            path: A checkpoint, or a run folder for its best one.
            strict: Refuse a checkpoint of another architecture. If False, load the weights that fit and list the rest.
        """
        path = checkpoint_in(path)
        restore_weights(self, read_checkpoint(path), path, strict)
        return self

    def set_ema(self, tau: float | None) -> Self:
        """Keep an exponential moving average (EMA) of the weights, for evaluating and predicting. Return this model.

        Args:
            tau: The decay, such as 0.999. None or 0 turns the average off.
        """
        earlier = self.ema
        self.ema = EMA(tau) if tau else None
        if self.ema is not None and earlier is not None:
            self.ema.updates = earlier.updates
            self.ema.weights = earlier.weights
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
        """Move to this process's GPU and, under torchrun or srun, join the other processes. Return this model.

        Args:
            cpu: Stay on the CPU even if there is a GPU.
            backend: torch.distributed's backend. The default is "nccl" on GPUs and "gloo" on a CPU.
        """
        device = join_processes(cpu, backend)
        if not DistributedContext.current().is_main:
            silence_logs()
        return self.to(device)
