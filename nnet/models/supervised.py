"""`Supervised`: any module, an ordinary loss, and samples that are pairs of input and target."""

import copy
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from nnet.architecture import ArchitectureSpec
from nnet.errors import UserError, first_line
from nnet.models.mean_counts import count_of_mean
from nnet.models.model import Model, rows_of
from nnet.training.broadcasts import BroadcastWatch
from nnet.training.checks import batch_norms
from nnet.training.collate import default_collate, map_tensors, to_device
from nnet.training.protocol import SAMPLES, Collate, SumAndCount, device_of

log = logging.getLogger(__name__)

MeanFunction = Callable[[Any, Any], Any]

LOSS = "loss"


@dataclass(frozen=True)
class Pairs:
    """A batch. It unpacks as `input, target`, and knows what the loss and each metric average over."""

    input: Any
    target: Any
    counts: dict[str, Tensor]

    def __iter__(self) -> Iterator[Any]:
        return iter((self.input, self.target))

    def __getitem__(self, index: int) -> Any:
        return (self.input, self.target)[index]


class Supervised(Model):
    """Trains any module with an ordinary loss, on samples that are pairs of input and target.

    nnet weighs the means of micro-batches and processes so that they give the mean of the whole batch. That includes
    the class weights and `ignore_index` of torch's cross-entropy and NLL. A module with batch norm is never
    micro-batched, and its training depends on the number of processes.

    Calling the model calls the module. `predict` takes inputs or pairs, and returns `output`, or the keys of the dict
    that the module returns.

    Args:
        module: A `torch.nn.Module` that takes a batch of inputs.
        loss: A function or module of `(output, target)` that returns the batch's mean, as torch's losses do.
        metrics: Functions of `(output, target)` by name, each returning the batch's mean. Validation reports them.
        **training: `optimizer`, `schedule` and `clip_norm`, as for `nnet.Model`.

    Attributes:
        module: The module, as given.

    Example:
        ```python
        model = nnet.models.Supervised(torch.nn.Linear(3, 1), torch.nn.MSELoss(), optimizer=nnet.AdamW(lr=0.1))
        model.fit([(x, x.sum(0, keepdim=True)) for x in torch.randn(64, 3)], epochs=5, batch_size=16)
        ```
    """

    _takes_means = True

    def __init__(
        self, module: nn.Module, loss: MeanFunction, metrics: Mapping[str, MeanFunction] = {}, **training: Any
    ) -> None:
        super().__init__(**training)
        if not isinstance(module, nn.Module):
            raise UserError(f"Supervised takes a torch.nn.Module, and got a {type(module).__name__}.")
        if not isinstance(metrics, Mapping):
            raise UserError("metrics must be a dict of functions by name, such as {'mae': torch.nn.L1Loss()}.")
        for name in metrics:
            if name in (LOSS, SAMPLES, "step", "epoch", "split", "seconds") or name.startswith("loss_"):
                raise UserError(f"a metric may not be named '{name}', which nnet logs itself. Rename it.")
        for name, function in {LOSS: loss, **metrics}.items():
            if not callable(function) or isinstance(function, type):
                raise UserError(f"'{name}' must be a function of (output, target), such as torch.nn.MSELoss().")
        self.module = module
        self.loss = loss
        self.metric_functions = dict(metrics)
        self.metric_modules = nn.ModuleList(each for each in metrics.values() if isinstance(each, nn.Module))
        self.samples_interact = bool(batch_norms(module))
        # Loader workers count on the CPU, and may not touch class weights that have moved to a GPU.
        self._on_host = {name: copy.deepcopy(each) for name, each in self._functions.items() if _has_buffers(each)}
        self._warned_of_single = False

    @property
    def _functions(self) -> dict[str, MeanFunction]:
        return {LOSS: self.loss, **self.metric_functions}

    def forward(self, *inputs: Any, **named: Any) -> Any:
        return self.module(*inputs, **named)

    def collate(self, samples: list[Any], collate_fn: Collate | None) -> Pairs:
        if collate_fn is not None:
            batch = collate_fn(samples)
            _check_pair(batch, "the dataset's collate_fn returned")
        else:
            for sample in samples:
                _check_pair(sample, "a sample is")
            batch = [default_collate(list(column)) for column in zip(*samples, strict=True)]
        return self._as_pairs(self._in_modules_precision(list(batch)), len(samples))

    def _as_pairs(self, batch: Any, samples: int = 1) -> Pairs:
        """A subclass's `collate`, or a loop of the user's, may give a plain pair."""
        if isinstance(batch, Pairs):
            return batch
        inputs, target = batch
        functions = self._functions if device_of(self).type == "cpu" else self._functions | self._on_host
        counts = {name: count_of_mean(function, target, samples) for name, function in functions.items()}
        return Pairs(inputs, target, {name: torch.tensor(float(count)) for name, count in counts.items()})

    def _in_modules_precision(self, value: Any) -> Any:
        """NumPy's numbers and Python's arrive as float64."""
        if any(parameter.dtype == torch.float64 for parameter in self.module.parameters()):
            return value
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype == torch.float64 else tensor, value)

    def counts(self, batch: Pairs) -> dict[str, float]:
        return {LOSS: float(self._as_pairs(batch).counts[LOSS])}

    def losses(self, batch: Pairs) -> dict[str, Tensor]:
        batch = self._as_pairs(batch)
        return {LOSS: self._sum(LOSS, self._output(batch.input), batch)}

    def metrics(self, batch: Pairs) -> dict[str, SumAndCount]:
        batch = self._as_pairs(batch)
        output = self(batch.input)
        sums = {name: (self._sum(name, output, batch), batch.counts[name]) for name in self._functions}
        return {f"loss_{name}" if name == LOSS else name: ratio for name, ratio in sums.items()}

    def _sum(self, name: str, output: Any, batch: Pairs) -> Tensor:
        mean = self._functions[name](output, batch.target)
        count = batch.counts[name]
        if name != LOSS and isinstance(mean, Number):
            mean = torch.tensor(float(mean), dtype=torch.float64)  # type: ignore[arg-type]
        if not isinstance(mean, Tensor) or mean.numel() != 1:
            found = f"shape {list(mean.shape)}" if isinstance(mean, Tensor) else f"a {type(mean).__name__}"
            raise UserError(f"'{name}' returned {found}. Return the mean over the batch, as a tensor of one number.")
        return torch.where(count > 0, mean.reshape(()), 0) * count  # the mean of no targets is NaN

    def _output(self, inputs: Any) -> Any:
        """The last batch of an epoch, or a process's shard, may have a single sample, which batch norm refuses."""
        try:
            return self(inputs)
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
        if not self._warned_of_single:
            self._warned_of_single = True
            log.warning(
                "a batch has a single sample on this process, so batch norm uses its running statistics for it."
            )
        norms = [norm for norm in batch_norms(self.module) if norm.training]
        try:
            for norm in norms:
                norm.eval()
            return self(inputs)
        finally:
            for norm in norms:
                norm.train()

    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]:
        batch = self._in_modules_precision(default_collate([_input_of(self.preprocess(each)) for each in inputs]))
        return rows_of(self(to_device(batch, device_of(self))), len(inputs))

    def architecture_spec(self) -> ArchitectureSpec:
        spec = super().architecture_spec()
        if type(self) is Supervised:  # the module is what only a config can build
            spec["name"] = f"Supervised({type(self.module).__name__})"
        return spec

    def _has_own_loss(self) -> bool:
        return True

    def _loss_faults(self, batch: Pairs) -> list[str]:
        batch = self._as_pairs(batch)
        output = self(batch.input)
        for name, function in self._functions.items():
            subject = "the loss" if name == LOSS else f"the metric '{name}'"
            watch = BroadcastWatch() if name == LOSS else BroadcastWatch(lambda each: not _is_view(each, batch.target))
            try:
                with watch:
                    once = function(output, batch.target)
            except (ValueError, RuntimeError) as error:
                if not (isinstance(output, Tensor) and isinstance(batch.target, Tensor) and "size" in str(error)):
                    raise
                shapes = f"an output of shape {list(output.shape)} and a target of shape {list(batch.target.shape)}"
                return [f"{subject} cannot take {shapes}: {first_line(error)}. Reshape one of them."]
            if watch.found:
                return [f"in {subject}, {watch.found}. Give both one shape, as with output.squeeze(-1) or Flatten(0)."]
            if isinstance(output, Tensor) and isinstance(batch.target, Tensor) and output.ndim and batch.target.ndim:
                twice = function(torch.cat([output, output]), torch.cat([batch.target, batch.target]))
                once, twice = (torch.as_tensor(each).item() for each in (once, twice))
                if once and math.isclose(twice, 2 * once, rel_tol=1e-2):
                    return [f"{subject} returned a sum. Supervised takes the batch's mean, as reduction='mean' gives."]
        return []


def _has_buffers(function: MeanFunction) -> bool:
    return isinstance(function, nn.Module) and any(True for _ in function.buffers())


def _is_view(tensor: Tensor, target: Any) -> bool:
    return isinstance(target, Tensor) and tensor.untyped_storage().data_ptr() == target.untyped_storage().data_ptr()


def _check_pair(value: Any, subject: str) -> None:
    if not (isinstance(value, tuple | list) and len(value) == 2):
        size = f" of {len(value)}" if isinstance(value, tuple | list) else ""
        raise UserError(
            f"Supervised takes pairs (input, target), and {subject} a {type(value).__name__}{size}. "
            "Use torch.utils.data.TensorDataset(inputs, targets), or subclass nnet.Model for other samples."
        )


def _input_of(sample: Any) -> Any:
    """A dataset gives (input, target), or (input,) without labels. A list of numbers is itself an input."""
    if isinstance(sample, list) and all(isinstance(each, Number) for each in sample):
        return torch.tensor(sample)
    return sample[0] if isinstance(sample, tuple | list) and len(sample) in (1, 2) else sample
