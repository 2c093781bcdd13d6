"""A torch `DataLoader` given as a dataset. nnet must cut the batches itself, so it takes the loader's settings."""

from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, SequentialSampler
from torch.utils.data import default_collate as torch_collate

from nnet.errors import UserError


def attributes_of_loader(loader: DataLoader[Any], name: str) -> dict[str, Any]:
    """Return the loader's settings as a dataset's attributes. Refuse a loader that chooses its samples itself."""
    if loader.batch_size is None or type(loader.batch_sampler) is not BatchSampler:
        own = "no batch_size" if loader.batch_sampler is None else f"a {type(loader.batch_sampler).__name__}"
        raise UserError(f"{name} is a DataLoader with {own}, but nnet cuts the batches itself. Give it a batch_size.")
    sampler: Any = loader.sampler
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    takes_each_once = isinstance(loader.dataset, IterableDataset) or (
        (shuffles or type(sampler) is SequentialSampler) and len(sampler) == len(loader.dataset)  # type: ignore[arg-type]
    )
    if not takes_each_once:
        raise UserError(
            f"{name} is a DataLoader with a {type(sampler).__name__}, but nnet orders and shards the samples itself. "
            "Remove the sampler. To choose or repeat samples, wrap the dataset in torch.utils.data.Subset."
        )
    attributes = {"batch_size": loader.batch_size, "shuffle": shuffles, "persistent_workers": loader.persistent_workers}
    if loader.num_workers:
        attributes["num_workers"] = loader.num_workers
    if loader.collate_fn is not torch_collate:
        attributes["collate_fn"] = loader.collate_fn  # type: ignore[assignment]
    return attributes
