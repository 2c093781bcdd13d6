"""Using a model on whole datasets: shared among the processes, continued after an interruption, reported in order."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from nnet import signals
from nnet.console import Progress
from nnet.errors import UserError
from nnet.files import full_disk_explained, locked, make_folder, sync
from nnet.inference.journal import Journal
from nnet.training.checkpointing.run_folder import move_aside
from nnet.training.data.fingerprint import identify
from nnet.training.data.sources import Source, open_source
from nnet.training.distributed.context import DistributedContext
from nnet.training.protocol import Dataset
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

# Takes numbered samples and a batch size, and yields each number with a record that JSON can hold, in any order.
# A sample's number is its place in all the datasets, end to end. After a signal the samples end early.
Worker = Callable[[Iterator[tuple[int, Any]], int], Iterator[tuple[int, Any]]]


class InferenceResults(NamedTuple):
    records: Callable[[str], Iterator[Any]]  # of a set, in input order
    folder: Path  # whatever is written here goes to the results


def in_batches(samples: Iterator[tuple[int, Any]], size: int) -> Iterator[tuple[list[int], list[Any]]]:
    while batch := list(islice(samples, size)):
        yield [number for number, _ in batch], [sample for _, sample in batch]


@dataclass(frozen=True)
class InferenceRunner:
    datasets: Mapping[str, Dataset]
    results: Path
    settings: Settings
    recipe: str  # names the weights and whatever else the records depend on, besides the data

    def staging(self, title: str) -> Path:
        return self.results / f".{title}" / "files"

    @contextmanager
    def run(self, title: str, worker: Worker, outputs: Sequence[str]) -> Iterator[InferenceResults | None]:
        """Have every sample worked on, then let the main process write the `outputs`, which are glob patterns."""
        processes = DistributedContext.current()
        with full_disk_explained(self.results), ExitStack() as stack:
            with processes.main_first():
                sources = {name: open_source(each, f"the dataset '{name}'") for name, each in self.datasets.items()}
                journal = Journal(self.staging(title).parent, {name: each.size for name, each in sources.items()})
                if processes.is_main:
                    stack.enter_context(self._claim(title, journal, sources))
                journal.scan()
            _work(title, worker, sources, journal)
            if processes.is_main:
                journal.scan()
                if any(len(journal.missing(name)) for name in sources):
                    raise UserError(
                        f"some results did not reach {journal.folder}. Put it on a disk that all nodes share."
                    )
            yield InferenceResults(journal.records, self.staging(title)) if processes.is_main else None
            if processes.is_main:
                self._publish(self.staging(title), outputs)
                shutil.rmtree(journal.folder)
            processes.wait_long()

    @contextmanager
    def _claim(self, title: str, journal: Journal, sources: Mapping[str, Source]) -> Iterator[None]:
        key = hashlib.sha256(self.recipe.encode())
        for name, source in sources.items():
            fingerprint = identify(source)["fingerprint"]
            rounded = None if fingerprint is None else fingerprint.round(decimals=4).tolist()
            key.update(repr((name, source.size, rounded, getattr(source.dataset, "stamp", None))).encode())
        make_folder(self.results, "Choose another with --callback_path.")
        with locked(self.results / f".{title}.lock", f"another {title} is writing to {self.results}. Wait for it."):
            if journal.open(key.hexdigest()):
                log.warning("an unfinished %s had other weights, input or settings, so this one starts afresh.", title)
            self.staging(title).mkdir(exist_ok=True)
            yield

    def _publish(self, staging: Path, outputs: Sequence[str]) -> None:
        if earlier := [path for pattern in outputs for path in self.results.glob(pattern)]:
            log.info("Moved the earlier results to %s", move_aside(earlier, self.results))
        for path in sorted(staging.iterdir()):
            sync(path)
            log.info("Wrote %s", path.rename(self.results / path.name))


def _work(title: str, worker: Worker, sources: Mapping[str, Source], journal: Journal) -> None:
    processes, first = DistributedContext.current(), 0
    with signals.deferred():
        with journal.appending() as append:
            for name, source in sources.items():
                left = journal.missing(name)
                done = source.size - len(left)
                log.info("%s: %s%s", name, source, f"; {done:,} were done before" * bool(done))
                samples = _numbered(source, left[processes.rank :: processes.world_size], first)
                with Progress(title, source.size, "sample", done) as progress:
                    for number, record in worker(samples, source.batch_size):
                        append(name, number - first, record)
                        progress.update(min(processes.world_size, source.size - progress.done))
                first += source.size
        processes.wait_long()
        (number,) = processes.all_reduce_max(signals.received())
        if number:
            stopped = signals.Stopped(number)
            log.info("%s: stopping. The same command continues with what is left.", stopped.signal.name)
            raise stopped


def _numbered(source: Source, indices: np.ndarray, first: int) -> Iterator[tuple[int, Any]]:
    for index in map(int, indices):
        if signals.received():
            return
        yield first + index, source.read(index)
