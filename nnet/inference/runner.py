"""Using a model on whole datasets: shared among the processes, continued after an interruption, reported in order."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from nnet import signals
from nnet.console import Progress
from nnet.errors import UserError
from nnet.files import full_disk_explained, locked, make_folder, sync
from nnet.inference.journal import Journal
from nnet.inference.reading import Prepare, numbered_samples
from nnet.training.checkpointing.run_folder import move_aside
from nnet.training.data.attributes import attributes_of
from nnet.training.data.fingerprint import identify
from nnet.training.data.sources import Source, open_source
from nnet.training.distributed.context import DistributedContext
from nnet.training.protocol import Dataset
from nnet.training.settings import Settings

log = logging.getLogger(__name__)

NumberedSamples = Iterator[tuple[int, Any]]
# Takes numbered samples and a batch size, and yields each number with a record that JSON can hold, in any order.
# A sample's number is its place in all the datasets, end to end. After a signal the samples end early.
Worker = Callable[[NumberedSamples, int], Iterator[tuple[int, Any]]]


class InferenceResults(NamedTuple):
    records: Callable[[str], Iterator[Any]]  # of a set, in input order
    folder: Path  # whatever is written here goes to the results


@dataclass(frozen=True)
class InferenceRunner:
    datasets: Mapping[str, Dataset]
    results: Path
    settings: Settings
    recipe: str  # names the weights and whatever else the records depend on, besides the data
    on_gpu: bool

    def staging(self, job: str) -> Path:
        return self.results / f".{job}" / "files"

    @contextmanager
    def run(
        self, job: str, prepare: Prepare, worker: Worker, outputs: Sequence[str]
    ) -> Iterator[InferenceResults | None]:
        """Run `worker` on the samples not yet done, then let the main process write the `outputs` (glob patterns).

        `prepare` does to each sample what needs no device. It runs in the loader's workers, if there are any.
        """
        distributed = DistributedContext.current()
        with full_disk_explained(self.results), ExitStack() as stack:
            with distributed.main_first():
                sources = {
                    name: open_source(each, f"the dataset '{name}'", batch_size=self.settings.batch_size)
                    for name, each in self.datasets.items()
                }
                journal = Journal(self.staging(job).parent, {name: each.size for name, each in sources.items()})
                if distributed.is_main:
                    stack.enter_context(self._claim(job, journal, sources))
                journal.scan()
            read = partial(numbered_samples, prepare=prepare, settings=self.settings, on_gpu=self.on_gpu)
            _run_worker(job, worker, sources, journal, read)
            if distributed.is_main:
                journal.scan()
                if any(len(journal.missing(name)) for name in sources):
                    raise UserError(
                        f"some results did not reach {journal.folder}. Put it on a disk that all nodes share."
                    )
            yield InferenceResults(journal.records, self.staging(job)) if distributed.is_main else None
            if distributed.is_main:
                self._publish(self.staging(job), outputs)
                shutil.rmtree(journal.folder)
            distributed.long_barrier()

    @contextmanager
    def _claim(self, job: str, journal: Journal, sources: Mapping[str, Source]) -> Iterator[None]:
        key = hashlib.sha256(self.recipe.encode())
        for name, source in sources.items():
            fingerprint = identify(source)["fingerprint"]
            rounded = None if fingerprint is None else fingerprint.round(decimals=4).tolist()
            key.update(repr((name, source.size, rounded, attributes_of(source.dataset).stamp)).encode())
        make_folder(self.results, "Choose another with --callback_path.")
        with locked(self.results / f".{job}.lock", f"another {job} is writing to {self.results}. Wait for it."):
            if journal.open(key.hexdigest()):
                log.warning("an unfinished %s had other weights, input or settings, so this one starts afresh.", job)
            self.staging(job).mkdir(exist_ok=True)
            yield

    def _publish(self, staging: Path, outputs: Sequence[str]) -> None:
        if earlier := [path for pattern in outputs for path in self.results.glob(pattern)]:
            log.info("Moved the earlier results to %s", move_aside(earlier, self.results))
        for path in sorted(staging.iterdir()):
            sync(path)
            log.info("Wrote %s", path.rename(self.results / path.name))


def _run_worker(
    job: str, worker: Worker, sources: Mapping[str, Source], journal: Journal, read: Callable[..., Any]
) -> None:
    distributed = DistributedContext.current()
    first = 0
    with signals.deferred():
        with journal.appending() as append:
            for name, source in sources.items():
                left = journal.missing(name)
                done = source.size - len(left)
                log.info("%s: %s%s", name, source, f"; {done:,} were done before" if done else "")
                samples = read(source, left[distributed.rank :: distributed.world_size], first)
                with Progress(job, source.size, "sample", done) as progress, closing(samples):
                    for number, record in worker(samples, source.batch_size):
                        append(name, number - first, record)
                        progress.update(min(distributed.world_size, source.size - progress.done))
                first += source.size
        distributed.long_barrier()
        (number,) = distributed.all_reduce_max(signals.received())
        if number:
            stopped = signals.Stopped(number)
            log.info("%s: stopping. The same command continues with what is left.", stopped.signal.name)
            raise stopped
