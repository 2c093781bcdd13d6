"""How the training loop sees a model and a dataset."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset

from nnet.architecture import ArchitectureSpec

if TYPE_CHECKING:
    from nnet.training.optim.ema import EMA
    from nnet.training.optim.optimizers import Optimizer
    from nnet.training.optim.schedules import Schedule

SAMPLES = "samples"  # what a loss is divided by, and what a batch costs, unless the model says otherwise


class MapDataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


Dataset = MapDataset | IterableDataset[Any]  # data/attributes.py lists what else it may carry
Collate = Callable[[list[Any]], Any]
SumAndCount = tuple[Tensor | float, Tensor | float]  # a sum and its count; both add up over batches and processes
Rows = list[Any]  # joined over batches and processes, in any order


class TrainableModel(Protocol):
    """`nnet.Model` documents each member, and gives a default to all but `losses`."""

    optimizer: "Optimizer"
    lr_ratios: Mapping[str, float]
    schedule: "Schedule"
    clip_norm: float | None
    ema: "EMA | None"
    main_metric: str
    higher_is_better: bool
    samples_interact: bool
    differentiates_twice: bool
    cost_unit: str
    units: Mapping[str, str]
    baseline: str
    progress: float

    def prepare(self, dataset: Dataset) -> None: ...
    def check(self, dataset: Dataset) -> None: ...
    def before_step(self) -> bool: ...
    def take_shapes(self, weights: Mapping[str, Any]) -> None: ...
    def preprocess(self, sample: Any) -> Any: ...
    def cost(self, sample: Any) -> int: ...
    def collate(self, samples: list[Any], collate_fn: Collate | None) -> Any: ...
    def counts(self, batch: Any) -> Mapping[str, float]: ...
    def losses(self, batch: Any) -> Mapping[str, Tensor]: ...
    def metrics(self, batch: Any) -> Mapping[str, SumAndCount | Rows]: ...
    def metrics_of_rows(self, rows: Mapping[str, Rows]) -> Mapping[str, float]: ...
    def pictures(self, dataset: Dataset) -> Mapping[str, np.ndarray]: ...
    def predictions(self, inputs: list[Any]) -> list[dict[str, Any]]: ...
    def hot_blocks(self) -> Sequence[nn.Module]: ...
    def architecture_spec(self) -> ArchitectureSpec: ...

    # From torch.nn.Module.
    training: bool

    def train(self, mode: bool = True) -> Any: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def buffers(self) -> Iterator[Tensor]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any: ...


def device_of(model: TrainableModel) -> torch.device:
    return next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
