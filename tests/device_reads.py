"""Finding, on a CPU, the operations at which a training step on a GPU would wait for its queue of kernels to empty."""

from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import nnet
from nnet.training.data.loaders import Loader

# On a CPU these methods reach no operator, so a dispatch mode does not see them.
COPIES_TO_THE_HOST = ("tolist", "numpy", "cpu")
# The loader calls these methods of a model before the batch is on the device.
HOOKS_ON_THE_HOST = ("preprocess", "cost", "collate", "counts")
READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Reads(TorchDispatchMode):
    """Notes each read of a tensor's values in `found`, as the operation's name and the tensor's shape."""

    def __init__(self, patch):
        super().__init__()
        self.found = []
        self.on_host = False
        for name in COPIES_TO_THE_HOST:
            patch.setattr(torch.Tensor, name, self.noting(name))

    def note(self, name, tensor):
        if not self.on_host:
            self.found.append((name, tuple(getattr(tensor, "shape", ()))))

    def noting(self, name):
        method = getattr(torch.Tensor, name)

        def noted(tensor, *arguments, **named):
            self.note(name, tensor)
            return method(tensor, *arguments, **named)

        return noted

    def ignoring(self, function):
        def ignored(*arguments, **named):
            before, self.on_host = self.on_host, True
            try:
                return function(*arguments, **named)
            finally:
                self.on_host = before

        return ignored

    def __torch_dispatch__(self, operation, types, arguments=(), named=None):
        by_mask = "index" in str(operation) and any(
            getattr(each, "dtype", None) == torch.bool for each in tree_leaves(arguments[1:])
        )
        # torch tags all indexing, but only that by a mask reads values.
        if by_mask or (READS_VALUES & set(operation.tags) and operation is not torch.ops.aten.index.Tensor):
            self.note(str(operation), arguments[0])
        return operation(*arguments, **named or {})


@contextmanager
def watching_reads():
    """Yield a `Reads`, after checking that it sees each kind of read."""
    values = torch.ones(3)
    with pytest.MonkeyPatch.context() as patch, Reads(patch) as reads:
        values[values > 0], float(values.sum()), values.nonzero(), values.tolist()
        assert len(reads.found) == 4
        yield reads


def reads_of_a_training_step(model, samples):
    """Train for two steps with clipping and a moving average. Return the reads of the second, which logs nothing."""
    starts = []

    class MarkSteps(nnet.Callback):
        def after_step(self, run):
            starts.append(len(reads.found))

    class Batches(list):
        batch_size, shuffle = len(samples), False

    model.set_ema(0.9).clip_norm = 1e-6
    with watching_reads() as reads, pytest.MonkeyPatch.context() as patch:
        for name in HOOKS_ON_THE_HOST:
            patch.setattr(model, name, reads.ignoring(getattr(model, name)))
        model.fit(Batches(3 * samples), callbacks=[MarkSteps()], max_steps=2, step_log_period=100, compile="off")
    first, second = starts
    return reads.found[first:second]


def reads_of_a_validation(model, samples):
    """Train for a step, and validate on batches of one sample. Return the reads from the second batch to the scores."""
    starts = []

    class Batches(list):
        batch_size = 1

    class MarkEnd(nnet.Callback):
        def on_log(self, run, record):
            starts.append(len(reads.found))

    def load(loader, number):
        starts.append(len(reads.found))
        return on_host(loader, number)

    with watching_reads() as reads, pytest.MonkeyPatch.context() as patch:
        on_host = reads.ignoring(Loader.load)
        patch.setattr(Loader, "load", load)
        model.fit(samples, Batches(samples), callbacks=[MarkEnd()], batch_size=len(samples), compile="off")
    return [name for name, _ in reads.found[starts[-len(samples)] : starts[-1]]]
